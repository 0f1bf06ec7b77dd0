{{- if .Values.operator.enabled }}
{{- $workload := set (include "gateline.settings" (list . "operator" .Values.operator) | fromYaml) "root" . }}
{{- $_ := merge $workload (dict "serviceAccount" $workload.name "hasOpa" true "isOperator" true "gracePeriod" 5) }}
{{- $_ := set $workload "command" (list "sleep" "infinity") }}
{{- include "gateline.serviceAccount" $workload }}
---
# Runs nothing by itself: kubectl exec deployment/{{ $workload.name }} -- gateline kubernetes status
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gateline.metadata" $workload | nindent 2 }}
spec:
  replicas: {{ $workload.replicas }}
  selector:
    matchLabels:
      {{- include "gateline.selector" $workload | nindent 6 }}
  template:
    {{- include "gateline.pod" $workload | nindent 4 }}

{{- if $workload.runApply }}
{{- $_ := set $workload "command" (concat (list "gateline" "kubernetes" "apply" "--wait=120") $workload.applyArgs) }}
{{- $_ := set $workload "component" "apply" }}
{{- $_ := set $workload "isJob" true }}
{{- $pod := include "gateline.pod" $workload }}
{{- $_ := set $workload "name" (printf "%s-apply-%s" .Release.Name (print $pod (toJson .Values) | sha256sum | trunc 8)) }}
---
# Not a hook: it needs the release's Secrets, and the stages are not ready until it has run.
# A Job is immutable, so its name changes with the revision and the values.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "gateline.metadata" $workload | nindent 2 }}
spec:
  backoffLimit: 4
  template:
    {{- $pod | nindent 4 }}
{{- end }}
{{- end }}
