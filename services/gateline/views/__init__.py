"""Windowed counts and alerts, on Faust. They are derived from the journal; no decision depends on them."""
