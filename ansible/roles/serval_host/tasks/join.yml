---
- name: Trade the join string for the host's credential
  vars:
    serval_host_string: >-
      {{ serval_host_group_string or (serval_host_enrolled.stdout | from_json).hosts[0].joinString or '' }}
  ansible.builtin.command:
    argv: >-
      {{ serval_host_agent + ['join', '-', '--json', '--hostname=' ~ serval_host_name]
         + (serval_host_address_flags if serval_host_group_string else []) }}
    stdin: "{{ serval_host_string }}"
  when: serval_host_string | length > 0
  register: serval_host_joined
  changed_when: serval_host_joined.rc == 0 and (serval_host_joined.stdout | from_json).changed
  failed_when: false
  no_log: true
  notify: Restart the agent and Felix

# No error of the agent repeats the string.
- name: Say why the host could not join
  ansible.builtin.fail:
    msg: "{{ serval_host_joined.stderr or 'serval-agent could not be run' }}"
  when: serval_host_joined.rc | default(0) != 0
