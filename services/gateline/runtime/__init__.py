"""What a production deployment runs: workers, `apply`, `status` and replica identity."""
