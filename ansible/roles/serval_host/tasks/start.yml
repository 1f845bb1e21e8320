---
- name: Look for the unit of Calico's own package
  ansible.builtin.systemd_service:
    name: calico-felix
  register: serval_host_calicos_unit

# It starts Felix only after the network is up.
- name: Disable that unit
  ansible.builtin.systemd_service:
    name: calico-felix
    enabled: false
  when: serval_host_calicos_unit.status.UnitFileState | default('') == 'enabled'

- name: Apply what has changed
  ansible.builtin.meta: flush_handlers

- name: Run the agent and Felix, now and at each boot
  ansible.builtin.systemd_service:
    name: "{{ item }}"
    enabled: true
    state: started
  loop: [serval-agent, serval-felix]

- name: Check that the host enforces its policy
  ansible.builtin.command:
    argv: "{{ serval_host_agent + ['doctor'] }}"
  register: serval_host_doctor
  until: serval_host_doctor.rc == 0
  retries: 6
  delay: 5
  changed_when: false
