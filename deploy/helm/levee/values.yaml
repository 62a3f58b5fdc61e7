# Build it from deploy/Dockerfile, and push it where the cluster can pull it.
image:
  repository: levee
  tag: "" # The chart's appVersion if empty.
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 3

# Levee's configuration. The chart sets both listen addresses and the admin token.
config:
  limits:
    # Time for endpoints to drop a stopping pod before it stops accepting.
    drain_delay: 5s
  origins:
    api:
      url: http://api:8000
  routes:
    - name: api
      path: /{*rest}
      origin: api

adminToken:
  # A Secret that you create: kubectl create secret generic levee-admin --from-literal=token=...
  existingSecret: levee-admin
  key: token

# More than one replica needs a Redis URL: here, in config or in env.
redis:
  existingSecret: "" # A Secret with the Redis URL, password included.
  key: url

# For the secrets that set_headers and set_query read, and for certificates.
env: []
volumes: []
volumeMounts: []

# Leave room for 1.2 times l1.max_size, plus 32 MiB.
resources:
  requests: { cpu: 250m, memory: 448Mi }
  limits: { memory: 448Mi }

service:
  type: ClusterIP
  port: 80

podDisruptionBudget:
  maxUnavailable: 1

serviceMonitor:
  enabled: false # Needs the Prometheus Operator.
  interval: 15s
  labels: {}

nodeSelector: {}
tolerations: []
