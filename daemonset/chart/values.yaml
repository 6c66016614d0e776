# AddressPools by name, each given as its spec. Helm never deletes one.
#   pools:
#     lan:
#       addresses: [198.51.100.200-198.51.100.250]
pools: {}

# Replaces the agents with pods that remove extip's addresses and firewall table from the nodes.
cleanup: false

# Where the agents run and keep their Leases, whichever namespace the release is in.
namespace: extip-system
# Makes that namespace, with its Pod Security label, unless it is the release's own.
createNamespace: true

image:
  # What scripts/image builds. Import it on every node, or push it and name your registry here.
  repository: localhost/extip
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The agent's flags, under the same names. `extip --help` explains each; an empty one is left out.
iface: []
mask: 32
mask6: 128
resync: 20s
apiServer: ""
allow: []
namespaces: []
selector: ""
skipServices: ""
logLevel: info
logFormat: text
dryRun: false
placement: auto
failoverTime: 300ms
addressLifetime: 5m
announceRate: 5000
requireClass: false
annotateServices: false
portGuard: true
gatewayMark: "0x70"
notifyUrl: []
notifyOn: addresses
# ADDRESS:PORT, or "off", which also drops the probes.
# Empty: port 9477 on 127.0.0.1, or on the node's address if there is a PodMonitor.
listen: ""

# The flags that name a file take it from a Secret in the agents' namespace.
notifySecretFile:
  secret: ""
  key: secret
kubeconfig:
  secret: ""
  key: kubeconfig

# Both need the Prometheus Operator's CRDs.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# The requests cover what docs/performance.md measures: idle CPU, and the peak memory for 10,000 Services.
# There is no limit, because an agent that is throttled or killed cannot fail over.
resources:
  requests:
    cpu: 10m
    memory: 32Mi
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
# Empty: the cluster's DNS, or the node's if apiServer is set, since it may be needed before the cluster's runs.
dnsPolicy: ""
podAnnotations: {}
podLabels: {}
# A ConfigMap whose ca.crt replaces the public roots that https webhooks are checked against.
notifyCaConfigMap: ""
