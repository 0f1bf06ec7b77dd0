{{- $stages := dict }}
{{- range $stage, $entry := include "gateline.stages" . | fromYaml }}
  {{- $_ := set $stages $stage (printf "%s-%s" $.Release.Name $entry.component) }}
{{- end }}
{{- $roles := dict }}
{{- range (.Files.Get "topology.yaml" | fromYaml).roles }}
  {{- $_ := set $roles . (printf "%s-role-%s" $.Release.Name .) }}
{{- end }}
{{- $operator := printf "%s-operator" .Release.Name }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gateline.metadata" (dict "root" . "name" (printf "%s-release" .Release.Name)) | nindent 2 }}
data:
  # `gateline kubernetes` reads the names of the Secrets from it.
  release.json: |
    {{- dict "operator" $operator "stages" $stages "roles" $roles "max_tool_timeout" .Values.maxToolTimeoutSeconds | toPrettyJson | nindent 4 }}
  {{- with .Values.config }}
  gateline.toml: {{ toJson . }}
  {{- end }}

{{- if .Values.operator.enabled }}
{{- range concat (values $roles | sortAlpha) (list $operator) }}
{{- include "gateline.secret" (dict "root" $ "name" .) }}
{{- end }}
---
# It cannot create, list or delete Secrets, so it reaches none but these.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gateline.metadata" (dict "root" . "name" $operator) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, patch]
    resourceNames:
      {{- concat (values $stages) (values $roles) (list $operator) | sortAlpha | toYaml | nindent 6 }}
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get]
    resourceNames: [{{ .Release.Name }}-release]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gateline.metadata" (dict "root" . "name" $operator) | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $operator }} }
subjects:
  - { kind: ServiceAccount, name: {{ $operator }}, namespace: {{ quote .Release.Namespace }} }
{{- end }}
