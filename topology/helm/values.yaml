# docs/guides/kubernetes.md explains these values.

# Required. An image with Gateline, and with your project in /project.
image: ""
imagePullSecrets: []

# The text of gateline.toml, if it should replace the image's.
config: ""

# limits.max_tool_timeout in seconds. An executor's termination grace period is 40 s longer.
maxToolTimeoutSeconds: 60

# Scale every stage and server to zero, for a restore or a change of the stored format.
stopped: false

# Use "::" on an IPv6 cluster.
listenAddress: 0.0.0.0

# Mount the Secret WORKLOAD-login at /kafka-login in each pod, for kafka.logins = "external".
externalLogins: false

# Settings of every workload. An entry of `stages` or `executors`, and `serve`, `mcp` and `operator`, may
# override each. Maps are merged and lists are replaced.
defaults:
  replicas: 2
  resources:
    requests: { cpu: 100m, memory: 192Mi }
  # By name: a string, or the body of a `valueFrom`.
  env: {}
  envFrom: []
  volumes: []
  volumeMounts: []
  # The spec of a PersistentVolumeClaim for a stage's cache. By default the cache is an emptyDir.
  cacheClaim: {}
  podLabels: {}
  podAnnotations: {}
  serviceAccountAnnotations: {}
  # Set these three to null on OpenShift, which assigns the ids.
  podSecurityContext: { runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000 }
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# Overrides by the name of a stage in topology.yaml.
stages:
  # Replicas would repeat its work, and no call depends on it.
  indexer: { replicas: 1 }

# One entry for each toolset in gateline.toml, such as `shop: {}`.
executors: {}

# The HTTP API and the console.
serve:
  enabled: false
  replicas: 1
  # Required. The https address at which clients reach it.
  url: ""
  # A Secret of type kubernetes.io/tls. Without one, the proxy at `url` must terminate TLS.
  tlsSecret: ""
  # A volume source that the replicas share, for used sign-in links and sign-outs.
  sessionVolume: null
  args: []

# MCP over HTTP.
mcp:
  enabled: false
  url: ""
  tlsSecret: ""
  # To serve one grant of one tenant: a Secret with the keys `grant` and `token`. Otherwise people sign in.
  grantSecret: ""
  tenant: ""
  args: []

# The job that runs `apply`, and a pod in which to run the operator's other commands.
operator:
  # With false, the chart has no job, operator's pod or Secrets, and you provide the Secrets.
  enabled: true
  replicas: 1
  runApply: true
  applyArgs: []

# A sidecar of the policy stage and the operator's pods, for opa.url = "http://127.0.0.1:8181".
opa:
  enabled: true
  image: openpolicyagent/opa:1.23.3
  resources:
    requests: { cpu: 100m, memory: 128Mi }

# A PodMonitor and a PrometheusRule, for the Prometheus Operator.
monitoring:
  enabled: false
  # The labels by which your Prometheus selects them.
  labels: {}
