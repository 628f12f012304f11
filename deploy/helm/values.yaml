# Required. deploy/Dockerfile builds it.
image: ""
imagePullSecrets: []

store:
  # Required: s3://BUCKET[/PREFIX], in a store that has conditional writes.
  url: ""
  # A Secret with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, and AWS_REGION or AWS_ENDPOINT.
  secret: ""

# How browsers reach the gateways, for preview URLs. By default it is https:// and the name that a caller has used.
publicUrl: ""
previewDomain: ""

# A Secret of your own in place of the one that the chart makes, which needs `helm install` or `helm upgrade` to stay
# the same. It has `key`, `ca.crt`, and `tls.crt` and `tls.key` for the name node.cluster.firesteel.
clusterSecret: ""

node:
  selector:
    cluster.firesteel/kvm: "true"
  tolerations: []
  # On each node's own address.
  port: 7070
  # On each node's own disk.
  home: /var/lib/firesteel
  lease: 30s
  # More flags of `firesteel serve`.
  args: []
  # These are for the scheduler. VMs run outside the pod, so a limit would not hold for them.
  resources: {}

gateway:
  replicas: 2
  # A Secret of the type kubernetes.io/tls. By default the chart's own CA signs the Service's names.
  tlsSecret: ""
  # No TLS, behind a proxy that has it.
  plainHttp: false
  service:
    type: ClusterIP
    port: 443
  resources: {}
