"""A SQLite index of one tenant's chain and payloads, for text search and for exact figures."""
