---
serval_host_felix_needs:
  Debian: [conntrack, ipset, iptables, libelf1]
  RedHat: [conntrack-tools, elfutils-libelf, ipset, iptables]
serval_host_package_copy: "/var/cache/serval/{{ serval_host_agent_package | basename }}"
serval_host_address_flags: "{{ serval_host_addresses | map('regex_replace', '^', '--address=') | list }}"
serval_host_endpoint_flags: >-
  {{ serval_host_address_flags
     + (['--interface=' ~ serval_host_interface] if serval_host_interface else [])
     + (serval_host_labels.items() | map('join', '=') | map('regex_replace', '^', '--label=') | list)
     + ([] if serval_host_deny is none else ['--deny' if serval_host_deny | bool else '--allow'])
     + ([] if serval_host_router is none else ['--router' if serval_host_router | bool else '--no-router'])
     + ([] if serval_host_floating is none
        else (serval_host_floating | map('regex_replace', '^', '--floating=') | list) or ['--no-floating']) }}
# A proxy's address can hold a password, and a task's environment would end up in sudo's log.
serval_host_agent: [sh, -ac, '. /etc/serval/agent.env && exec serval-agent "$@"', sh]
