# A Job with a shard in each of its pods. Needs no other shards, and no keys.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../training
patches:
  - path: job.yaml
