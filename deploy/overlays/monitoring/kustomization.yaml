# Shards, with PodMonitors, alerts and dashboards. Needs the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
  - monitoring.yaml
