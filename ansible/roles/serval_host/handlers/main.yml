---
# Felix keeps its rules in place while it restarts.
- name: Restart the agent and Felix
  ansible.builtin.systemd_service:
    name: "{{ item }}"
    state: restarted
  loop: [serval-agent, serval-felix]
