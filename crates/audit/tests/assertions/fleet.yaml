apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata: {name: db}
spec:
  order: 10
  selector: role == 'db'
  ingress:
    - {action: Allow, protocol: TCP, source: {selector: role == 'web'}, destination: {ports: [5432]}}
    - {action: Allow, protocol: TCP, source: {selector: site == 'office'}, destination: {ports: ["8000:8099"]}}
    - {action: Allow, protocol: UDP, source: {ports: [53]}, destination: {ports: [5432]}}
    - {action: Allow, protocol: TCP, source: {selector: app == 'api'}, destination: {ports: [6432]}}
    - {action: Allow, protocol: TCP, ipVersion: 6, destination: {ports: [9100]}}
    - {action: Allow, protocol: TCP, destination: {ports: [443]}}
    - {action: Allow, protocol: ICMP, icmp: {type: 8}}
---
apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata: {name: ci}
spec:
  selector: role == 'ci'
  egress:
    - {action: Deny, protocol: TCP, destination: {ports: [443]}}
    - {action: Allow}
---
apiVersion: projectcalico.org/v3
kind: GlobalNetworkSet
metadata: {name: office, labels: {site: office}}
spec: {nets: [203.0.113.0/25]}
---
apiVersion: projectcalico.org/v3
kind: HostEndpointList
items:
  - metadata: {name: db-1, labels: {role: db, hostendpoint.projectcalico.org/type: nonclusterhost}}
    spec: {node: db-1, interfaceName: eth0, expectedIPs: [192.0.2.1]}
  - metadata: {name: web-1, labels: {role: web, hostendpoint.projectcalico.org/type: nonclusterhost}}
    spec: {node: web-1, interfaceName: "*", expectedIPs: [192.0.2.11], profiles: [projectcalico-default-allow]}
  - metadata: {name: web-2, labels: {role: web, hostendpoint.projectcalico.org/type: nonclusterhost}}
    spec: {node: web-2, interfaceName: "*", expectedIPs: [192.0.2.12], profiles: [projectcalico-default-allow]}
  - metadata: {name: ci-1, labels: {role: ci, hostendpoint.projectcalico.org/type: nonclusterhost}}
    spec: {node: ci-1, interfaceName: "*", expectedIPs: [192.0.2.21], profiles: [projectcalico-default-allow]}
---
apiVersion: v1
kind: Pod
metadata: {name: api-1, namespace: shop, labels: {app: api}}
spec: {nodeName: node-1, containers: [{name: c}]}
status: {podIP: 10.1.0.1}
---
apiVersion: v1
kind: Pod
metadata: {name: api-1, namespace: lab, labels: {app: api}}
spec: {nodeName: node-1, containers: [{name: c}]}
status: {podIP: 10.1.0.2}
