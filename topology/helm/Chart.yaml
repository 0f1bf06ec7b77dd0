apiVersion: v2
name: gateline
description: The gateway between AI agents and their tools, on your Kafka cluster.
type: application
version: 0.1.0
appVersion: 0.1.0
# For sidecar containers and the `sleep` hook.
kubeVersion: ">=1.30.0-0"
