---
# The agent's deb or rpm, on the machine that runs Ansible. Leave it empty if the agent is installed in another way.
serval_host_agent_package: ""

# Felix's binary on that machine: calico-felix, calico-node or calico. Leave it empty if Felix is installed in another way.
serval_host_felix_program: ""

# The host's name in Calico.
serval_host_name: "{{ inventory_hostname | lower }}"

# A group's string. If it is empty, the role enrolls the host with servalctl instead.
serval_host_group_string: ""

# The host's addresses. With a group, the default is those of the machine that are in the group's ranges.
serval_host_addresses: []

# Without a group: the rest of the HostEndpoint. With no interface, a new one covers all, and an existing one keeps its own.
serval_host_interface: ""
serval_host_labels: {}
# True takes the profile projectcalico-default-allow away, and with it closes what the host forwards. False gives the
# profile. Otherwise only a new endpoint gets it.
serval_host_deny: null
# True marks the host as a router, which goes on forwarding when it is closed. False takes the mark away.
serval_host_router: null
# The addresses that move between this host and others. An empty list takes them away, and null leaves them.
serval_host_floating: null

# Without a group: how to run servalctl on the machine that runs Ansible, and further flags for `enroll`.
serval_host_servalctl: [servalctl]
serval_host_enroll_flags: []

# The agent's settings, as variables. They become /etc/serval/agent.env.
serval_host_settings: {}
