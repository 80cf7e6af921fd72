# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with bench
# Times a second deploy that changes nothing, both directly and over a link with a 100 ms round-trip time.

# shellcheck source=scripts/benchmarks/lib/client.sh
source scripts/benchmarks/lib/client.sh

contenders=(kprov openssh)

prepare_benchmark() {
  install_packages nftables vde-switch vde-wirefilter
}

# Connects a client namespace to the lab's bridge through wirefilter, which delays every packet by 50 ms. Kernels may
# lack netem, and a TCP relay would hide slow start.
create_slow_link() {
  local switch_pid seconds
  switch_pid=$(find_switch_pid)
  # vde_switch and wirefilter exit when their stdin closes, so `sleep infinity` keeps it open.
  sleep infinity | unshare --net vde_switch --hub --tap near --sock "$iteration_dir/hub" &
  client_pid=$!
  retry test -S "$iteration_dir/hub/ctl"
  sleep infinity | nsenter --target "$switch_pid" --net wirefilter -v "$iteration_dir/hub:tap://far" -d 50 &
  retry nsenter --target "$switch_pid" --net ip link set far master lab up
  configure_client_namespace
  # The first connection includes ARP resolution, so measure the delay on the second.
  run_parallel measure_connect_time "${nodes[@]}"
  seconds=$(measure_connect_time m1)
  log_progress "  the slow link's round trip: $seconds s"
  jq -e '0.09 < . and . < 0.15' <<<"$seconds" || die "the slow link's round trip is $seconds s, expected 0.09 to 0.15 s"
}

measure_connect_time() {
  run_in_client_namespace curl --silent --noproxy '*' --max-time 5 --http0.9 --output /dev/null --write-out '%{time_connect}\n' \
    "http://127.0.0.1:${ssh_port[$1]}" || true
}

run_ssh_noop() {
  run_ssh "$1" true
}

# measure_noop CASE: times an unchanged deploy for kprov, or `true` on every node for OpenSSH.
measure_noop() {
  if [[ $contender == kprov ]]; then
    time_command "$1" deploy_with_kprov
    warn_if_changed
  else
    time_command "$1" run_parallel run_ssh_noop "${nodes[@]}"
  fi
}

run_iteration() {
  add_cluster_nodes "$MASTERS" "$WORKERS"
  start_lab
  deploy_with_kprov
  wait_for_cluster
  create_slow_link
  sleep_before_measuring
  measure_noop direct
  client_wrapper=(run_in_client_namespace)
  measure_noop 100ms
}
