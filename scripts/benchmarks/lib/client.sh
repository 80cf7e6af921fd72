# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with bench and the benchmarks
# Simulates a remote operator: a network namespace, held by $client_pid, whose only interface `near` leads to the lab.

find_switch_pid() {
  pgrep --oldest --full "=${lab_dir##*/}-switch$"
}

run_in_client_namespace() {
  nsenter --target "$client_pid" --net "$@"
}

# Moves kprov and ssh to a client namespace on the lab's switch. Their traffic then bypasses the lab's port forwarder,
# which copies every byte twice.
attach_client_to_switch() {
  local switch_pid
  switch_pid=$(find_switch_pid)
  # shellcheck disable=SC2016 # the inner shell expands $1
  unshare --net sh -c 'touch "$1" && exec sleep infinity' sh "$iteration_dir/client-ready" &
  client_pid=$!
  retry test -e "$iteration_dir/client-ready"
  nsenter --target "$switch_pid" --net sh -ec \
    "ip link add far type veth peer name near netns $client_pid; ip link set far master lab up"
  configure_client_namespace
  client_wrapper=(run_in_client_namespace)
}

# Forwards the lab's loopback ports to the same machines in the client namespace, so the inventory works unchanged.
configure_client_namespace() {
  local node
  run_in_client_namespace sh -e <<END
ip link set lo up
ip link set near up
ip address add 198.18.0.254/24 dev near
echo 1 >/proc/sys/net/ipv4/conf/near/route_localnet
nft add table ip lab
nft add chain ip lab source '{ type nat hook postrouting priority 100; }'
nft add rule ip lab source oifname near masquerade
nft add chain ip lab ports '{ type nat hook output priority -100; }'
nft add rule ip lab ports tcp dport $(jq -r '.api | split(":")[1]' "$iteration_dir/lab.json") dnat to ${address[m1]}:6443
$(for node in "${nodes[@]}"; do
    echo "nft add rule ip lab ports tcp dport ${ssh_port[$node]} dnat to ${address[$node]}:22"
  done)
END
}
