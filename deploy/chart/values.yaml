# docs/reference/kubernetes.md explains the choices. After a change here, run scripts/render-deploy.

# Shards are named RELEASE-0, RELEASE-1 and so on. A running job keeps the list that it began with.
shards: 4

image:
  # Build it from deploy/image/Dockerfile. None is published.
  repository: thresher
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The Secret with shard.key and allowed.pub. The default is RELEASE-shard-keys.
keysSecret: ""

# More flags of `thresher serve`, such as --max-jobs=64.
extraArgs: []

# A job may take a quarter of a shard's memory limit. With four shards, this one serves a model of 7B
# parameters and 16 workers. There is no CPU limit, since every worker would wait for a throttled shard.
resources:
  requests:
    cpu: 500m
    memory: 1Gi
  limits:
    memory: 4Gi

# How long a shard stays on a node that has been marked unreachable or not ready.
nodeLossSeconds: 10

nodeSelector: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}
podLabels: {}

# Set the ids to null where the platform assigns them, as OpenShift does.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault

networkPolicy:
  enabled: true
  # Who may reach the shards' port, and who their metrics, as NetworkPolicy peers.
  workers:
    - podSelector: {}
  scrapers:
    - podSelector: {}
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring

# The keeper runs in the first shard, and stores every elastic job on the volume RELEASE-keeper.
keeper:
  # true, false or auto. With auto, it runs while workers.enabled is true.
  enabled: auto
  # In Mi, Gi or Ti. Jobs may fill nine tenths of it, and each takes up to 20 bytes a parameter.
  size: 10Gi
  # The default is the cluster's default StorageClass.
  storageClassName: ""
  # A PersistentVolumeClaim of your own, to use in place of the chart's. Give its size above.
  existingClaim: ""
  # Overrides `resources` in the first shard. Each job takes up to 7 bytes of memory a parameter.
  resources: {}

# A Service RELEASE-N-external for each shard, for workers outside the cluster.
external:
  enabled: false
  # LoadBalancer or NodePort.
  type: LoadBalancer
  # The first shard's port on the nodes. Each further shard has the next. 0 lets Kubernetes choose.
  firstNodePort: 0
  # The networks that a load balancer lets in, such as 203.0.113.0/24. The default is all.
  sourceRanges: []
  annotations: {}
  # The shards' outside addresses, in order, such as 203.0.113.7:{30470..30473}. Pods then use them
  # too. Set this if there are several shards, and one job has workers both inside and outside.
  servers: ""

# An example of an elastic job, as a Job that completes when the training has ended.
workers:
  enabled: false
  # Change it at any time. 0 suspends the Job.
  replicas: 2
  # How often each worker is started again after it has failed. Evictions do not count.
  retries: 6
  # Build it from deploy/training/Dockerfile.
  image: thresher-train:cpu
  command: [python, elastic.py]
  args: [--steps=200000]
  job: train
  # The Secret with worker.key and shard.pub. The default is RELEASE-worker-keys.
  keysSecret: ""
  resources:
    requests:
      cpu: "1"
      memory: 2Gi
    limits:
      memory: 2Gi
  nodeSelector: {}
  tolerations: []

# Needs the Prometheus Operator.
monitoring:
  enabled: false
  interval: 15s
  # What your Prometheus selects PodMonitors and rules by, such as release: kube-prometheus-stack.
  labels: {}
  # The three parts below serve all releases that one Prometheus sees. Leave them on in only one.
  embedded:
    enabled: true
    # Where the training pods with embedded shards are. The default is the release's namespace.
    namespaces: []
  alerts:
    enabled: true
  dashboards:
    enabled: true
    # What Grafana's sidecar selects ConfigMaps by.
    labels:
      grafana_dashboard: "1"
