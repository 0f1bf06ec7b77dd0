"""Backs up a deployment through Kafka's API, restores it to a new log, and recovers it from audit exports."""
