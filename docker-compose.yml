# Kafka, OPA and one container for each stage. docs/guides/deployment.md explains it.
#
#   printf 'KAFKA_PASSWORD=%s\nOPA_TOKEN=%s\n' $(openssl rand -hex 32) $(openssl rand -hex 32) > .env
#   docker compose up --build --detach
#   docker compose run --rm --no-deps apply gateline status
name: gateline

x-confined: &confined
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-stage: &stage
  <<: *confined
  build: { context: ., target: gates }
  restart: unless-stopped
  stop_grace_period: 100s # limits.max_tool_timeout plus 40 s, so running calls finish first
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:9090/readyz')"]
    start_period: 2m
    timeout: 10s
  depends_on:
    apply: { condition: service_completed_successfully }

# Each stage mounts only its own directory of this volume.
x-credential: &credential
  type: volume
  source: handout
  target: /credentials
  read_only: true

services:
  kafka:
    <<: *confined
    image: apache/kafka:4.2.2
    command: [bash, /opt/kafka.sh]
    restart: unless-stopped
    stop_grace_period: 60s
    environment:
      ADMIN_PASSWORD: ${KAFKA_PASSWORD:?set KAFKA_PASSWORD in .env}
      CLIENT_ADDRESS: kafka:9092
      CONTROLLER_ADDRESS: localhost:9093
    volumes:
      - ./examples/compose/kafka.sh:/opt/kafka.sh:ro
      - kafka:/var/lib/kafka/data

  opa:
    <<: *confined
    image: openpolicyagent/opa:1.23.3
    command:
      - run
      - --server
      - --addr=opa:8181
      - --authentication=token
      - --authorization=basic
      - --skip-version-check
      - --log-level=error
      - /opt/opa-access.rego
    restart: unless-stopped
    environment:
      OPA_TOKEN: ${OPA_TOKEN:?set OPA_TOKEN in .env}
    volumes:
      - ./examples/compose/opa-access.rego:/opt/opa-access.rego:ro

  # Runs once. It alone holds the operator's keys, so run the operator's commands in it too.
  apply:
    <<: *confined
    build: { context: ., target: project }
    command: [sh, /opt/apply.sh]
    depends_on: [kafka, opa]
    environment:
      KAFKA_PASSWORD: ${KAFKA_PASSWORD}
      OPA_TOKEN: ${OPA_TOKEN}
    volumes:
      - operator:/project/.gateline
      - handout:/handout

  grant:
    <<: *stage
    command: [gateline, worker, grant, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: grant, nocopy: true } }]

  tenant:
    <<: *stage
    command: [gateline, worker, tenant, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: tenant, nocopy: true } }]

  capability:
    <<: *stage
    command: [gateline, worker, capability, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: capability, nocopy: true } }]

  schema:
    <<: *stage
    command: [gateline, worker, schema, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: schema, nocopy: true } }]

  budget:
    <<: *stage
    command: [gateline, worker, budget, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: budget, nocopy: true } }]

  idempotency:
    <<: *stage
    command: [gateline, worker, idempotency, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: idempotency, nocopy: true } }]

  policy:
    <<: *stage
    command: [gateline, worker, policy, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: policy, nocopy: true } }]

  settlement:
    <<: *stage
    command: [gateline, worker, settlement, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: settlement, nocopy: true } }]

  resource:
    <<: *stage
    command: [gateline, worker, resource, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: resource, nocopy: true } }]

  verdict:
    <<: *stage
    command: [gateline, worker, verdict, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: verdict, nocopy: true } }]

  approval:
    <<: *stage
    command: [gateline, worker, approval, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: approval, nocopy: true } }]

  issuer:
    <<: *stage
    command: [gateline, worker, issuer, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: issuer, nocopy: true } }]

  # Give it the variable that each `client_secret_env` names.
  oauth:
    <<: *stage
    command: [gateline, worker, oauth, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: oauth, nocopy: true } }]

  oncall:
    <<: *stage
    command: [gateline, worker, oncall, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: oncall, nocopy: true } }]

  audit:
    <<: *stage
    command: [gateline, worker, audit, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: audit, nocopy: true } }]

  erasure:
    <<: *stage
    command: [gateline, worker, erasure, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: erasure, nocopy: true } }]

  indexer:
    <<: *stage
    command: [gateline, worker, indexer, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: indexer, nocopy: true } }]

  views:
    <<: *stage
    command: [gateline, worker, views, --credentials, /credentials, --health-port=9090]
    volumes: [{ <<: *credential, volume: { subpath: views, nocopy: true } }]

  # One like this for each toolset.
  executor-desk:
    <<: *stage
    build: { context: ., target: project }
    command: [gateline, worker, executor.desk, --credentials, /credentials, --health-port=9090]
    volumes:
      - { <<: *credential, volume: { subpath: executor.desk, nocopy: true } }
      - ledger:/project/data

volumes:
  kafka:
  operator:
  handout:
  ledger:
