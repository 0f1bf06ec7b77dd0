# The demo's paper-trading desk, on the Dockerfile's `project` image. docs/guides/kubernetes.md explains it.
image: registry.example/gateline-desk:1

config: |
  [tools]
  desk = "gateline.demo.desk:registry"

  [policy]
  path = "policy"

  [tenants.acme]
  approvers = ["alice", "bob"]

  [profiles.trader]
  capabilities = ["trade:read", "trade:paper_execute"]
  ceiling = "WRITE"
  budget = { usd = "40000" }

  [kafka]
  bootstrap = "kafka.example:9093"
  username = "admin"
  password_env = "KAFKA_PASSWORD"

  [opa]
  url = "http://127.0.0.1:8181"

operator:
  env:
    KAFKA_PASSWORD: { secretKeyRef: { name: kafka-admin, key: password } }

executors:
  # The desk's ledger is a local file, so it has one replica.
  desk:
    replicas: 1
    volumes: [{ name: ledger, emptyDir: {} }]
    volumeMounts: [{ name: ledger, mountPath: /project/data }]

serve:
  enabled: true
  url: https://gateline.example
