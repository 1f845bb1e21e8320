# scripts/packages builds the files, and defines `release_version`, `root` and `packaging`.
Name: serval-agent
Version: %{release_version}
Release: 1
Summary: Brings Calico policy to a host outside the cluster
License: Apache-2.0
Recommends: iptables ipset

%global debug_package %{nil}
%global _build_id_links none

%description
The agent holds one HTTPS tunnel to a Serval gateway, and serves the policy stream to Felix on loopback.

%install
cp -a %{root}/. %{buildroot}

%post -f %{packaging}/after-install

%preun -f %{packaging}/before-remove

%files
/usr/bin/serval-agent
/usr/lib/systemd/system/serval-agent.service
/usr/lib/systemd/system/serval-felix.service
/usr/lib/systemd/system/serval-netfilter.service
/usr/lib/systemd/system/calico-felix.service.d
/usr/share/bash-completion/completions/serval-agent
/usr/share/fish/vendor_completions.d/serval-agent.fish
/usr/share/zsh/site-functions/_serval-agent
%doc /usr/share/doc/serval-agent
