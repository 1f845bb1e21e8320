# The hosts, for a run with no cluster. `kubectl get hostendpoints -o yaml` prints such a file.
apiVersion: projectcalico.org/v3
kind: HostEndpointList
items:
  - metadata:
      name: web-1
      labels: {role: web, hostendpoint.projectcalico.org/type: nonclusterhost}
    spec: {node: web-1, interfaceName: "*", expectedIPs: [198.51.100.2], profiles: [projectcalico-default-allow]}
  - metadata:
      name: ci-1
      labels: {role: ci, hostendpoint.projectcalico.org/type: nonclusterhost}
    spec: {node: ci-1, interfaceName: "*", expectedIPs: [198.51.100.3], profiles: [projectcalico-default-allow]}
  - metadata:
      name: db-1
      labels: {role: db, hostendpoint.projectcalico.org/type: nonclusterhost}
    spec: {node: db-1, interfaceName: "*", expectedIPs: [198.51.100.1]}
