#!/bin/sh
# Configures the built-in pod network: a route to each peer's pod subnet, and masquerading for egress traffic.
# `check` fails if a route or rule is missing, `apply` configures everything, and `repair` applies if `check` fails.
# shellcheck disable=SC2153
set -eu
# shellcheck source=/dev/null
. /etc/kprov/network.env
DEVICE=kprov0
# The routing protocol number that identifies kprov's routes.
PROTOCOL=107
# The name server address that pods use if the node's only name server is on loopback.
DNS_RELAY=169.254.107.53
IPV6_SYSCTLS='/proc/sys/net/ipv6/conf/all/forwarding /proc/sys/net/bridge/bridge-nf-call-ip6tables'

# Prints "subnet gateway address mac" for each subnet of each other node. The MAC is derived from the IPv4
# address, so VXLAN needs no MAC learning. VXLAN carries both IP families over IPv4.
list_peers() {
    while read -r _ address subnet address6 subnet6; do
        [ "$address" != "$ADDRESS" ] || continue
        print_peer "$subnet" "$address"
        [ -z "$subnet6" ] || print_peer "$subnet6" "$address6"
    done </etc/kprov/peers
}

# Prints one line for the subnet $1 and the node address $2 of the same IP family. Reads the caller's $address.
print_peer() {
    if [ "$ROUTING" = vxlan ]; then gateway=${1%/*}; else gateway=$2; fi
    printf '%s %s %s ' "$1" "$gateway" "$address"
    format_mac "$address"
}

# Prints the VXLAN device's MAC address for the node whose IPv4 address is $1.
format_mac() {
    IFS=.
    # shellcheck disable=SC2086
    printf '02:6b:%02x:%02x:%02x:%02x\n' $1
    unset IFS
}

list_desired_routes() {
    list_peers | cut -d ' ' -f 1,2
}

list_current_routes() {
    for family in -4 ${PODS6:+-6}; do ip "$family" route show proto $PROTOCOL; done | cut -d ' ' -f 1,3
}

check_network() {
    nft list chain ip kprov leaving 2>/dev/null | grep -q masquerade || return 1
    # shellcheck disable=SC2086
    [ -z "$PODS6" ] || ! grep -q 0 $IPV6_SYSCTLS || return 1
    [ "$(list_current_routes | sort)" = "$(list_desired_routes | sort)" ] || return 1
    [ "$ROUTING" = vxlan ] || return 0
    nft list chain ip kprov vxlan_input 2>/dev/null | grep -q drop || return 1
    ip link show $DEVICE | grep -q "[,<]UP[,>].* mtu $MTU " &&
        [ "$(ip neigh show dev $DEVICE nud permanent | wc -l)" -ge "$(list_peers | wc -l)" ]
}

# Masquerades traffic of the nftables family $1 that leaves the pod subnet $2, except to the multicast range $3.
print_masquerade_rules() {
    cat <<RULES
table $1 kprov
flush table $1 kprov
table $1 kprov {
    chain leaving {
        type nat hook postrouting priority 110
        $1 saddr $2 $1 daddr != $2 $1 daddr != $3 masquerade fully-random
    }
}
RULES
}

# Accepts this network's VXLAN packets only from peers. VXLAN packets that pods send to nodes are dropped too,
# because masquerading would give them a node's source address.
print_vxlan_filter_rules() {
    cat <<RULES
define peers = { $(cut -d ' ' -f 2 /etc/kprov/peers | tr '\n' ,) $ADDRESS }
table ip kprov {
    chain vxlan_input {
        type filter hook input priority 0
        udp dport 4789 @th,96,24 107 ip saddr != \$peers drop
    }
    chain vxlan_forward {
        type filter hook forward priority 0
        udp dport 4789 @th,96,24 107 ip saddr $PODS ip daddr \$peers drop
    }
}
RULES
}

# Redirects pods' DNS queries to the cache on loopback, as if they came from the node itself.
print_dns_relay_rules() {
    [ -e /etc/kprov/local-dns-cache ] || return 0
    read -r cache </etc/kprov/local-dns-cache
    query="ip daddr $DNS_RELAY meta l4proto { tcp, udp } th dport 53"
    cat <<RULES
table ip kprov {
    chain dns_prerouting {
        type nat hook prerouting priority -100
        iifname cni0 $query dnat to $cache
    }
    chain dns_output {
        type nat hook output priority -100
        $query dnat to $cache
    }
    chain dns_input {
        type nat hook input priority 100
        ct original ip daddr $DNS_RELAY snat to 127.0.0.1
    }
}
RULES
}

# The DNS relay and portmap both set route_localnet on the bridge. Pods must reach loopback only through DNAT.
print_loopback_filter_rules() {
    cat <<RULES
table ip kprov {
    chain loopback_input {
        type filter hook input priority 0
        iifname cni0 ip daddr 127.0.0.0/8 ct status & dnat == 0 drop
    }
}
RULES
}

apply_network() {
    {
        print_masquerade_rules ip "$PODS" 224.0.0.0/4
        print_loopback_filter_rules
        [ "$ROUTING" != vxlan ] || print_vxlan_filter_rules
        print_dns_relay_rules
    } | nft -f -
    if [ -e /etc/kprov/local-dns-cache ]; then
        [ -e /sys/class/net/cni0 ] || ip link add cni0 mtu "$MTU" type bridge
        echo 1 >/proc/sys/net/ipv4/conf/cni0/route_localnet
    fi
    if [ -n "$PODS6" ]; then
        print_masquerade_rules ip6 "$PODS6" ff00::/8 | nft -f -
        # With forwarding on, accept_ra=1 ignores router advertisements, and the node would lose its default route.
        accept_ra_path=/proc/sys/net/ipv6/conf/$INTERFACE/accept_ra
        ! grep -qx 1 "$accept_ra_path" || echo 2 >"$accept_ra_path"
        for sysctl_path in $IPV6_SYSCTLS; do echo 1 >"$sysctl_path"; done
    fi
    # Desired routes are listed twice, so `uniq -u` prints only the obsolete routes.
    (list_current_routes && list_desired_routes && list_desired_routes) | sort | uniq -u | while read -r subnet _; do
        ip route del "$subnet" proto $PROTOCOL
    done
    if [ "$ROUTING" = vxlan ]; then
        apply_vxlan
    else
        [ ! -e /sys/class/net/$DEVICE ] || ip link del $DEVICE
        list_desired_routes | while read -r subnet gateway; do
            echo "route replace $subnet via $gateway proto $PROTOCOL"
        done | ip -force -batch -
    fi
}

apply_vxlan() {
    [ -e /sys/class/net/$DEVICE ] ||
        ip link add $DEVICE address "$(format_mac "$ADDRESS")" type vxlan id 107 local "$ADDRESS" dstport 4789 nolearning
    {
        echo "link set $DEVICE mtu $MTU up"
        echo "address replace ${SUBNET%/*}/32 dev $DEVICE"
        [ -z "$SUBNET6" ] || echo "address replace ${SUBNET6%/*}/128 dev $DEVICE nodad"
        list_peers | while read -r subnet gateway _ mac; do
            echo "neigh replace $gateway lladdr $mac dev $DEVICE nud permanent"
            echo "route replace $subnet via $gateway dev $DEVICE onlink proto $PROTOCOL"
        done
    } | ip -force -batch -
    list_peers | while read -r _ _ address mac; do
        echo "fdb replace $mac dev $DEVICE dst $address self permanent"
    done | bridge -force -batch -
}

case ${1-} in
check) check_network ;;
apply | repair)
    # The timer and a deploy may run this script concurrently.
    exec 9</etc/kprov/network.env
    flock -w 60 9
    if [ "$1" = apply ] || ! check_network; then apply_network; fi
    ;;
*) echo "usage: $0 check|apply|repair" >&2 && exit 2 ;;
esac
