---
- name: Find out which kind of Linux the host runs
  ansible.builtin.setup:
    gather_subset: ["!all", distribution]
  when: ansible_facts.os_family is not defined

- name: Check that the role knows that kind
  ansible.builtin.assert:
    that:
      - ansible_facts.os_family in serval_host_felix_needs
    fail_msg: The role needs a host of the Debian or the RedHat family.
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
