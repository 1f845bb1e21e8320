apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata: {name: default.db}
spec:
  selector: role == 'db' && !has(projectcalico.org/namespace)
  types: [Ingress, Egress]
  ingress:
    - action: Allow
      protocol: TCP
      source:
        selector: role == 'web' && hostendpoint.projectcalico.org/type == 'nonclusterhost'
        namespaceSelector: global()
      destination: {ports: [5432]}
  egress:
    - action: Allow
      protocol: TCP
      destination: {nets: [203.0.113.0/24], ports: [443]}
