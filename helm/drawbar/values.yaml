# The operator's image, built from operator/Dockerfile. An empty tag is the chart's appVersion.
image:
  repository: drawbar-operator
  tag: ""
  pullPolicy: IfNotPresent
# For jobs that name no image, and for the node probe. Built from trainer-image/Dockerfile.
trainerImage:
  repository: drawbar-trainer
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets that exist in each namespace with jobs.
  pullSecrets: []
imagePullSecrets: []

# One leads and the others stand by. Training goes on with none; only recovery waits.
replicas: 1
# The namespaces whose jobs it runs, and the only ones that it can write to. Empty: all.
namespaces: []
# Ranks that asked for GPUs train on the CPU. For test clusters only.
simulatedGpus: false
# Node label keys for a level (zone, block, rack, nvlinkDomain), in place of the defaults.
# The first key that a node has wins. Example: {rack: [example.com/rack]}
levels: {}

# An agent that is silent for this long, while its peers' ranks wait, is on a dead node.
silenceTimeout: 15s
# How long an elastic job runs at one size before it is stopped to grow.
growAfter: 1m
# How long a worker is slow before it is named.
stragglerAfter: 1m
# How often a job's step and loss are written to its status. Metrics are always current.
progressInterval: 10s
# How often the watches are checked against a list.
auditInterval: 2m
logLevel: INFO

resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 1Gi}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podAnnotations: {}

# Lets only workers reach the agent port, and only `metricsFrom` the metrics (empty: anyone).
networkPolicy:
  enabled: false
  metricsFrom: []

# Needs the Prometheus Operator's CRDs.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}
# A ConfigMap that Grafana's dashboard sidecar picks up.
dashboard:
  enabled: true
  labels: {grafana_dashboard: "1"}
  annotations: {}

# A DaemonSet that labels nodes with their NVLink and GPUDirect Storage.
probe:
  enabled: false
  intervalSeconds: 600
  # Where to try GPUDirect Storage: a folder on the node, or a claim in the release's namespace.
  gdsHostPath: ""
  gdsClaimName: ""
  runtimeClassName: ""
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 10m, memory: 64Mi}
