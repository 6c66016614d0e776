# Generated from daemonset/chart by scripts/manifests.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: addresspools.extip.io
  labels:
    app.kubernetes.io/name: extip
spec:
  group: extip.io
  scope: Cluster
  names:
    kind: AddressPool
    listKind: AddressPoolList
    plural: addresspools
    singular: addresspool
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Addresses, type: string, jsonPath: .spec.addresses}
        - {name: Used, type: integer, jsonPath: .status.used}
        - {name: Free, type: integer, jsonPath: .status.free}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, priority: 1, jsonPath: '.status.conditions[?(@.type=="Ready")].message'}
      schema:
        openAPIV3Schema:
          description: Addresses that extip hands out to LoadBalancer Services.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [addresses]
              properties:
                addresses:
                  description: Single addresses, CIDRs and first-last ranges, of either family.
                  type: array
                  minItems: 1
                  maxItems: 1024
                  items:
                    type: string
                    maxLength: 128
                    x-kubernetes-validations:
                      - rule: "self.contains('.') || self.contains(':')"
                        message: must be an address, a CIDR or a range, such as 198.51.100.200-198.51.100.250
                      - rule: "!self.contains(',')"
                        message: must be one address, CIDR or range; make each an item of the list
                exclude:
                  description: Addresses, CIDRs and ranges to leave out.
                  type: array
                  maxItems: 1024
                  items:
                    type: string
                    maxLength: 128
                    x-kubernetes-validations:
                      - rule: "self.contains('.') || self.contains(':')"
                        message: must be an address, a CIDR or a range, such as 198.51.100.200-198.51.100.250
                      - rule: "!self.contains(',')"
                        message: must be one address, CIDR or range; make each an item of the list
                autoAssign:
                  description: If false, only a Service that asks for this pool or one of its addresses gets one.
                  type: boolean
                  default: true
                avoidBuggyIPs:
                  description: Leaves out IPv4 addresses that end in .0 or .255.
                  type: boolean
                priority:
                  description: Pools are tried from the lowest priority up. Those without one, or with 0, come last.
                  type: integer
                  format: int32
                  minimum: 0
                namespaces:
                  description: Only Services in these namespaces, or in those that namespaceSelector matches.
                  type: array
                  items: {type: string, minLength: 1, maxLength: 63}
                namespaceSelector:
                  description: Only Services in namespaces with these labels, or in those that namespaces lists.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties: {type: string}
                    matchExpressions:
                      type: array
                      maxItems: 64
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string, minLength: 1}
                          operator: {type: string, maxLength: 16, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, items: {type: string}}
                        x-kubernetes-validations:
                          - rule: "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)"
                            message: In and NotIn need values; Exists and DoesNotExist take none
                serviceSelector:
                  description: Only Services with these labels.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties: {type: string}
                    matchExpressions:
                      type: array
                      maxItems: 64
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string, minLength: 1}
                          operator: {type: string, maxLength: 16, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, items: {type: string}}
                        x-kubernetes-validations:
                          - rule: "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)"
                            message: In and NotIn need values; Exists and DoesNotExist take none
                nodeSelector:
                  description: Only nodes with these labels hold the pool's addresses.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties: {type: string}
                    matchExpressions:
                      type: array
                      maxItems: 64
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string, minLength: 1}
                          operator: {type: string, maxLength: 16, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, items: {type: string}}
                        x-kubernetes-validations:
                          - rule: "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)"
                            message: In and NotIn need values; Exists and DoesNotExist take none
                interfaces:
                  description: The pool's addresses are bound only on interfaces with these names.
                  type: array
                  maxItems: 64
                  items: {type: string, minLength: 1, maxLength: 15}
                gateways:
                  description: >-
                    Replies leave by the link that the request came in on, through this router. At most one for each
                    family, with its subnet's prefix length.
                  type: array
                  maxItems: 2
                  items:
                    type: string
                    maxLength: 64
                    x-kubernetes-validations:
                      - rule: "self.contains('/')"
                        message: must be the router's address with its subnet's prefix length, such as 203.0.113.1/24
            status:
              type: object
              properties:
                used:
                  description: The pool's addresses that Services have.
                  type: integer
                  format: int64
                free:
                  description: Addresses left to hand out, counted up to 9223372036854775807.
                  type: integer
                  format: int64
                freeIPv4:
                  description: How many of the free addresses are IPv4.
                  type: integer
                  format: int64
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
---
apiVersion: v1
kind: Namespace
metadata:
  name: "extip-system"
  labels:
    app.kubernetes.io/name: extip
    # The stricter levels forbid the host's network and NET_ADMIN.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: extip
  namespace: "extip-system"
  labels:
    app.kubernetes.io/name: extip
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: extip
  labels:
    app.kubernetes.io/name: extip
rules:
  - apiGroups: [""]
    resources: [services, nodes, namespaces]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [extip.io]
    resources: [addresspools]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [services/status]
    verbs: [patch]
  - apiGroups: [extip.io]
    resources: [addresspools/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: extip
  labels:
    app.kubernetes.io/name: extip
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: extip}
subjects:
  - {kind: ServiceAccount, name: extip, namespace: "extip-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: extip
  namespace: "extip-system"
  labels:
    app.kubernetes.io/name: extip
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: extip
  namespace: "extip-system"
  labels:
    app.kubernetes.io/name: extip
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extip}
subjects:
  - {kind: ServiceAccount, name: extip, namespace: "extip-system"}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: extip
  namespace: "extip-system"
  labels:
    app.kubernetes.io/name: extip
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: extip
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: extip
    spec:
      serviceAccountName: extip
      automountServiceAccountToken: true
      enableServiceLinks: false
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      terminationGracePeriodSeconds: 10
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: extip
          image: localhost/extip:0.1.0
          imagePullPolicy: IfNotPresent
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: EXTIP_LISTEN
              value: "127.0.0.1:9477"
            - name: EXTIP_ADDRESS_LIFETIME
              value: "5m"
            - name: EXTIP_ANNOUNCE_RATE
              value: "5000"
            - name: EXTIP_FAILOVER_TIME
              value: "300ms"
            - name: EXTIP_GATEWAY_MARK
              value: "0x70"
            - name: EXTIP_LOG_FORMAT
              value: "text"
            - name: EXTIP_LOG_LEVEL
              value: "info"
            - name: EXTIP_MASK
              value: "32"
            - name: EXTIP_MASK6
              value: "128"
            - name: EXTIP_PLACEMENT
              value: "auto"
            - name: EXTIP_PORT_GUARD
              value: "on"
            - name: EXTIP_RESYNC
              value: "20s"
          ports:
            - name: extip
              containerPort: 9477
          readinessProbe:
            httpGet:
              path: /readyz
              port: extip
              host: "127.0.0.1"
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 5
          livenessProbe:
            httpGet:
              path: /healthz
              port: extip
              host: "127.0.0.1"
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # Kubernetes gives added capabilities to no other user.
            runAsUser: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW]
