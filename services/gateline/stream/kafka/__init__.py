"""The log on Apache Kafka. Only this package imports a Kafka client library."""
