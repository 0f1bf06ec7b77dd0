"""The HTTP API for calls, results, approvals and audit records."""
