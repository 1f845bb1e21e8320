apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata: {name: db}
spec:
  order: 100
  selector: role == 'db'
  ingress:
    - action: Allow
      protocol: TCP
      source: {selector: role == 'web'}
      destination: {ports: [5432]}
    - action: Allow
      protocol: TCP
      source: {selector: role == 'batch'}
      destination: {ports: [5432]}
---
apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata: {name: batch}
spec:
  selector: role == 'batch'
  egress:
    - action: Allow
      protocol: TCP
      destination: {ports: [443]}
---
apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata: {name: no-mail}
spec:
  selector: role == 'web'
  egress:
    - action: Deny
      protocol: TCP
      destination: {notNets: [10.0.0.0/8], ports: [25, 587]}
    - action: Allow
