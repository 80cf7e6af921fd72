#!/bin/sh
# Sets up the lab's bridge, inside the lab's network namespace. Idempotent.
# Usage: switch.sh GATEWAY SUBNET...
set -eu
gateway=$1
shift

# Set a fixed MAC address. A bridge otherwise takes that of a port, which changes as machines start and stop.
ip link show lab >/dev/null 2>&1 || ip link add lab address 02:01:00:00:00:01 type bridge

# These sysctls are per network namespace, so they do not affect the host.
cd /proc/sys/net
echo 1 >ipv4/ip_forward
echo 0 >ipv4/conf/all/send_redirects
echo 0 >ipv4/conf/lab/send_redirects
[ ! -e bridge/bridge-nf-call-iptables ] || echo 0 >bridge/bridge-nf-call-iptables
# Disable ICMP rate limiting, so that every connection to an external address fails immediately.
echo 0 >ipv4/icmp_ratemask

ip link set lo up
ip link set lab up
ip address replace "$gateway/32" dev lab
for subnet; do
    ip route replace "$subnet" dev lab src "$gateway"
done
