"""Diagnosis of a running deployment, and the stage that serves on-call credentials."""
