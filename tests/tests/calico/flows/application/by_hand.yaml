# What a careful person would write for the shop. Recommendations may have twice as many rules.
- selector: env == 'prod'
  ingress:
    - {action: Allow, protocol: TCP, source: {selector: role == 'mon'}, destination: {ports: [9100]}}
    - {action: Allow, protocol: ICMP, icmp: {type: 8}, source: {selector: role == 'mon'}}
  egress:
    - {action: Allow, protocol: UDP, destination: {nets: [203.0.113.53/32], ports: [123]}}
    - {action: Allow, protocol: UDP, destination: {selector: role == 'mon', ports: [514]}}
- selector: role == 'web'
  ingress:
    - {action: Allow, protocol: TCP, source: {nets: [198.51.100.0/24]}, destination: {ports: [443]}}
    - {action: Allow, protocol: TCP, source: {selector: app == 'checkout'}, destination: {ports: [443]}}
  egress:
    - {action: Allow, protocol: TCP, destination: {selector: role == 'app', ports: [8080]}}
    - {action: Allow, protocol: TCP, destination: {selector: role == 'db', ports: [6379]}}
- selector: role == 'app'
  applyOnForward: true
  ingress:
    - {action: Allow, protocol: TCP, source: {selector: role == 'web'}, destination: {nets: [172.17.0.0/16], ports: [80]}}
    - {action: Allow, protocol: TCP, source: {nets: [172.17.0.0/16]}, destination: {selector: role == 'db', ports: [5432]}}
    - {action: Allow, protocol: UDP, source: {nets: [172.17.0.0/16]}, destination: {nets: [203.0.113.53/32], ports: [53]}}
  egress:
    - {action: Allow, protocol: TCP, destination: {nets: [172.17.0.0/16], ports: [80]}}
    - {action: Allow, protocol: TCP, destination: {selector: role == 'db', ports: [5432]}}
    - {action: Allow, protocol: UDP, destination: {nets: [203.0.113.53/32], ports: [53]}}
- selector: role == 'db'
  ingress:
    - {action: Allow, protocol: TCP, source: {selector: role == 'app'}, destination: {ports: [5432]}}
    - {action: Allow, protocol: TCP, source: {selector: role == 'web'}, destination: {ports: [6379]}}
    - {action: Allow, protocol: TCP, source: {selector: role == 'mon'}, destination: {ports: [9187]}}
- selector: role == 'mon'
  ingress:
    - {action: Allow, protocol: UDP, source: {selector: env == 'prod'}, destination: {ports: [514]}}
  egress:
    - {action: Allow, protocol: TCP, destination: {selector: env == 'prod', ports: [9100]}}
    - {action: Allow, protocol: TCP, destination: {selector: role == 'db', ports: [9187]}}
    - {action: Allow, protocol: ICMP, icmp: {type: 8}, destination: {selector: env == 'prod'}}
