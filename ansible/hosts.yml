---
# Run it with: ansible-playbook -i INVENTORY ansible/hosts.yml
- name: Protect hosts with Calico policy
  hosts: all
  become: true
  # An ephemeral group removes a host that joins and then waits too long for its turn to start.
  serial: 25
  roles:
    - serval_host
