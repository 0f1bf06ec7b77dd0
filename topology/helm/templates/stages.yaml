{{- range $stage, $entry := include "gateline.stages" . | fromYaml }}
{{- $workload := set (include "gateline.settings" (list $ $entry.component $entry.overrides) | fromYaml) "root" $ }}
{{- $isExecutor := hasPrefix "executor." $stage }}
{{- $file := printf "%s.json" $stage }}
{{- /* With `items`, the pod waits for `apply` to write the key, instead of starting and failing. */}}
{{- $secret := dict "secretName" $workload.name "items" (list (dict "key" $file "path" $file)) }}
{{- /* A worker exits by itself 30 s after limits.max_tool_timeout. */}}
{{- $_ := merge $workload (dict
  "command" (list "gateline" "worker" $stage "--credentials=/credentials" "--name=$(POD_NAME)")
  "gracePeriod" (add 40 (ternary $.Values.maxToolTimeoutSeconds 0 $isExecutor))
  "chartVolumes" (list (dict "name" "credentials" "secret" $secret))
  "chartMounts" (list (dict "name" "credentials" "mountPath" "/credentials" "readOnly" true))
  "hasHealthPort" true
  "hasOpa" (eq $stage "policy")
  "hasCacheClaim" (not (empty $workload.cacheClaim))
  "isExecutor" $isExecutor
) }}
{{- include "gateline.serviceAccount" $workload }}
{{- include "gateline.disruptionBudget" $workload }}
{{- if $.Values.operator.enabled }}
{{- include "gateline.secret" $workload }}
{{- end }}
---
# A replica keeps its pod's name, so it rejoins its consumer group as the same static member.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "gateline.metadata" $workload | nindent 2 }}
spec:
  replicas: {{ ternary 0 $workload.replicas $.Values.stopped }}
  serviceName: {{ $workload.name }}
  podManagementPolicy: Parallel
  # The group rebalances after a replica joins. Let that end before the next one stops.
  minReadySeconds: 5
  selector:
    matchLabels:
      {{- include "gateline.selector" $workload | nindent 6 }}
  template:
    {{- include "gateline.pod" $workload | nindent 4 }}
  {{- with $workload.cacheClaim }}
  # Only a running replica applies erasures to its cache.
  persistentVolumeClaimRetentionPolicy: { whenDeleted: Delete, whenScaled: Delete }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec: {{ merge (deepCopy .) (dict "accessModes" (list "ReadWriteOnce")) | toJson }}
  {{- end }}
{{- end }}
