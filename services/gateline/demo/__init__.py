"""`gateline demo`: runs a paper-trading agent's calls through the gates on a real broker."""
