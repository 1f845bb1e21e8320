---
# Run it with: ansible-playbook -i INVENTORY ansible/hosts.yml
- name: Protect hosts with Calico policy
  hosts: all
  become: true
  roles:
    - serval_host
