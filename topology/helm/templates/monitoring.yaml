{{- if .Values.monitoring.enabled }}
{{- $metadata := include "gateline.metadata" (dict "root" . "name" .Release.Name) | fromYaml }}
{{- $_ := merge $metadata.labels .Values.monitoring.labels }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  # The alert rules select job="gateline".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "gateline.selector" (dict "root" .) | nindent 6 }}
  podMetricsEndpoints:
    - { port: health, interval: 30s }
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  {{- /* Each release alerts only on its own namespace. */}}
  {{- .Files.Get "alerts.yaml" | replace `job="gateline"` (printf `job="gateline", namespace="%s"` .Release.Namespace) | nindent 2 }}
{{- end }}
