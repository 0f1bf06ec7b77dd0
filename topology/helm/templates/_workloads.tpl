{{/*
A workload is a dict of `defaults` merged with its overrides, plus:
  root       the chart's context
  component  its name within the release, such as budget or executor-shop
*/}}

{{/* A map from each stage instance's name to its component and overrides. */}}
{{- define "gateline.stages" -}}
{{- $names := (.Files.Get "topology.yaml" | fromYaml).stages }}
{{- range $name, $_ := .Values.stages }}
  {{- if not (has $name $names) }}
    {{- fail (printf "stages.%s is not a stage: use one of %s" $name (join ", " $names)) }}
  {{- end }}
{{- end }}
{{- $stages := dict }}
{{- range $names }}
  {{- $_ := set $stages . (dict "component" . "overrides" (get $.Values.stages . | default dict)) }}
{{- end }}
{{- range $toolset, $overrides := .Values.executors }}
  {{- /* A Kubernetes name has no underscore, and the digest keeps a_b apart from a-b. */}}
  {{- $component := printf "executor-%s" $toolset }}
  {{- if not (regexMatch "^[a-z0-9-]*[a-z0-9]$" $toolset) }}
    {{- $component = printf "%s-%s" (replace "_" "-" $component) (sha256sum $toolset | trunc 4) }}
  {{- end }}
  {{- $_ := set $stages (printf "executor.%s" $toolset) (dict "component" $component "overrides" $overrides) }}
{{- end }}
{{- toYaml $stages }}
{{- end }}

{{/* Takes a list of the chart's context, a component and its overrides. Returns its settings as YAML. */}}
{{- define "gateline.settings" -}}
{{- $root := index . 0 }}
{{- $name := printf "%s-%s" $root.Release.Name (index . 1) }}
{{- if gt (len $name) 52 }}
  {{- fail (printf "the name %s has %d characters, and a StatefulSet's limit is 52: shorten the release's name" $name (len $name)) }}
{{- end }}
{{- $image := required "image is required: build one as docs/guides/kubernetes.md describes" $root.Values.image }}
{{- $settings := mergeOverwrite (dict "image" $image) (deepCopy $root.Values.defaults) (deepCopy (index . 2)) }}
{{- toYaml (merge (dict "component" (index . 1) "name" $name) $settings) }}
{{- end }}

{{- define "gateline.selector" -}}
app.kubernetes.io/name: gateline
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .component }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{- define "gateline.metadata" -}}
name: {{ .name }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "gateline.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{- define "gateline.serviceAccount" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gateline.metadata" . | nindent 2 }}
  annotations: {{ toJson .serviceAccountAnnotations }}
automountServiceAccountToken: false
{{- end }}

{{- define "gateline.disruptionBudget" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "gateline.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # No pod is ready while Kafka is down, and that must not block the draining of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "gateline.selector" . | nindent 6 }}
{{- end }}

{{/* `gateline kubernetes` writes the data. The chart never sets it, so an upgrade keeps it. */}}
{{- define "gateline.secret" }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "gateline.metadata" . | nindent 2 }}
  annotations:
    # The deployment's data in Kafka outlives the release, so its credentials must too.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
type: Opaque
{{- end }}
