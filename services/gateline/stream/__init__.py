"""The stream runtime, and its Kafka and in-memory logs. It does not depend on any stage."""
