# A Job that is one site of several, and reaches shards elsewhere. See docs/guide/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../training
patches:
  - path: job.yaml
