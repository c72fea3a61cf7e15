# Shards, and a Job that trains through them on CPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
  - ../../training
patches:
  - path: job.yaml
