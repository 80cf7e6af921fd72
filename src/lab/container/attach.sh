#!/bin/sh
# Connects a new machine to the bridge. Runs inside the lab's network namespace.
# Usage: attach.sh PORT PID ADDRESS/PREFIX GATEWAY MAC ADDRESS6
set -eu
port=$1 pid=$2 address=$3 gateway=$4 mac=$5 address6=$6

ip link add "$port" type veth peer name eth0 address "$mac" netns "$pid"
ip link set "$port" master lab up

nsenter --net="/proc/$pid/ns/net" ip -batch - <<END
link set lo up
link set eth0 up
address add $address broadcast + dev eth0
route add default via $gateway dev eth0 onlink
${address6:+address add $address6/64 dev eth0 nodad}
${address6:+route add ::/0 dev eth0}
END

# Clear the failed neighbour entry from the time that the machine was off.
ip neighbour flush to "${address%/*}" dev lab
