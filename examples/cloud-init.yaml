#cloud-config
# Joins a machine to a group at its first boot. The image must have the agent and Felix, and must never have joined.
# The group decides what is covered: every interface by default, and with --deny also what the machine forwards.
write_files:
  - path: /run/serval-group
    permissions: "0600"
    # What `servalctl group create` printed. Whoever can read a machine's user data can read this too.
    content: serval-group1.REPLACE-WITH-THE-GROUPS-STRING
runcmd:
  - |
    # A join fails while the gateway is down, or while a machine that is gone still has this one's address.
    for attempt in $(seq 60); do
      serval-agent join - </run/serval-group && break
      sleep 15
    done
    rm /run/serval-group
    systemctl enable --now serval-agent serval-felix
    serval-agent doctor
