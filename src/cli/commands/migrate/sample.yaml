apiVersion: metallb.io/v1beta1
kind: IPAddressPool
metadata:
  name: lan
  namespace: metallb-system
  labels:
    link: lan
spec:
  addresses:
    - 198.51.100.200 - 198.51.100.250
    - 2001:db8::100/120
  autoAssign: false
  avoidBuggyIPs: true
  serviceAllocation:
    priority: 10
    namespaces: [shop]
    serviceSelectors:
      - matchLabels: {tier: edge}
      - matchLabels: {team: web}
---
apiVersion: metallb.io/v1beta1
kind: IPAddressPool
metadata:
  name: routed
  namespace: metallb-system
spec:
  addresses:
    - 203.0.113.0/24
---
apiVersion: metallb.io/v1beta1
kind: L2Advertisement
metadata:
  name: edge
  namespace: metallb-system
spec:
  ipAddressPoolSelectors:
    - matchLabels: {link: lan}
  interfaces: [eth0]
  nodeSelectors:
    - matchLabels: {kubernetes.io/hostname: n1}
    - matchLabels: {kubernetes.io/hostname: n2}
---
apiVersion: metallb.io/v1beta1
kind: BGPAdvertisement
metadata:
  name: upstream
  namespace: metallb-system
spec:
  ipAddressPools: [routed]
---
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Service
    metadata: {name: web, namespace: shop}
    spec: {type: LoadBalancer}
    status:
      loadBalancer:
        ingress: [{ip: 198.51.100.207}, {ip: "2001:db8::107"}]
  - apiVersion: v1
    kind: Service
    metadata: {name: api, namespace: shop}
    spec: {type: LoadBalancer}
    status:
      loadBalancer:
        ingress: [{ip: 203.0.113.5}]
