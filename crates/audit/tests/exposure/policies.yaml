apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata: {name: db}
spec:
  order: 100
  selector: role == 'db'
  ingress:
    - {action: Allow, protocol: TCP, source: {selector: role == 'web'}, destination: {ports: [5432]}}
    - {action: Allow, protocol: TCP, source: {nets: [10.0.1.2/32]}, destination: {ports: [5432]}}
---
apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata: {name: web}
spec:
  order: 100
  selector: role == 'web'
  ingress:
    - {action: Deny, source: {selector: feed == 'threats'}}
    - {action: Allow, protocol: TCP, destination: {ports: [80, 443]}}
    - {action: Allow, protocol: TCP, source: {nets: [10.0.0.0/8], notSelector: role == 'db'}, destination: {ports: [8080]}}
    - {action: Allow, source: {nets: [172.16.9.9/32]}}
---
apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata: {name: operations}
spec:
  order: 200
  selector: has(role)
  ingress:
    - {action: Allow, protocol: TCP, source: {selector: app == 'prometheus'}, destination: {ports: ["9100:9110"]}}
    - {action: Allow, protocol: ICMP, icmp: {type: 8}, source: {selector: network == 'office'}}
---
apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata: {name: canary}
spec:
  selector: env == 'canary'
  egress:
    - {action: Allow, protocol: UDP}
---
apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata: {name: cache}
spec:
  selector: role == 'cahce'
  ingress:
    - {action: Allow}
---
apiVersion: projectcalico.org/v3
kind: GlobalNetworkSet
metadata: {name: office, labels: {network: office}}
spec: {nets: [198.51.100.0/24]}
---
apiVersion: projectcalico.org/v3
kind: GlobalNetworkSet
metadata: {name: threats, labels: {feed: threats}}
spec: {nets: [203.0.113.7/32, 203.0.113.64/28, 192.0.2.99/32]}
