---
- name: Look for the host's credential
  ansible.builtin.stat:
    path: /etc/serval/kubeconfig.token
    get_checksum: false
  register: serval_host_credential

# A machine without a credential is new or has been imaged again. Whatever its old disk holds must then stop working.
- name: Enroll the host
  ansible.builtin.command:
    argv: >-
      {{ serval_host_servalctl + ['enroll', serval_host_name, '--json', '--update']
         + ['--skip-joined' if serval_host_credential.stat.exists else '--new-credential']
         + serval_host_endpoint_flags + serval_host_enroll_flags }}
  delegate_to: localhost
  become: false
  register: serval_host_enrolled
  changed_when: serval_host_enrolled.rc == 0 and (serval_host_enrolled.stdout | from_json).hosts[0].changed
  failed_when: false
  no_log: true

# Only standard output holds the join string.
- name: Say why the host could not be enrolled
  ansible.builtin.fail:
    msg: "{{ serval_host_enrolled.stderr or 'servalctl could not be run' }}"
  when: serval_host_enrolled.rc != 0
