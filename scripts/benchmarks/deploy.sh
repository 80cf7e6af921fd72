# shellcheck shell=bash
# Times a deploy to new machines, until all nodes and API servers are ready and the DNS Service answers a query from
# a worker.

# shellcheck source=scripts/benchmarks/lib/kubeadm.sh
source scripts/benchmarks/lib/kubeadm.sh

run_iteration() {
  add_cluster_nodes "$MASTERS" "$WORKERS"
  start_lab
  attach_client_to_switch
  time_until_ready wait_for_cluster create_cluster
}
