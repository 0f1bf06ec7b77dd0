"""The pipeline, one module or package per stage, named as in the topology. No stage imports another.

    grant → tenant → capability → schema → budget → idempotency → policy → executor → settlement
    verdict → approval → back to budget
    journal → audit

A gate's module defines `check_call`, and `handle_event` if it keeps state. Any other stage defines
`open_stage`. `common/` contains the code that they share.
"""
