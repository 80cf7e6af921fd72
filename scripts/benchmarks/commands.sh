# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with bench
# Times the commands that operate a running cluster, in an order that ends with its reset.

contenders=(kprov)

# time_subcommand NAME ARGUMENT...: times `kprov NAME` on the lab's inventory.
time_subcommand() {
  time_command "$1" "$kprov" "$1" "$lab" "${@:2}"
}

run_iteration() {
  local name
  add_cluster_nodes "$MASTERS" "$WORKERS"
  start_lab
  deploy_with_kprov
  sleep_before_measuring
  for name in check plan status certs; do time_subcommand "$name"; done
  time_subcommand backup --plaintext --output "$iteration_dir/backup"
  start_lab $'[apiserver.args]\nmax-requests-inflight = 500'
  time_command rollout deploy_with_kprov --yes
  time_subcommand restore "$iteration_dir/backup" --confirm bench-lab
  time_subcommand remove "${workers[-1]}" --yes
  time_subcommand reset --confirm bench-lab
}
