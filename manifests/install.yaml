---
apiVersion: v1
kind: Namespace
metadata:
  labels:
    app.kubernetes.io/part-of: serval
    pod-security.kubernetes.io/enforce: restricted
  name: serval-system
---
apiVersion: v1
kind: Namespace
metadata:
  labels:
    app.kubernetes.io/part-of: serval
    pod-security.kubernetes.io/enforce: restricted
  name: serval-hosts
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: nonclusterhosts.operator.tigera.io
spec:
  group: operator.tigera.io
  names:
    kind: NonClusterHost
    plural: nonclusterhosts
    singular: nonclusterhost
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.mode
      name: Mode
      type: string
    - jsonPath: .spec.endpoint
      name: Endpoint
      type: string
    - jsonPath: .status.hosts
      name: Hosts
      type: integer
    - jsonPath: .status.replicas
      name: Replicas
      type: integer
    - jsonPath: .status.conditions[?(@.type=='Available')].status
      name: Available
      type: string
    - jsonPath: .status.conditions[?(@.type=='Degraded')].status
      name: Degraded
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: >-
          NonClusterHost runs the entrypoint for hosts outside the cluster. The only
          instance is named tigera-secure.
        properties:
          spec:
            description: How hosts outside the cluster reach it.
            properties:
              acceptTigeraTokens:
                description: >-
                  Whether the gateway also takes tokens signed by the Tigera operator's CA. The
                  default is false.
                nullable: true
                type: boolean
              additionalNames:
                description: >-
                  Further DNS names or IP addresses for the serving certificate and the route.
                  Hosts do not move to or from them.
                items:
                  maxLength: 253
                  type: string
                maxItems: 7
                nullable: true
                type: array
                x-kubernetes-validations:
                - message: >-
                    additionalNames must be up to 7 DNS names or IP addresses, with no scheme and
                    no port
                  rule: >-
                    self.all(name, isIP(name) ||
                    name.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'))
              deniedConnections:
                description: |-
                  What hosts do with an open connection that policy has come to deny. The default is End. Keep lets it go on, as Calico
                  does, unless a quarantine denies it.
                enum:
                - End
                - Keep
                - null
                nullable: true
                type: string
              endpoint:
                description: |-
                  Where hosts reach the gateway, as https://host[:port]. The host goes into the serving certificate. When it
                  changes, hosts move over, and the old one is served until `servalctl endpoint drop` drops it.
                maxLength: 268
                pattern: ^https://.+$
                type: string
                x-kubernetes-validations:
                - message: >-
                    endpoint must be https://host[:port], with a DNS name or an IP address and no
                    path
                  rule: >-
                    self.matches(r'^https://(\[[0-9A-Fa-f.]*:[0-9A-Fa-f:.]+\]|[A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?([.][A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?)*)(:(6553[0-5]|655[0-2][0-9]|65[0-4][0-9]{2}|6[0-4][0-9]{3}|[1-5][0-9]{4}|[1-9][0-9]{0,3}))?/?$') && (!self.matches('^https://[0-9.]+([:/]|$)') || self.matches('^https://(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])([.](25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])){3}([:/]|$)')) && (!self.contains('[') || isIP(self.substring(self.indexOf('[') + 1, self.indexOf(']'))))
              flowLogs:
                description: |-
                  Which of their flows hosts send to the log receiver. With Denied and with All, they also send how often each rule
                  was hit. The default is Disabled.
                enum:
                - Disabled
                - Denied
                - All
                - null
                nullable: true
                type: string
              logLevel:
                description: The least severe level that the gateway logs. The default is Info.
                enum:
                - Error
                - Warn
                - Info
                - Debug
                - null
                nullable: true
                type: string
              logReceiver:
                description: >-
                  Where the gateway relays hosts' logs. The default is Calico's fluent-bit if it
                  exists; otherwise logs are off.
                nullable: true
                properties:
                  caConfigMapName:
                    description: >-
                      A ConfigMap in Typha's namespace whose ca.crt vouches for the receiver. The
                      default is the public CAs.
                    maxLength: 253
                    nullable: true
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  clientSecretName:
                    description: >-
                      A TLS Secret in Typha's namespace to present to the receiver. The default is
                      the keypair from Serval's CA.
                    maxLength: 253
                    nullable: true
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  url:
                    description: A fluent-bit HTTP input, or anything that takes the same requests.
                    maxLength: 1024
                    type: string
                    x-kubernetes-validations:
                    - message: logReceiver.url must be http[s]://host[:port][/path]
                      rule: >-
                        self.matches(r'^https?://(\[[0-9A-Fa-f.]*:[0-9A-Fa-f:.]+\]|[A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?([.][A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?)*)(:(6553[0-5]|655[0-2][0-9]|65[0-4][0-9]{2}|6[0-4][0-9]{3}|[1-5][0-9]{4}|[1-9][0-9]{0,3}))?(/[-A-Za-z0-9._~%/]*)?$') && (!self.matches('^https?://[0-9.]+([:/]|$)') || self.matches('^https?://(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])([.](25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])){3}([:/]|$)')) && (!self.contains('[') || isIP(self.substring(self.indexOf('[') + 1, self.indexOf(']'))))
                required:
                - url
                type: object
                x-kubernetes-validations:
                - message: caConfigMapName and clientSecretName need an https:// url
                  rule: >-
                    self.url.startsWith('https:') || !(has(self.caConfigMapName) ||
                    has(self.clientSecretName))
              resources:
                description: >-
                  Replaces the container's resources. The gateway's default is a request for 250m
                  of CPU and 256Mi.
                nullable: true
                properties:
                  limits:
                    nullable: true
                    properties:
                      cpu:
                        description: Cores, such as 2 or 500m.
                        nullable: true
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a quantity such as 500m or 1Gi
                          rule: isQuantity(string(self)) && !string(self).startsWith('-')
                      memory:
                        description: Bytes, such as 512Mi.
                        nullable: true
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a quantity such as 500m or 1Gi
                          rule: isQuantity(string(self)) && !string(self).startsWith('-')
                    type: object
                  requests:
                    nullable: true
                    properties:
                      cpu:
                        description: Cores, such as 2 or 500m.
                        nullable: true
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a quantity such as 500m or 1Gi
                          rule: isQuantity(string(self)) && !string(self).startsWith('-')
                      memory:
                        description: Bytes, such as 512Mi.
                        nullable: true
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a quantity such as 500m or 1Gi
                          rule: isQuantity(string(self)) && !string(self).startsWith('-')
                    type: object
                type: object
                x-kubernetes-validations:
                - message: the cpu request must not exceed its limit
                  rule: "!has(self.requests) || !has(self.requests.cpu) || !has(self.limits) || !has(self.limits.cpu) || !quantity(string(self.requests.cpu)).isGreaterThan(quantity(string(self.limits.cpu)))"
                - message: the memory request must not exceed its limit
                  rule: "!has(self.requests) || !has(self.requests.memory) || !has(self.limits) || !has(self.limits.memory) || !quantity(string(self.requests.memory)).isGreaterThan(quantity(string(self.limits.memory)))"
              route:
                description: Exposes the gateway through a Gateway API TLSRoute, in passthrough.
                nullable: true
                properties:
                  parentRefs:
                    description: The Gateways to attach to. Each needs a TLS listener in Passthrough mode.
                    items:
                      properties:
                        name:
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        namespace:
                          description: The default is Typha's namespace.
                          maxLength: 63
                          nullable: true
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        sectionName:
                          description: The listener's name. The default is every listener that fits.
                          maxLength: 253
                          nullable: true
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                      required:
                      - name
                      type: object
                    maxItems: 8
                    minItems: 1
                    type: array
                required:
                - parentRefs
                type: object
              scaling:
                description: How the replicas follow the number of hosts.
                nullable: true
                properties:
                  enabled:
                    description: >-
                      When false, the controller never sets the number of replicas. The default is
                      true.
                    nullable: true
                    type: boolean
                  hostsPerReplica:
                    description: The default is 5000 for the gateway and 200 in legacy mode.
                    format: int32
                    minimum: 1.0
                    nullable: true
                    type: integer
                  maxReplicas:
                    description: The default is 1000.
                    format: int32
                    maximum: 1000.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  minReplicas:
                    description: The default is 1.
                    format: int32
                    maximum: 1000.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  settleSeconds:
                    description: >-
                      How long fewer replicas must have been enough before any is removed. The
                      default is 300.
                    format: int32
                    maximum: 86400.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: minReplicas must not exceed maxReplicas
                  rule: "!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas"
              scope:
                description: |-
                  What the gateway sends to a host. With Host, the default, it sends only what can change that host's firewall.
                  With Cluster, it sends all of Calico's data. Legacy mode always sends all of it.
                enum:
                - Cluster
                - Host
                - null
                nullable: true
                type: string
              seccompProfile:
                description: >-
                  The gateway's seccomp profile. RuntimeDefault, the default, refuses io_uring on
                  most runtimes.
                nullable: true
                properties:
                  localhostProfile:
                    description: The profile's path below the kubelet's seccomp folder.
                    maxLength: 253
                    minLength: 1
                    nullable: true
                    type: string
                  type:
                    enum:
                    - RuntimeDefault
                    - Localhost
                    - Unconfined
                    type: string
                required:
                - type
                type: object
                x-kubernetes-validations:
                - message: localhostProfile must be set for the type Localhost, and for no other
                  rule: (self.type == 'Localhost') == has(self.localhostProfile)
              service:
                description: The Service in front of the replicas.
                nullable: true
                properties:
                  annotations:
                    additionalProperties:
                      type: string
                    description: For example, the settings of a cloud load balancer.
                    nullable: true
                    type: object
                  externalTrafficPolicy:
                    description: >-
                      With Local, a node passes hosts only to its own replicas, and their addresses
                      stay. The default is Cluster.
                    enum:
                    - Cluster
                    - Local
                    - null
                    nullable: true
                    type: string
                  loadBalancerSourceRanges:
                    description: The ranges that the load balancer lets in. The default is all.
                    items:
                      maxLength: 43
                      type: string
                    maxItems: 64
                    nullable: true
                    type: array
                    x-kubernetes-validations:
                    - message: a list of ranges must hold up to 64, each such as 10.0.0.0/24
                      rule: self.all(range, isCIDR(range))
                  type:
                    description: The default is ClusterIP.
                    enum:
                    - ClusterIP
                    - NodePort
                    - LoadBalancer
                    - null
                    nullable: true
                    type: string
                type: object
                x-kubernetes-validations:
                - message: externalTrafficPolicy needs the type NodePort or LoadBalancer
                  rule: "!has(self.externalTrafficPolicy) || has(self.type) && self.type != 'ClusterIP'"
                - message: loadBalancerSourceRanges needs the type LoadBalancer
                  rule: "!has(self.loadBalancerSourceRanges) || has(self.type) && self.type == 'LoadBalancer'"
              servingSecretName:
                description: >-
                  A TLS Secret in Typha's namespace to serve with, instead of a certificate from
                  Serval's CA.
                maxLength: 253
                nullable: true
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                type: string
                x-kubernetes-validations:
                - message: servingSecretName must not be one of the Secrets that the controller writes
                  rule: "!(self in [\"serval-key-pair\", \"serval-typha-client-certs\", \"serval-ticket-secret\", \"serval-typha-server-certs\"])"
              trustedProxies:
                description: >-
                  The balancers and proxies that may name a host's own address. By default none
                  is believed.
                nullable: true
                properties:
                  forwardedFor:
                    description: The ranges from which X-Forwarded-For is believed.
                    items:
                      maxLength: 43
                      type: string
                    maxItems: 64
                    nullable: true
                    type: array
                    x-kubernetes-validations:
                    - message: a list of ranges must hold up to 64, each such as 10.0.0.0/24
                      rule: self.all(range, isCIDR(range))
                  proxyProtocol:
                    description: The ranges from which a connection may start with a PROXY header, v1 or v2.
                    items:
                      maxLength: 43
                      type: string
                    maxItems: 64
                    nullable: true
                    type: array
                    x-kubernetes-validations:
                    - message: a list of ranges must hold up to 64, each such as 10.0.0.0/24
                      rule: self.all(range, isCIDR(range))
                type: object
              typhaEndpoint:
                description: |-
                  Deprecated: leave it unset to run the gateway. When it is set, as host:port, a separate Typha runs instead
                  (legacy mode), and hosts reach it and the API server directly.
                maxLength: 259
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: typhaEndpoint must be host:port
                  rule: >-
                    self == '' ||
                    (self.matches(r'^(\[[0-9A-Fa-f.]*:[0-9A-Fa-f:.]+\]|[A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?([.][A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?)*):(6553[0-5]|655[0-2][0-9]|65[0-4][0-9]{2}|6[0-4][0-9]{3}|[1-5][0-9]{4}|[1-9][0-9]{0,3})$') && (!self.matches('^[0-9.]+([:/]|$)') || self.matches('^(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])([.](25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])){3}([:/]|$)')) && (!self.contains('[') || isIP(self.substring(self.indexOf('[') + 1, self.indexOf(']')))))
              unscopedHosts:
                description: >-
                  The hosts that get all of Calico's data whatever the scope is, such as those
                  that use BPF or WireGuard.
                items:
                  maxLength: 253
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                  type: string
                maxItems: 500
                nullable: true
                type: array
            required:
            - endpoint
            type: object
            x-kubernetes-validations:
            - message: "route needs a DNS name in endpoint: a TLSRoute matches on the TLS server name"
              rule: "!has(self.route) || !self.endpoint.matches(r'^https://(\\[|[0-9.]+([:/]|$))')"
          status:
            description: What the controller last saw.
            nullable: true
            properties:
              conditions:
                default: []
                description: |-
                  Available, Progressing and Degraded; for the gateway also LogsEnabled and, with a route, RouteAccepted and, while
                  the CA is being changed, CARotation; in legacy mode also SignerEnabled.
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      type: integer
                    reason:
                      type: string
                    status:
                      description: True, False or Unknown.
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - observedGeneration
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              hosts:
                description: >-
                  The HostEndpoints labelled hostendpoint.projectcalico.org/type=nonclusterhost.
                  Absent while unknown.
                format: int64
                nullable: true
                type: integer
              ioDrivers:
                default: []
                description: The I/O drivers that the gateway's running replicas use.
                items:
                  properties:
                    driver:
                      description: uring, epoll, or unknown for replicas that the controller cannot reach.
                      type: string
                    reason:
                      description: Why the replicas run this driver.
                      type: string
                    replicas:
                      format: int32
                      type: integer
                  required:
                  - driver
                  - reason
                  - replicas
                  type: object
                type: array
              mode:
                enum:
                - Gateway
                - Legacy
                - null
                nullable: true
                type: string
              observedGeneration:
                format: int64
                nullable: true
                type: integer
              readyReplicas:
                format: int64
                nullable: true
                type: integer
              replicas:
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: NonClusterHost
        type: object
        x-kubernetes-validations:
        - message: resource name must be 'tigera-secure'
          rule: self.metadata.name == 'tigera-secure'
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-valid-policies
spec:
  failurePolicy: Ignore
  matchConditions:
  - expression: >-
      oldObject == null || dyn(object).?spec.orValue({}) !=
      dyn(oldObject).?spec.orValue({}) ||
      dyn(object).metadata.?annotations[?'projectcalico.org/metadata'].orValue('null') !=
      dyn(oldObject).metadata.?annotations[?'projectcalico.org/metadata'].orValue('null')
    name: the-spec-is-new
  matchConstraints:
    resourceRules:
    - apiGroups:
      - crd.projectcalico.org
      - projectcalico.org
      apiVersions:
      - "*"
      operations:
      - CREATE
      - UPDATE
      resources:
      - globalnetworkpolicies
  validations:
  - expression: size(variables.badSelectors) == 0
    messageExpression: "string([variables.badSelectors[0]].map(f, f[0] + ': ' + strings.quote(size(f[1]) > 400 ? f[1].substring(0, 400) + '...' : f[1]) + ' is not a valid selector, so Typha would discard this object')[0])"
  - expression: size(variables.badProtocols) == 0
    messageExpression: "string([variables.badProtocols[0]].map(f, f[0] + ': ' + strings.quote(size(f[1]) > 400 ? f[1].substring(0, 400) + '...' : f[1]) + ' is not TCP, UDP, SCTP, ICMP, ICMPv6, UDPLite or a number from 1 to 255, so Typha would discard this object')[0])"
  - expression: size(variables.badPorts) == 0
    messageExpression: "string([variables.badPorts[0]].map(f, f[0] + ': ' + strings.quote(size(f[1]) > 400 ? f[1].substring(0, 400) + '...' : f[1]) + ' is not a port from 1 to 65535, a range such as 80:90, or the name of a port, so Typha would discard this object')[0])"
  - expression: size(variables.strayPorts) == 0
    messageExpression: "string([variables.strayPorts[0]].map(f, f[0] + ': ' + strings.quote(size(f[1]) > 400 ? f[1].substring(0, 400) + '...' : f[1]) + ' is in a rule whose protocol is not TCP, UDP or SCTP, so Typha would discard this object')[0])"
  - expression: size(variables.badVersions) == 0
    messageExpression: "string([variables.badVersions[0]].map(f, f[0] + ': ' + strings.quote(size(f[1]) > 400 ? f[1].substring(0, 400) + '...' : f[1]) + ' is not 4 or 6, so Typha would discard this object')[0])"
  - expression: size(variables.badTypes) == 0
    messageExpression: "string([variables.badTypes[0]].map(f, f[0] + ': ' + strings.quote(size(f[1]) > 400 ? f[1].substring(0, 400) + '...' : f[1]) + ' is not from 0 to 254, so Typha would discard this object')[0])"
  - expression: size(variables.badCodes) == 0
    messageExpression: "string([variables.badCodes[0]].map(f, f[0] + ': ' + strings.quote(size(f[1]) > 400 ? f[1].substring(0, 400) + '...' : f[1]) + ' is not from 0 to 255, so Typha would discard this object')[0])"
  - expression: size(variables.badHints) == 0
    messageExpression: "string([variables.badHints[0]].map(f, f[0] + ': ' + strings.quote(size(f[1]) > 400 ? f[1].substring(0, 400) + '...' : f[1]) + ' is not AssumeNeededOnEveryNode, given once, so Typha would discard this object')[0])"
  - expression: size(variables.badMetadata) == 0
    messageExpression: "string([variables.badMetadata[0]].map(f, f[0] + ': ' + strings.quote(size(f[1]) > 400 ? f[1].substring(0, 400) + '...' : f[1]) + ' is not an object in JSON, so Typha would discard this object')[0])"
  variables:
  - expression: dyn(object).?spec.orValue({})
    name: spec
  - expression: "variables.spec.?ingress.orValue([]).map(r, {'at': dyn('spec.ingress[*]'), 'it': dyn(r)}) + variables.spec.?egress.orValue([]).map(r, {'at': dyn('spec.egress[*]'), 'it': dyn(r)})"
    name: rules
  - expression: "variables.rules.map(p, has(p.it.source), {'at': dyn(p.at + '.source'), 'it': dyn(p.it.source), 'rule': dyn(p.it)}) + variables.rules.map(p, has(p.it.destination), {'at': dyn(p.at + '.destination'), 'it': dyn(p.it.destination), 'rule': dyn(p.it)})"
    name: ends
  - expression: >-
      variables.ends.map(p, p.it.?selector.hasValue(), [string(p.at) + '.selector',
      string(p.it.selector)]) + variables.ends.map(p, p.it.?notSelector.hasValue(),
      [string(p.at) + '.notSelector', string(p.it.notSelector)]) + variables.ends.map(p,
      p.it.?namespaceSelector.hasValue(), [string(p.at) + '.namespaceSelector',
      string(p.it.namespaceSelector)]) + variables.ends.map(p,
      p.it.?serviceAccounts.?selector.hasValue(), [string(p.at) + '.serviceAccounts.selector',
      string(p.it.serviceAccounts.selector)])
    name: selectors
  - expression: "[variables.spec.?namespaceSelector.orValue(''), variables.spec.?serviceAccountSelector.orValue('')].map(s, string(s))"
    name: narrowing
  - expression: "[string(variables.spec.?selector.orValue(''))].map(s, s == '' ? [s, s, s] : [s, '(' + s + ')', '((' + s + '))'])[0]"
    name: forms
  - expression: >-
      (variables.forms + variables.narrowing + variables.selectors.map(f,
      f[1])).filter(s, !(s.matches(r'^[ \t]*$') || (s + '&&').matches(r'''^([ \t!(]*((has\([
      \t]*[\w./-]+|(all|global)\()[ \t]*\)|[\w./-]+(([ \t]*[=!]=|[
      \t]+(contains|(starts|ends)[ \t]*with))[ \t]*("[^"]*"|'[^']*')|[ \t]+(not[ \t]*)?in[ \t]*\{[
      \t]*(("[^"]*"|'[^']*')[ \t]*,[ \t]*)*(("[^"]*"|'[^']*')[ \t]*)?\}))[ \t)]*(&&|\|\|))+$''') &&
      [s.findAll(r'''("[^"]*"|'[^']*')|[^"']+''').filter(t,
      !t.matches(r'''^["']''')).join(' ')].all(b, !b.matches(r'[\w./-]{513}') &&
      [b.findAll('[()]').join().replace('()', '').replace('()', '').replace('()', '').replace('()', '').replace('()',
      '').replace('()', '').replace('()', '').replace('()', '').replace('()',
      '').replace('()', '').replace('()', '').replace('()', '')].all(u, u == '' ||
      u.startsWith('(') && u.endsWith(')') && size(u.replace('(', '')) * 2 == size(u)))))
    name: unreadable
  - expression: "[['spec.selector', variables.forms[0]]].filter(f, variables.forms[size(variables.narrowing.filter(s, s != '' && !(s in variables.unreadable)))] in variables.unreadable) + variables.selectors.filter(f, f[1] in variables.unreadable) + variables.ends.map(p, p.it.?selector.orValue('').matches(r'^[ \\t]+$') && (p.it.?namespaceSelector.orValue('') != '' || [p.it.?serviceAccounts.?names.orValue([])].all(l, l.all(n, !n.contains(\"'\")) && (size(l) > 0 || p.it.?serviceAccounts.?selector.orValue('') != ''))), [string(p.at) + '.selector', string(p.it.selector)])"
    name: badSelectors
  - expression: >-
      (variables.rules.map(p, p.it.?protocol.hasValue(), [string(p.at) + '.protocol',
      string(p.it.protocol)]) + variables.rules.map(p, p.it.?notProtocol.hasValue(),
      [string(p.at) + '.notProtocol', string(p.it.notProtocol)])).filter(f,
      !f[1].lowerAscii().matches('^(tcp|udp|icmp|icmpv6|sctp|udplite|0*([1-9][0-9]?|1[0-9][0-9]|2[0-4][0-9]|25[0-5]))$'))
    name: badProtocols
  - expression: >-
      (variables.ends.map(p, [string(p.at) + '.ports'] +
      p.it.?ports.orValue([]).map(n, string(n)).filter(n, !(n.matches('^0*[1-9][0-9]{0,4}(:0*[1-9][0-9]{0,4})?$')
      && [n.split(':').map(e, int(e))].all(e, e[0] <= e[size(e) - 1] && e[size(e) - 1]
      <= 65535) || size(n) <= 15 && n.matches('^[a-z0-9]+(-[a-z0-9]+)*$') &&
      n.matches('[a-z]')))) + variables.ends.map(p, [string(p.at) + '.notPorts'] +
      p.it.?notPorts.orValue([]).map(n, string(n)).filter(n,
      !(n.matches('^0*[1-9][0-9]{0,4}(:0*[1-9][0-9]{0,4})?$') && [n.split(':').map(e, int(e))].all(e, e[0] <= e[size(e) - 1] &&
      e[size(e) - 1] <= 65535) || size(n) <= 15 &&
      n.matches('^[a-z0-9]+(-[a-z0-9]+)*$') && n.matches('[a-z]'))))).filter(f, size(f) > 1)
    name: badPorts
  - expression: "(variables.ends.map(p, [string(p.at) + '.ports'] + p.it.?ports.orValue([]).map(n, string(n)).filter(n, has(p.rule.protocol) ? !string(p.rule.protocol).lowerAscii().matches('^(tcp|udp|sctp|0*(6|17|132))$') : !n.matches('[a-z]'))) + variables.ends.map(p, [string(p.at) + '.notPorts'] + p.it.?notPorts.orValue([]).map(n, string(n)).filter(n, has(p.rule.protocol) ? !string(p.rule.protocol).lowerAscii().matches('^(tcp|udp|sctp|0*(6|17|132))$') : !n.matches('[a-z]')))).filter(f, size(f) > 1)"
    name: strayPorts
  - expression: >-
      variables.rules.map(p, p.it.?ipVersion.hasValue(), [string(p.at) +
      '.ipVersion', string(p.it.ipVersion)]).filter(f, !(f[1] in ['4', '6']))
    name: badVersions
  - expression: >-
      (variables.rules.map(p, p.it.?icmp.?type.hasValue(), [string(p.at) +
      '.icmp.type', string(p.it.icmp.type)]) + variables.rules.map(p,
      p.it.?notICMP.?type.hasValue(), [string(p.at) + '.notICMP.type', string(p.it.notICMP.type)])).filter(f,
      int(f[1]) < 0 || int(f[1]) > 254)
    name: badTypes
  - expression: >-
      (variables.rules.map(p, p.it.?icmp.?code.hasValue(), [string(p.at) +
      '.icmp.code', string(p.it.icmp.code)]) + variables.rules.map(p,
      p.it.?notICMP.?code.hasValue(), [string(p.at) + '.notICMP.code', string(p.it.notICMP.code)])).filter(f,
      int(f[1]) < 0 || int(f[1]) > 255)
    name: badCodes
  - expression: "[variables.spec.?performanceHints.orValue([]).map(h, string(h))].map(l, size(l) > 1 || l.exists(h, h != 'AssumeNeededOnEveryNode'), ['spec.performanceHints', l.join(', ')])"
    name: badHints
  - expression: "[dyn(object).metadata.?annotations[?'projectcalico.org/metadata'].orValue('null')].map(v, !v.matches(r'^\\s*(null|[{](\"([^\"\\\\]|\\\\.)*\"|[-+.0-9eE]|true|false|null|[\\[\\]{}:,\\s])*[}])\\s*$'), ['projectcalico.org/metadata', v])"
    name: badMetadata
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-valid-policies
spec:
  policyName: serval-valid-policies
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-valid-endpoints
spec:
  failurePolicy: Ignore
  matchConditions:
  - expression: >-
      oldObject == null || dyn(object).?spec.orValue({}) !=
      dyn(oldObject).?spec.orValue({}) ||
      dyn(object).metadata.?annotations[?'projectcalico.org/metadata'].orValue('null') !=
      dyn(oldObject).metadata.?annotations[?'projectcalico.org/metadata'].orValue('null')
    name: the-spec-is-new
  matchConstraints:
    resourceRules:
    - apiGroups:
      - crd.projectcalico.org
      - projectcalico.org
      apiVersions:
      - "*"
      operations:
      - CREATE
      - UPDATE
      resources:
      - hostendpoints
  validations:
  - expression: size(variables.badNodes) == 0
    messageExpression: "string([variables.badNodes[0]].map(f, f[0] + ': ' + strings.quote(size(f[1]) > 400 ? f[1].substring(0, 400) + '...' : f[1]) + ' names no host, so Typha would discard this object')[0])"
  - expression: size(variables.badInterfaces) == 0
    messageExpression: "string([variables.badInterfaces[0]].map(f, f[0] + ': ' + strings.quote(size(f[1]) > 400 ? f[1].substring(0, 400) + '...' : f[1]) + ' is not * or the name of an interface, of up to 15 letters, digits, dots, dashes and underscores, so Typha would discard this object')[0])"
  - expression: size(variables.badNames) == 0
    messageExpression: "string([variables.badNames[0]].map(f, f[0] + ': ' + strings.quote(size(f[1]) > 400 ? f[1].substring(0, 400) + '...' : f[1]) + ' is not a name of up to 128 letters, digits, dots, dashes and underscores, so Typha would discard this object')[0])"
  - expression: size(variables.badProtocols) == 0
    messageExpression: "string([variables.badProtocols[0]].map(f, f[0] + ': ' + strings.quote(size(f[1]) > 400 ? f[1].substring(0, 400) + '...' : f[1]) + ' is not TCP, UDP or SCTP, so Typha would discard this object')[0])"
  - expression: size(variables.badPorts) == 0
    messageExpression: "string([variables.badPorts[0]].map(f, f[0] + ': ' + strings.quote(size(f[1]) > 400 ? f[1].substring(0, 400) + '...' : f[1]) + ' is not a port from 1 to 65535, so Typha would discard this object')[0])"
  - expression: size(variables.badMetadata) == 0
    messageExpression: "string([variables.badMetadata[0]].map(f, f[0] + ': ' + strings.quote(size(f[1]) > 400 ? f[1].substring(0, 400) + '...' : f[1]) + ' is not an object in JSON, so Typha would discard this object')[0])"
  variables:
  - expression: dyn(object).?spec.orValue({})
    name: spec
  - expression: "[string(variables.spec.?node.orValue(''))].map(v, v == '', ['spec.node', v])"
    name: badNodes
  - expression: "[string(variables.spec.?interfaceName.orValue(''))].map(v, !v.matches('^([*]|[a-zA-Z0-9_.-]{0,15})$'), ['spec.interfaceName', v])"
    name: badInterfaces
  - expression: >-
      variables.spec.?profiles.orValue([]).map(i, string(i)).map(v,
      !v.matches('^[a-zA-Z0-9_.-]{1,128}$'), ['spec.profiles[*]', v]) +
      variables.spec.?ports.orValue([]).map(i, string(i.name)).map(v, !v.matches('^[a-zA-Z0-9_.-]{1,128}$'),
      ['spec.ports[*].name', v])
    name: badNames
  - expression: >-
      variables.spec.?ports.orValue([]).map(i, string(i.protocol)).map(v,
      !(v.lowerAscii() in ['tcp', 'udp', 'sctp']), ['spec.ports[*].protocol', v])
    name: badProtocols
  - expression: >-
      variables.spec.?ports.orValue([]).map(i, string(i.port)).map(v, int(v) < 1 ||
      int(v) > 65535, ['spec.ports[*].port', v])
    name: badPorts
  - expression: "[dyn(object).metadata.?annotations[?'projectcalico.org/metadata'].orValue('null')].map(v, !v.matches(r'^\\s*(null|[{](\"([^\"\\\\]|\\\\.)*\"|[-+.0-9eE]|true|false|null|[\\[\\]{}:,\\s])*[}])\\s*$'), ['projectcalico.org/metadata', v])"
    name: badMetadata
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-valid-endpoints
spec:
  policyName: serval-valid-endpoints
  validationActions:
  - Deny
---
apiVersion: v1
kind: ServiceAccount
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: tigera-noncluster-host
  namespace: serval-hosts
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: tigera-noncluster-host
rules:
- apiGroups:
  - crd.projectcalico.org
  - projectcalico.org
  resourceNames:
  - default
  resources:
  - clusterinformations
  verbs:
  - get
- apiGroups:
  - crd.projectcalico.org
  - projectcalico.org
  resources:
  - felixconfigurations
  verbs:
  - get
  - list
- apiGroups:
  - crd.projectcalico.org
  - projectcalico.org
  resources:
  - ippools
  verbs:
  - list
- apiGroups:
  - ""
  resources:
  - nodes
  verbs:
  - get
- apiGroups:
  - operator.tigera.io
  resources:
  - nonclusterhosts/tunnel
  verbs:
  - get
- apiGroups:
  - linseed.tigera.io
  resources:
  - flowlogs
  - dnslogs
  - policyactivity
  verbs:
  - create
- apiGroups:
  - certificates.k8s.io
  resources:
  - certificatesigningrequests
  verbs:
  - create
  - watch
- apiGroups:
  - certificates.tigera.io
  resourceNames:
  - typha-client-noncluster-host
  resources:
  - certificatesigningrequests/common-name
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: tigera-noncluster-host
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: tigera-noncluster-host
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: system:serviceaccounts:serval-hosts
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-directions
  namespace: serval-system
rules:
- apiGroups:
  - ""
  resourceNames:
  - serval-directions
  resources:
  - configmaps
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-directions
  namespace: serval-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: serval-directions
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: system:serviceaccounts:serval-hosts
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-envelopes
  namespace: serval-hosts
rules:
- apiGroups:
  - ""
  resources:
  - configmaps
  verbs:
  - get
  - delete
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-envelopes
  namespace: serval-hosts
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: serval-envelopes
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: system:serviceaccounts:serval-hosts
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: tigera-noncluster-host
  namespace: serval-hosts
rules:
- apiGroups:
  - ""
  resourceNames:
  - tigera-noncluster-host
  resources:
  - serviceaccounts/token
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: tigera-noncluster-host
  namespace: serval-hosts
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: tigera-noncluster-host
subjects:
- kind: ServiceAccount
  name: tigera-noncluster-host
  namespace: serval-hosts
---
apiVersion: v1
kind: Secret
metadata:
  annotations:
    kubernetes.io/service-account.name: tigera-noncluster-host
  labels:
    app.kubernetes.io/part-of: serval
  name: tigera-noncluster-host
  namespace: serval-hosts
type: kubernetes.io/service-account-token
---
apiVersion: v1
kind: ServiceAccount
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval
  namespace: calico-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval
rules:
- apiGroups:
  - authentication.k8s.io
  resources:
  - tokenreviews
  verbs:
  - create
- apiGroups:
  - authorization.k8s.io
  resources:
  - subjectaccessreviews
  verbs:
  - create
- apiGroups:
  - authentication.k8s.io
  resources:
  - userextras/authentication.kubernetes.io/credential-id
  - userextras/authentication.kubernetes.io/pod-name
  - userextras/authentication.kubernetes.io/pod-uid
  - userextras/authentication.kubernetes.io/node-name
  - userextras/authentication.kubernetes.io/node-uid
  - uids
  verbs:
  - impersonate
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: serval
subjects:
- kind: ServiceAccount
  name: serval
  namespace: calico-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval
  namespace: serval-hosts
rules:
- apiGroups:
  - ""
  resources:
  - serviceaccounts
  verbs:
  - get
  - impersonate
- apiGroups:
  - ""
  resources:
  - serviceaccounts
  verbs:
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval
  namespace: serval-hosts
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: serval
subjects:
- kind: ServiceAccount
  name: serval
  namespace: calico-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-viewer
  namespace: serval-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-viewer
rules:
- apiGroups:
  - operator.tigera.io
  resourceNames:
  - tigera-secure
  resources:
  - nonclusterhosts/hosts
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-viewer
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: serval-viewer
subjects:
- kind: ServiceAccount
  name: serval-viewer
  namespace: serval-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-inspector
  namespace: serval-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-inspector
rules:
- apiGroups:
  - operator.tigera.io
  resourceNames:
  - tigera-secure
  resources:
  - nonclusterhosts/hosts
  - nonclusterhosts/policy
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-inspector
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: serval-inspector
subjects:
- kind: ServiceAccount
  name: serval-inspector
  namespace: serval-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-flow-reader
  namespace: serval-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-flow-reader
rules:
- apiGroups:
  - operator.tigera.io
  resourceNames:
  - tigera-secure
  resources:
  - nonclusterhosts/flows
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-flow-reader
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: serval-flow-reader
subjects:
- kind: ServiceAccount
  name: serval-flow-reader
  namespace: serval-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-controller
  namespace: serval-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-controller
rules:
- apiGroups:
  - operator.tigera.io
  resources:
  - nonclusterhosts
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - operator.tigera.io
  resources:
  - nonclusterhosts/status
  verbs:
  - update
- apiGroups:
  - operator.tigera.io
  resourceNames:
  - non-cluster-hosts
  resources:
  - tigerastatuses
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - operator.tigera.io
  resourceNames:
  - non-cluster-hosts
  resources:
  - tigerastatuses/status
  verbs:
  - update
- apiGroups:
  - operator.tigera.io
  resourceNames:
  - default
  resources:
  - installations
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - crd.projectcalico.org
  - projectcalico.org
  resources:
  - hostendpoints
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - crd.projectcalico.org
  - projectcalico.org
  resources:
  - tiers
  - globalnetworkpolicies
  - networkpolicies
  - globalnetworksets
  - networksets
  - stagedglobalnetworkpolicies
  - stagednetworkpolicies
  - stagedkubernetesnetworkpolicies
  verbs:
  - list
  - watch
- apiGroups:
  - crd.projectcalico.org
  - projectcalico.org
  resourceNames:
  - default
  resources:
  - clusterinformations
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - certificates.k8s.io
  resources:
  - certificatesigningrequests
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - certificates.k8s.io
  resources:
  - certificatesigningrequests/approval
  - certificatesigningrequests/status
  verbs:
  - update
- apiGroups:
  - certificates.k8s.io
  resourceNames:
  - tigera.io/operator-signer
  resources:
  - signers
  verbs:
  - approve
  - sign
- apiGroups:
  - authorization.k8s.io
  resources:
  - subjectaccessreviews
  verbs:
  - create
- apiGroups:
  - crd.projectcalico.org
  - projectcalico.org
  resourceNames:
  - calico-system
  - default
  resources:
  - tiers
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - gateway.networking.k8s.io
  resources:
  - gateways
  verbs:
  - list
  - watch
- apiGroups:
  - apiextensions.k8s.io
  resources:
  - customresourcedefinitions
  verbs:
  - list
  - watch
- apiGroups:
  - apiregistration.k8s.io
  resources:
  - apiservices
  verbs:
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: serval-controller
subjects:
- kind: ServiceAccount
  name: serval-controller
  namespace: serval-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-controller
  namespace: serval-system
rules:
- apiGroups:
  - ""
  resourceNames:
  - serval-ca
  resources:
  - secrets
  verbs:
  - get
  - list
  - watch
  - create
  - patch
- apiGroups:
  - ""
  resourceNames:
  - serval-ca-rotation
  resources:
  - secrets
  verbs:
  - list
  - watch
- apiGroups:
  - ""
  resourceNames:
  - serval-directions
  resources:
  - configmaps
  verbs:
  - get
  - list
  - watch
  - create
  - patch
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - create
- apiGroups:
  - coordination.k8s.io
  resourceNames:
  - serval-controller
  resources:
  - leases
  verbs:
  - get
  - update
- apiGroups:
  - ""
  resourceNames:
  - serval-beacon
  resources:
  - serviceaccounts
  verbs:
  - get
  - patch
- apiGroups:
  - ""
  resourceNames:
  - serval-inventory-0
  - serval-inventory-1
  - serval-inventory-2
  - serval-inventory-3
  - serval-inventory-4
  - serval-inventory-5
  - serval-inventory-6
  - serval-inventory-7
  - serval-inventory-8
  - serval-inventory-9
  - serval-inventory-10
  - serval-inventory-11
  - serval-inventory-12
  - serval-inventory-13
  - serval-inventory-14
  - serval-inventory-15
  resources:
  - configmaps
  verbs:
  - get
  - create
  - patch
- apiGroups:
  - ""
  resourceNames:
  - serval-break-glass
  resources:
  - configmaps
  verbs:
  - get
  - create
  - patch
- apiGroups:
  - ""
  resourceNames:
  - serval-viewer
  resources:
  - serviceaccounts/token
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-controller
  namespace: serval-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: serval-controller
subjects:
- kind: ServiceAccount
  name: serval-controller
  namespace: serval-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-controller
  namespace: serval-hosts
rules:
- apiGroups:
  - ""
  resources:
  - configmaps
  verbs:
  - list
  - watch
  - delete
- apiGroups:
  - ""
  resources:
  - serviceaccounts
  verbs:
  - list
  - watch
- apiGroups:
  - events.k8s.io
  resources:
  - events
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-controller
  namespace: serval-hosts
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: serval-controller
subjects:
- kind: ServiceAccount
  name: serval-controller
  namespace: serval-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-controller
  namespace: default
rules:
- apiGroups:
  - events.k8s.io
  resources:
  - events
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-controller
  namespace: default
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: serval-controller
subjects:
- kind: ServiceAccount
  name: serval-controller
  namespace: serval-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-controller
  namespace: calico-system
rules:
- apiGroups:
  - ""
  resources:
  - secrets
  - configmaps
  - services
  - pods
  verbs:
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - pods/proxy
  verbs:
  - get
- apiGroups:
  - apps
  resourceNames:
  - calico-typha
  resources:
  - deployments
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - apps
  resourceNames:
  - serval
  - calico-typha-noncluster-host
  resources:
  - deployments
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - apps
  resourceNames:
  - serval
  - calico-typha-noncluster-host
  resources:
  - deployments/scale
  verbs:
  - patch
- apiGroups:
  - ""
  resourceNames:
  - serval
  - serval-peers
  - calico-typha-noncluster-host
  resources:
  - services
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ""
  resourceNames:
  - serval-key-pair
  - serval-typha-client-certs
  - serval-ticket-secret
  - serval-typha-server-certs
  resources:
  - secrets
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ""
  resourceNames:
  - serval-ca-bundle
  resources:
  - configmaps
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - policy
  resourceNames:
  - serval
  resources:
  - poddisruptionbudgets
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - gateway.networking.k8s.io
  resourceNames:
  - serval
  resources:
  - tlsroutes
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - crd.projectcalico.org
  - projectcalico.org
  resources:
  - networkpolicies
  verbs:
  - create
- apiGroups:
  - crd.projectcalico.org
  - projectcalico.org
  resourceNames:
  - calico-system.serval
  - calico-system.serval-fluent-bit
  - calico-system.typha-noncluster-host-access
  - default.serval
  - default.serval-fluent-bit
  - default.typha-noncluster-host-access
  resources:
  - networkpolicies
  verbs:
  - get
  - list
  - watch
  - update
  - delete
- apiGroups:
  - projectcalico.org
  resourceNames:
  - calico-system.*
  - default.*
  resources:
  - tier.networkpolicies
  verbs:
  - get
  - create
  - update
  - delete
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-controller
  namespace: calico-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: serval-controller
subjects:
- kind: ServiceAccount
  name: serval-controller
  namespace: serval-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-controller
  namespace: tigera-operator
rules:
- apiGroups:
  - ""
  resourceNames:
  - tigera-ca-private
  resources:
  - secrets
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ""
  resourceNames:
  - kubernetes-services-endpoint
  resources:
  - configmaps
  verbs:
  - get
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-controller
  namespace: tigera-operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: serval-controller
subjects:
- kind: ServiceAccount
  name: serval-controller
  namespace: serval-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  labels:
    app.kubernetes.io/part-of: serval
  name: serval-beacon
  namespace: serval-system
---
apiVersion: apps/v1
kind: Deployment
metadata:
  labels:
    app.kubernetes.io/name: serval-controller
    app.kubernetes.io/part-of: serval
    k8s-app: serval-controller
  name: serval-controller
  namespace: serval-system
spec:
  revisionHistoryLimit: 2
  selector:
    matchLabels:
      k8s-app: serval-controller
  strategy:
    rollingUpdate:
      maxSurge: 100%
      maxUnavailable: 0
    type: RollingUpdate
  template:
    metadata:
      annotations:
        prometheus.io/path: /metrics
        prometheus.io/port: "8080"
        prometheus.io/scrape: "true"
      labels:
        app.kubernetes.io/name: serval-controller
        app.kubernetes.io/part-of: serval
        k8s-app: serval-controller
    spec:
      containers:
      - command:
        - /usr/bin/serval-controller
        env:
        - name: SERVAL_IMAGE
          value: localhost/serval:0.3.0
        - name: SERVAL_TYPHA_NAMESPACE
          value: calico-system
        - name: SERVAL_OPERATOR_NAMESPACE
          value: tigera-operator
        image: localhost/serval:0.3.0
        livenessProbe:
          httpGet:
            path: /liveness
            port: 8080
          periodSeconds: 20
          timeoutSeconds: 5
        name: serval-controller
        ports:
        - containerPort: 8080
          name: health
        readinessProbe:
          httpGet:
            path: /readiness
            port: 8080
          periodSeconds: 10
          timeoutSeconds: 5
        resources:
          limits:
            memory: 256Mi
          requests:
            cpu: 10m
            memory: 64Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsNonRoot: true
          seccompProfile:
            type: RuntimeDefault
        terminationMessagePolicy: FallbackToLogsOnError
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      serviceAccountName: serval-controller
      tolerations:
      - effect: NoSchedule
        key: node-role.kubernetes.io/control-plane
        operator: Exists
      - effect: NoSchedule
        key: node-role.kubernetes.io/master
        operator: Exists
      - key: CriticalAddonsOnly
        operator: Exists
