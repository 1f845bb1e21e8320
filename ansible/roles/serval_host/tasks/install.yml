---
- name: Install what Felix needs with apt
  ansible.builtin.apt:
    name: "{{ serval_host_felix_needs.Debian }}"
    update_cache: true
    cache_valid_time: 86400
    install_recommends: false
  when: ansible_facts.os_family == 'Debian'

- name: Install what Felix needs with dnf
  ansible.builtin.dnf:
    name: "{{ serval_host_felix_needs.RedHat }}"
  when: ansible_facts.os_family == 'RedHat'

- name: Install Felix
  ansible.builtin.copy:
    src: "{{ serval_host_felix_program }}"
    dest: /usr/local/bin/
    owner: root
    mode: "0755"
  when: serval_host_felix_program | length > 0
  notify: Restart the agent and Felix

- name: Make the agent's folders
  ansible.builtin.file:
    path: "{{ item }}"
    state: directory
    owner: root
    mode: "0700"
  loop: [/etc/serval, /var/cache/serval]

- name: Install the agent
  when: serval_host_agent_package | length > 0
  block:
    - name: Copy the agent's package
      ansible.builtin.copy:
        src: "{{ serval_host_agent_package }}"
        dest: "{{ serval_host_package_copy }}"
        mode: "0644"

    - name: Install the agent's deb
      ansible.builtin.apt:
        deb: "{{ serval_host_package_copy }}"
      when: ansible_facts.os_family == 'Debian' and not ansible_check_mode

    - name: Install the agent's rpm
      ansible.builtin.dnf:
        name: "{{ serval_host_package_copy }}"
        # scripts/packages signs nothing.
        disable_gpg_check: true
      when: ansible_facts.os_family == 'RedHat' and not ansible_check_mode

- name: Write the agent's settings
  ansible.builtin.copy:
    content: |
      {% for name, value in serval_host_settings | dictsort %}
      {{ name }}={{ value | string | quote }}
      {% endfor %}
    dest: /etc/serval/agent.env
    owner: root
    mode: "0600"
  no_log: true
  notify: Restart the agent and Felix
