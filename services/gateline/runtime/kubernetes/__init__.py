"""Keeps a deployment's credentials in the Secrets of its Helm release."""
