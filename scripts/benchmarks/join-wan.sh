# shellcheck shell=bash
# Times the same work as `join` behind one 50 Mbit/s uplink. The cluster is created without that limit.

# shellcheck source=scripts/benchmarks/join.sh
source scripts/benchmarks/join.sh
# shellcheck source=scripts/benchmarks/lib/wan.sh
source scripts/benchmarks/lib/wan.sh

run_iteration() {
  prepare_join
  create_uplink
  time_join
  record_sent_bytes "${WORKER_COMPONENTS[@]}"
}
