# Shards, and a Job that trains through them on NVIDIA GPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../train-cpu
patches:
  - path: job.yaml
