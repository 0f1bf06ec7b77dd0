"""Evaluates Rego on a configured OPA server or on a private OPA process."""
