# shellcheck shell=bash
# Times the same work as `deploy` with five workers and no mirror, behind one 50 Mbit/s uplink.

# shellcheck source=scripts/benchmarks/lib/kubeadm.sh
source scripts/benchmarks/lib/kubeadm.sh
# shellcheck source=scripts/benchmarks/lib/wan.sh
source scripts/benchmarks/lib/wan.sh

: "${WORKERS:=5}"

run_iteration() {
  add_cluster_nodes "$MASTERS" "$WORKERS"
  start_lab
  create_uplink
  time_until_ready wait_for_cluster create_cluster
  record_sent_bytes "${MASTER_COMPONENTS[@]}" "${WORKER_COMPONENTS[@]}"
}
