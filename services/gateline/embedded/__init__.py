"""Runs Kafka and OPA as child processes, for a project that configures no external ones."""
