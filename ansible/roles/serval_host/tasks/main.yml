---
- name: Find out which kind of Linux the host runs
  ansible.builtin.setup:
    gather_subset: ["!all", distribution]
  when: ansible_facts.os_family is not defined

- name: Check the role's variables
  ansible.builtin.assert:
    that:
      - ansible_facts.os_family in serval_host_felix_needs
      - (serval_host_group_string ~ serval_host_interface) | length > 0 or serval_host_addresses | length > 0
    fail_msg: >-
      The role needs a host of the Debian or the RedHat family, and one of serval_host_group_string,
      serval_host_interface and serval_host_addresses.
    quiet: true

- name: Install the programs
  ansible.builtin.import_tasks: install.yml

# In check mode nothing has been installed, so there may be no agent to ask.
- name: Join, and start to enforce policy
  when: not ansible_check_mode
  block:
    - name: Get a join string for this host alone
      ansible.builtin.import_tasks: enroll.yml
      when: serval_host_group_string | length == 0

    - name: Join
      ansible.builtin.import_tasks: join.yml

    - name: Start the agent and Felix
      ansible.builtin.import_tasks: start.yml
