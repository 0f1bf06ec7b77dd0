{{- range $server := list "serve" "mcp" }}
{{- $overrides := get $.Values $server }}
{{- if $overrides.enabled }}
{{- $workload := set (include "gateline.settings" (list $ $server $overrides) | fromYaml) "root" $ }}
{{- $url := required (printf "%s.url is required: the https address at which clients reach it" $server) $workload.url }}
{{- $arguments := list (printf "--host=%s" $.Values.listenAddress) "--port=8080" (printf "--url=%s" $url) }}
{{- $volumes := list }}
{{- $mounts := list (dict "name" "credentials" "mountPath" "/credentials" "readOnly" true) }}
{{- $sources := list }}

{{- if $workload.grantSecret }}
  {{- $tenant := required "mcp.tenant is required with mcp.grantSecret" $workload.tenant }}
  {{- /* As in `gateline kubernetes`, the key escapes each underscore that precedes another. */}}
  {{- $key := printf "%s.harness.json" $tenant | replace "_" "#" }}
  {{- range until (len $tenant) }}
    {{- $key = replace "##" "__5F#" $key }}
  {{- end }}
  {{- $key = replace "#" "_" $key }}
  {{- $sources = list
    (dict "secret" (dict "name" (printf "%s-role-harness" $.Release.Name) "items" (list (dict "key" $key "path" "harness.json"))))
    (dict "secret" (dict "name" $workload.grantSecret "items" (list (dict "key" "grant" "path" "grant") (dict "key" "token" "path" "token"))))
  }}
  {{- $arguments = concat $arguments (list "--credential=/credentials/harness.json" "--grant-file=/credentials/grant" "--token-file=/credentials/token") }}
{{- else }}
  {{- if $workload.tenant }}
    {{- fail "mcp.tenant has no effect without mcp.grantSecret" }}
  {{- end }}
  {{- range eq $server "mcp" | ternary (list "harness" "issuer") ($.Files.Get "topology.yaml" | fromYaml).roles }}
    {{- $sources = append $sources (dict "secret" (dict "name" (printf "%s-role-%s" $.Release.Name .))) }}
  {{- end }}
  {{- $arguments = append $arguments "--credentials=/credentials" }}
{{- end }}
{{- $volumes = append $volumes (dict "name" "credentials" "projected" (dict "sources" $sources)) }}

{{- with $workload.tlsSecret }}
  {{- $volumes = append $volumes (dict "name" "tls" "secret" (dict "secretName" .)) }}
  {{- $mounts = append $mounts (dict "name" "tls" "mountPath" "/tls" "readOnly" true) }}
  {{- $arguments = concat $arguments (list "--tls-cert=/tls/tls.crt" "--tls-key=/tls/tls.key") }}
{{- end }}

{{- if $workload.sessionVolume }}
  {{- $volumes = append $volumes (merge (dict "name" "sessions") $workload.sessionVolume) }}
  {{- $mounts = append $mounts (dict "name" "sessions" "mountPath" "/sessions") }}
  {{- $arguments = append $arguments "--session-directory=/sessions" }}
{{- else if and (eq $server "serve") (gt (int $workload.replicas) 1) }}
  {{- fail "serve.replicas above 1 needs serve.sessionVolume, or a sign-out would hold on only one replica" }}
{{- end }}

{{- $_ := merge $workload (dict
  "command" (concat (list "gateline" $server) (eq $server "mcp" | ternary (list "--http") list) $arguments $workload.args)
  "gracePeriod" (add 40 $.Values.maxToolTimeoutSeconds)
  "chartVolumes" $volumes
  "chartMounts" $mounts
  "hasHealthPort" true
  "isServer" true
) }}
{{- include "gateline.serviceAccount" $workload }}
{{- include "gateline.disruptionBudget" $workload }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gateline.metadata" $workload | nindent 2 }}
spec:
  replicas: {{ ternary 0 $workload.replicas $.Values.stopped }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels:
      {{- include "gateline.selector" $workload | nindent 6 }}
  template:
    {{- include "gateline.pod" $workload | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gateline.metadata" $workload | nindent 2 }}
spec:
  selector:
    {{- include "gateline.selector" $workload | nindent 4 }}
  {{- if $workload.grantSecret }}
  # A client on an MCP revision before 2026-07-28 has a session with one replica.
  sessionAffinity: ClientIP
  {{- end }}
  ports:
    {{- if $workload.tlsSecret }}
    - { name: https, port: 443, targetPort: api, appProtocol: https }
    {{- else }}
    - { name: http, port: 80, targetPort: api, appProtocol: http }
    {{- end }}
{{- end }}
{{- end }}
