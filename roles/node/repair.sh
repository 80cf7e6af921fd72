#!/bin/sh
# Restores IP forwarding, kube-proxy's rules and host port rules after a reload of the host's firewall or sysctls.
# `check` fails if a rule is missing, and `apply` restores the rules. `periodic` is the timer's `apply`, which
# restarts kube-proxy only if an earlier run also found the same invocation without rules.
set -eu
# shellcheck source=/dev/null
. /etc/kprov/repair.env
PROXY_CONFIG=/etc/kubernetes/kube-proxy.yaml
# Holds the systemd invocation ID of the kube-proxy that the timer last found without rules.
LAST_INVOCATION_FILE=/run/kprov-repair.kube-proxy

restore_sysctls() {
    for path in /proc/sys/net/ipv4/ip_forward /proc/sys/net/bridge/bridge-nf-call-iptables; do
        if grep -qsx 0 "$path"; then
            echo "setting $path to 1"
            echo 1 >"$path"
        fi
    done
}

# In nftables mode, kube-proxy notices that its table is gone only when a Service changes.
has_service_rules() {
    nft list chain ip kube-proxy services >/dev/null 2>&1 ||
        ! grep -Eqs '^mode: "?nftables' $PROXY_CONFIG ||
        ! systemctl -q is-active kube-proxy.service
}

restore_service_rules() {
    echo "restarting kube-proxy, whose rules are missing"
    systemctl try-restart kube-proxy.service
    attempt=0
    until has_service_rules || [ $((attempt += 1)) -gt 100 ]; do sleep 0.2; done
}

# Prints the file in which containerd caches the network of each running pod whose host ports have no rules.
list_broken_pods() {
    paths=$(grep -ls '"portMappings":\[{' /var/lib/cni/results/kprov-*-eth0) || return 0
    rules=$(nft list table ip cni_hostport 2>/dev/null || true; nft list table ip6 cni_hostport 2>/dev/null || true)
    for path in $paths; do
        case $rules in *"$(get_sandbox_id "$path")"*) continue ;; esac
        [ ! -e "$(get_namespace "$path")" ] || echo "$path"
    done
}

get_sandbox_id() {
    id=${1##*/kprov-}
    echo "${id%-eth0}"
}

get_namespace() {
    sed -n 's/.*"ifName":"eth0","networkName":"kprov","netns":"\([^"]*\)".*/\1/p' "$1"
}

# Builds portmap's input from containerd's cached CNI result, by renaming `capabilityArgs` and `result`.
restore_host_ports() {
    for path in $(list_broken_pods); do
        input=$(sed 's/^{/{"cniVersion":"1.0.0","name":"kprov","type":"portmap","backend":"nftables",/
            s/"capabilityArgs":{/"runtimeConfig":{/; s/"result":{/"prevResult":{/' "$path") || continue
        CNI_CONTAINERID=$(get_sandbox_id "$path") CNI_NETNS=$(get_namespace "$path")
        echo "restoring the host ports of the sandbox $CNI_CONTAINERID"
        call_portmap ADD
        # The pod may have been deleted meanwhile, and its rules would then capture the ports.
        [ -e "$path" ] || call_portmap DEL
    done
}

# Runs portmap with the CNI command $1. Reads the caller's $input, $CNI_CONTAINERID and $CNI_NETNS.
call_portmap() {
    export CNI_CONTAINERID CNI_NETNS CNI_IFNAME=eth0 CNI_PATH=/opt/cni/bin
    printf '%s' "$input" | CNI_COMMAND=$1 /opt/cni/bin/portmap >/dev/null
}

# kube-proxy lists only the addresses that the node had at its last full sync.
add_vip_to_node_ports() {
    if [ -n "$VIP" ] && grep -qsF "$VIP/32" $PROXY_CONFIG; then
        nft "add element ip kube-proxy nodeport-ips { $VIP }" 2>/dev/null || true
    fi
}

# Succeeds if an earlier call saw the same kube-proxy invocation, so a new one has one timer interval to sync.
is_proxy_stuck() {
    invocation=$(systemctl show --value -p InvocationID kube-proxy.service)
    grep -qsxF "$invocation" $LAST_INVOCATION_FILE && return
    echo "$invocation" >$LAST_INVOCATION_FILE
    return 1
}

case ${1-} in
check) has_service_rules && [ -z "$(list_broken_pods)" ] ;;
apply | periodic)
    # The timer and a deploy may run this script concurrently.
    exec 9</etc/kprov/repair.env
    flock -w 60 9
    restore_sysctls
    if ! has_service_rules && { [ "$1" = apply ] || is_proxy_stuck; }; then restore_service_rules; fi
    add_vip_to_node_ports
    restore_host_ports
    ;;
*) echo "usage: $0 check|apply|periodic" >&2 && exit 2 ;;
esac
