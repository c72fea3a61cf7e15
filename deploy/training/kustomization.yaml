# The training Job that the train-* overlays share.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - job.yaml
replacements:
  - source: {kind: Job, fieldPath: spec.completions}
    targets:
      - select: {kind: Job}
        fieldPaths:
          - spec.parallelism
          - spec.template.spec.containers.[name=train].env.[name=PET_NNODES].value
