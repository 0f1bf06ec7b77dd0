"""The web console, with its pipeline, inbox and audit pages."""
