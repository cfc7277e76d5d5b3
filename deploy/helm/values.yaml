# Every Secret is named here, and must exist in the release's namespace.

image:
  repository: meshplan
  tag: "" # Left empty, the chart's appVersion.
imagePullPolicy: IfNotPresent
imagePullSecrets: [] # Names.

# Clients need tlsSecret with tokensSecret or clientCaSecret, or else insecure.
security:
  tlsSecret: "" # tls.crt and tls.key, for NAME.NAMESPACE.svc.
  tokensSecret: "" # tokens: lines of "TENANT TOKEN".
  clientCaSecret: "" # ca.crt, which signs clients' certificates.
  insecure: false # Lets whoever reaches a pod use the server.

server:
  replicas: 1 # More than one needs PostgreSQL.
  workers: 2
  workerMemory: 8GiB
  shutdownGraceSeconds: 25 # For running jobs. The pod gets 15 more.
  logLevel: warning
  metrics: false # Serves /metrics on port 9090, without authentication.
  flags: [] # More of meshplan-server's, such as --max_store_size=50GiB.
  # A memory limit should leave room for every worker's workerMemory.
  resources:
    requests: {cpu: "2", memory: 4Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

# The store, unless there is PostgreSQL. The volume outlives the release.
sqlite:
  volume:
    size: 16Gi
    storageClass: ""

postgresql:
  urlSecret: "" # url: postgresql://USER:PASSWORD@HOST/DATABASE, of your own database.
  # Or one pod, with no failover, backups or TLS.
  bundled:
    enabled: false
    passwordSecret: "" # password.
    image: postgres:18
    volume:
      size: 16Gi
      storageClass: ""
    resources:
      requests: {cpu: 250m, memory: 512Mi}

gpuWorkers:
  replicas: 0
  image:
    repository: meshplan-gpu
    tag: ""
  # Mutual TLS. Each has tls.crt, tls.key, and the ca.crt that signed the other's certificate.
  tlsSecret: "" # The workers', for *.NAME-gpu.NAMESPACE.svc.
  serverTlsSecret: "" # What the server shows to them.
  device: cuda:0
  flags: [] # More of meshplan-worker's, such as --name=h100-80gb.
  resources:
    limits: {nvidia.com/gpu: 1}
  runtimeClassName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
