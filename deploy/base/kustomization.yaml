# The chart's shards, with its default values.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - shards.yaml
