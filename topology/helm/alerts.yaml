# Prometheus alert rules. docs/runbook.md has an entry for each. They expect the health ports under job="gateline".
# A refusal's series starts at its first occurrence, which `increase` misses, so those rules also match a new series.
groups:
  - name: gateline
    rules:
      - alert: GatelineMetricsAbsent
        expr: absent(up{job="gateline"} == 1)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Prometheus reaches no Gateline process, so no other alert can fire."

      - alert: GatelineNoProcessReady
        expr: max by (namespace) (gateline_ready{job="gateline"}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No Gateline process is ready. Kafka is probably unreachable."

      - alert: GatelineStageStopped
        expr: max by (namespace, gateline_stage) (gateline_stage_members{job="gateline", gateline_stage!~"indexer|views"}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The stage {{ $labels.gateline_stage }} has no running replica."

      - alert: GatelineStageLagging
        expr: max by (namespace, gateline_stage) (gateline_stage_input_age_seconds{job="gateline"}) > 60
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Input of the stage {{ $labels.gateline_stage }} waits for over a minute."

      - alert: GatelineRecoveryRequired
        expr: max by (namespace) (gateline_stage_recovery_required{job="gateline", gateline_stage="grant"}) == 1
        labels: { severity: critical }
        annotations:
          summary: "Kafka has lost records, and calls are refused until the deployment is recovered."

      - alert: GatelineAuditUnavailable
        expr: max by (namespace) (gateline_stage_missing_topics{job="gateline"}) > 0
        labels: { severity: critical }
        annotations:
          summary: "A tenant's audit or payloads topic was deleted, so its calls are refused."

      - alert: GatelinePolicyErrors
        expr: |
          sum by (namespace) (
            increase(gateline_decisions_total{job="gateline", gateline_event="refused", gateline_code="policy_error"}[10m]) > 0
            or (
              gateline_decisions_total{job="gateline", gateline_event="refused", gateline_code="policy_error"}
              unless gateline_decisions_total{job="gateline", gateline_event="refused", gateline_code="policy_error"} offset 10m
            )
          )
        labels: { severity: critical }
        annotations:
          summary: "Calls are refused because the policy fails."

      - alert: GatelineBrokerClockAhead
        expr: max by (namespace) (gateline_stage_clock_ahead{job="gateline"}) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The broker's clock is over a minute ahead, so grants and deadlines expire early."

      - alert: GatelineProcessDown
        expr: up{job="gateline"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The health port at {{ $labels.instance }} does not answer."

      - alert: GatelineProcessNotReady
        expr: gateline_ready{job="gateline"} == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The process at {{ $labels.instance }} is not ready."

      - alert: GatelineViewsStopped
        expr: |
          max by (namespace) (gateline_ready{job="gateline"}) == 1
          unless count by (namespace) (gateline_stage_members{job="gateline"})
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The views do not measure the stages, so a stopped or lagging stage goes unnoticed."

      - alert: GatelineIndexerStopped
        expr: max by (namespace, gateline_stage) (gateline_stage_members{job="gateline", gateline_stage="indexer"}) == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The indexer is not running, so lookups get slower."

      - alert: GatelineInternalErrors
        expr: |
          sum by (namespace) (
            increase(gateline_decisions_total{job="gateline", gateline_event="refused", gateline_code="internal_error"}[10m]) > 0
            or (
              gateline_decisions_total{job="gateline", gateline_event="refused", gateline_code="internal_error"}
              unless gateline_decisions_total{job="gateline", gateline_event="refused", gateline_code="internal_error"} offset 10m
            )
          )
        labels: { severity: warning }
        annotations:
          summary: "Calls are refused because a stage's own code fails."

      - alert: GatelineMessagesQuarantined
        expr: max by (namespace, gateline_stage) (gateline_stage_quarantined{job="gateline"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The stage {{ $labels.gateline_stage }} has quarantined messages."

      - alert: GatelineDeadLetters
        expr: sum by (namespace, gateline_stage) (increase(gateline_dead_letters_total{job="gateline"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "The stage {{ $labels.gateline_stage }} received input that it cannot decode."

      - alert: GatelineOutcomesUnresolved
        expr: sum by (namespace) (gateline_calls_waiting{job="gateline", gateline_state="unresolved"}) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "WRITEs have unknown outcomes, which a person must resolve."

      - alert: GatelineErasureOverdue
        expr: sum by (namespace) (gateline_stage_overdue_jobs{job="gateline", gateline_stage="erasure"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "An erasure is not complete after its deadline."

      - alert: GatelineToolsHanging
        expr: max by (namespace, gateline_stage) (gateline_executor_overdue_fraction{job="gateline"}) >= 0.25
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Timed-out calls occupy a quarter of the workers of {{ $labels.gateline_stage }}."

      - alert: GatelineUpstreamUnavailable
        expr: max by (namespace, gateline_stage) (gateline_executor_upstream_unavailable{job="gateline"}) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The server behind {{ $labels.gateline_stage }} is unavailable."

      - alert: GatelineToolsChanged
        expr: max by (namespace, gateline_stage) (gateline_executor_changed_tools{job="gateline"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The server behind {{ $labels.gateline_stage }} has changed a pinned tool."
