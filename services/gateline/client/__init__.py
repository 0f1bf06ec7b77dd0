"""Clients for programs outside the pipeline: `Gateway`, `Approver` and `Operator`."""
