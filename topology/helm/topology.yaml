# Generated from topology/pipeline.toml by `python -m scripts.generate_chart`.
stages:
  - grant
  - tenant
  - capability
  - schema
  - budget
  - idempotency
  - policy
  - settlement
  - resource
  - verdict
  - approval
  - issuer
  - oauth
  - audit
  - erasure
  - oncall
  - views
  - indexer
roles:
  - harness
  - approver
  - auditor
  - issuer
