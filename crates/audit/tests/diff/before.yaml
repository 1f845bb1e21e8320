---
apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata: {name: db}
spec:
  order: 100
  selector: role == 'db'
  ingress:
    - action: Allow
      protocol: TCP
      source: {selector: role == 'web' || app == 'checkout'}
      destination: {ports: [5432]}
---
apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata: {name: metrics}
spec:
  order: 200
  selector: role == 'db'
  ingress:
    - action: Allow
      protocol: TCP
      source: {selector: net == 'offices'}
      destination: {ports: [9100, 9187]}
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
