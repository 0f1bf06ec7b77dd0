"""Protocol and framework adapters over `gateline.client`. They enforce no rules, and each is an extra."""
