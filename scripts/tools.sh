#!/usr/bin/env bash
# Source this, then call install_tools. It puts the programs that the tests run against into PATH.

tools="${XDG_CACHE_HOME:-$HOME/.cache}/serval/test-tools"
PATH="${KUBEBUILDER_ASSETS:+$KUBEBUILDER_ASSETS:}$tools/bin:$PATH:/usr/sbin:/sbin"
missing_apt=()
missing_conda=()

# need PROGRAM apt|conda PACKAGE
need() {
  local -n missing=missing_$2
  command -v "$1" >/dev/null || missing+=("$3")
}

install_tools() {
  if ((${#missing_apt[@]})); then
    if ((EUID == 0)) && command -v apt-get >/dev/null; then
      apt-get update -qq
      DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing_apt[@]}" >/dev/null
    else
      echo "*** only root can install these with apt, so tests that need them are ignored: ${missing_apt[*]} ***" >&2
    fi
  fi
  if ((${#missing_conda[@]})); then
    if command -v micromamba >/dev/null; then
      local verb=create
      [[ -d $tools/conda-meta ]] && verb=install
      micromamba "$verb" --quiet --yes --prefix "$tools" --channel conda-forge "${missing_conda[@]}"
    else
      echo "*** micromamba is absent, so tests that need these are ignored: ${missing_conda[*]} ***" >&2
    fi
  fi
}

need etcd conda etcd
need kube-apiserver conda 'kubernetes-server=1.34'
need kube-controller-manager conda 'kubernetes-server=1.34'
need kubectl conda 'kubernetes-client=1.34'
# A kubectl that is there already may be too old for the server that is installed here.
need kube-apiserver conda 'kubernetes-client=1.34'
need helm conda kubernetes-helm
need go conda go-nocgo
need curl apt curl
need faketime apt faketime
need haproxy apt haproxy
need ip apt iproute2
need ipset apt ipset
need iptables-legacy apt iptables
need microsocks apt microsocks
need nft apt nftables
need nginx apt nginx-light
need openssl apt openssl
need promtool apt prometheus
need setpriv apt util-linux
need squid apt squid-openssl
need strace apt strace
if [[ -n ${CALICO_BIN:-} ]]; then
  need conntrack apt conntrack
  need dnsmasq apt dnsmasq-base
  need socat apt socat
  need ping apt iputils-ping
fi
