---
galaxy_info:
  role_name: serval_host
  namespace: serval
  author: The Serval authors
  description: Takes a bare host to enforced Calico policy
  license: Apache-2.0
  min_ansible_version: "2.15"
  platforms:
    - name: Debian
      versions: [all]
    - name: Ubuntu
      versions: [all]
    - name: EL
      versions: ["8", "9"]
dependencies: []
