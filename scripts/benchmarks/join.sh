# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with bench
# Times adding one new worker to a running cluster, until the worker is Ready.

# shellcheck source=scripts/benchmarks/lib/kubeadm.sh
source scripts/benchmarks/lib/kubeadm.sh

# kubeadm-stock is omitted: its worker join differs from kubeadm-tuned's only by the control plane's slower key type.
contenders=(kprov kubeadm-tuned)

add_routes() {
  render_routes_script "$1" "${nodes[@]}" | run_on_node "$1" sh -e
}

join_with_kubeadm() {
  local routes_pid
  run_parallel add_routes "${nodes[@]:0:${#nodes[@]}-1}" &
  routes_pid=$!
  prepare_node "${workers[-1]}"
  join_node "${workers[-1]}"
  wait "$routes_pid"
}

# Creates the cluster, and starts the machine of one more worker.
prepare_join() {
  add_cluster_nodes "$MASTERS" "$WORKERS"
  start_lab
  create_cluster
  wait_for_cluster
  add_cluster_nodes 0 1
  start_lab
}

time_join() {
  sleep_before_measuring
  if [[ $contender == kprov ]]; then
    time_until_ready wait_for_nodes deploy_with_kprov
  else
    time_until_ready wait_for_nodes join_with_kubeadm
  fi
}

run_iteration() {
  prepare_join
  attach_client_to_switch
  time_join
}
