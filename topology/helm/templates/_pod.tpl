{{/*
The pod template of a workload. Besides its settings, it takes:
  command, gracePeriod       the main container's command, and the seconds that it has to stop
  chartVolumes, chartMounts  the volumes that the chart adds
  hasHealthPort, hasOpa, hasCacheClaim, isServer, isExecutor, isOperator, isJob
*/}}
{{- define "gateline.pod" -}}
{{- $values := .root.Values -}}
metadata:
  labels:
    {{- merge (include "gateline.selector" . | fromYaml) .podLabels | toYaml | nindent 4 }}
  annotations:
    {{- $annotations := dict "checksum/config" (sha256sum $values.config) "kubectl.kubernetes.io/default-container" "gateline" }}
    {{- merge $annotations .podAnnotations | toYaml | nindent 4 }}
spec:
  serviceAccountName: {{ .serviceAccount | default .name }}
  automountServiceAccountToken: {{ .isOperator | default false }}
  # A Service named gateline-serve would define GATELINE_SERVE_PORT, among Gateline's own variables.
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ .gracePeriod }}
  {{- if .isJob }}
  restartPolicy: Never
  {{- end }}
  {{- if .isExecutor }}
  # The pause container then reaps the processes that tools leave behind.
  shareProcessNamespace: true
  {{- end }}
  securityContext:
    {{- $restrictions := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
    {{- merge (deepCopy .podSecurityContext) $restrictions | toYaml | nindent 4 }}
  imagePullSecrets: {{ toJson $values.imagePullSecrets }}
  {{- range $key, $value := pick . "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
  {{- if $value }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  topologySpreadConstraints:
    {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
    - topologyKey: {{ . }}
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "gateline.selector" $ | nindent 10 }}
    {{- end }}
  {{- if and .hasOpa $values.opa.enabled }}
  initContainers:
    # Its API listens on loopback, so only this pod can load rules. The other port serves no API.
    - name: opa
      image: {{ $values.opa.image | quote }}
      restartPolicy: Always
      args:
        - run
        - --server
        - --addr=127.0.0.1:8181
        - --diagnostic-addr={{ contains ":" $values.listenAddress | ternary "[%s]:8282" "%s:8282" | replace "%s" $values.listenAddress }}
        - --skip-version-check
        - --log-level=error
      env:
        - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
      startupProbe:
        httpGet: { path: /health, port: 8282 }
        periodSeconds: 1
        failureThreshold: 60
      livenessProbe:
        httpGet: { path: /health, port: 8282 }
        timeoutSeconds: 5
        failureThreshold: 6
      resources: {{ toJson $values.opa.resources }}
      securityContext:
        {{- include "gateline.containerSecurityContext" . | nindent 8 }}
  {{- end }}
  containers:
    - name: gateline
      image: {{ .image | quote }}
      workingDir: /project
      command:
        {{- toYaml .command | nindent 8 }}
        {{- if .hasHealthPort }}
        - --health-host={{ $values.listenAddress }}
        - --health-port=9090
        {{- end }}
      env:
        - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
        - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
        {{- $env := dict "HOME" "/tmp" }}
        {{- if .isOperator }}
          {{- $_ := set $env "GATELINE_RELEASE" .root.Release.Name }}
        {{- end }}
        {{- if .isJob }}
          {{- $_ := set $env "GATELINE_ACTOR" (printf "helm release %s, revision %d" .root.Release.Name .root.Release.Revision) }}
        {{- end }}
        {{- range $name, $value := mergeOverwrite $env .env }}
        - { name: {{ quote $name }}, {{ kindIs "map" $value | ternary "valueFrom" "value" }}: {{ toJson $value }} }
        {{- end }}
      envFrom: {{ toJson .envFrom }}
      {{- if .hasHealthPort }}
      ports:
        - { name: health, containerPort: 9090 }
        {{- if .isServer }}
        - { name: api, containerPort: 8080 }
        {{- end }}
      startupProbe:
        httpGet: { path: /livez, port: health }
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 90
      livenessProbe:
        httpGet: { path: /livez, port: health }
        periodSeconds: 10
        timeoutSeconds: 5
        # A tool can block the event loop, and killing its executor makes every running WRITE unknown.
        failureThreshold: {{ .isExecutor | default false | ternary (div .gracePeriod 10) 6 }}
      readinessProbe:
        httpGet: { path: /readyz, port: health }
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 3
      {{- end }}
      {{- if .isServer }}
      lifecycle:
        # Proxies keep sending requests until they learn that the pod is terminating.
        preStop: { sleep: { seconds: 5 } }
      {{- end }}
      resources: {{ toJson .resources }}
      securityContext:
        {{- include "gateline.containerSecurityContext" . | nindent 8 }}
      volumeMounts:
        - { name: data, mountPath: /project/.gateline }
        - { name: tmp, mountPath: /tmp }
        {{- if $values.config }}
        - { name: config, mountPath: /project/gateline.toml, subPath: gateline.toml, readOnly: true }
        {{- end }}
        {{- if $values.externalLogins }}
        - { name: kafka-login, mountPath: /kafka-login, readOnly: true }
        {{- end }}
        {{- range concat (.chartMounts | default list) .volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    {{- if not .hasCacheClaim }}
    {{- /* The operator's copies of the credentials stay off the node's disk. */}}
    - { name: data, emptyDir: { {{- if .isOperator }} medium: Memory {{ end -}} } }
    {{- end }}
    - { name: tmp, emptyDir: {} }
    {{- if $values.config }}
    - { name: config, configMap: { name: {{ .root.Release.Name }}-release } }
    {{- end }}
    {{- if $values.externalLogins }}
    - { name: kafka-login, secret: { secretName: {{ .serviceAccount | default .name }}-login } }
    {{- end }}
    {{- range concat (.chartVolumes | default list) .volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{- define "gateline.containerSecurityContext" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: { drop: [ALL] }
{{- end }}
