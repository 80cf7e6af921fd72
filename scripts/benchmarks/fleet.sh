# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with bench
# Compares kprov on many nodes with kprov on a tenth as many. Linear scaling gives a ratio of 0.1; higher is better.

# shellcheck source=scripts/benchmarks/lib/files-role.sh
source scripts/benchmarks/lib/files-role.sh

contenders=(kprov tenth)

prepare_benchmark() {
  install_packages time
}

# measure_kprov CASE ARGUMENT...: runs kprov with the arguments, and records its time and peak memory.
measure_kprov() {
  start_timer
  /usr/bin/time --format %M --output "$iteration_dir/kib" "$kprov" "${@:2}"
  record_sample "$1" "$(get_elapsed_seconds)" $(($(<"$iteration_dir/kib") / 1024))
}

# Each case is a subshell, so that it starts with no nodes.
run_cluster_case() (
  add_cluster_nodes "$1" "$2"
  start_lab
  measure_kprov cluster deploy "$lab"
  wait_for_cluster
  "$kprov" lab down "$lab"
)

run_role_cases() (
  # Delete kprov's state for the previous case's cluster, which had the same name.
  rm -rf "$XDG_STATE_HOME" "$lab"
  add_role_machines "$1"
  sleep_before_measuring
  measure_kprov check check "$lab"
  measure_kprov role deploy "$lab"
  run_parallel assert_files_installed "${added_nodes[@]}"
  "$kprov" lab down "$lab"
)

run_validate_case() (
  add_cluster_nodes 3 $(($1 - 3))
  write_inventory $'[network]\npods = "10.0.0.0/10"'
  measure_kprov validate validate "$iteration_dir/inventory.toml"
)

# run_plan_case NODE_COUNT: the `plan` benchmark plans from fixtures, and prints its own measurements for each size.
run_plan_case() {
  local seconds mib
  cargo bench --locked --bench plan >"$iteration_dir/plan"
  read -r seconds mib < <(jq -rR "fromjson? | objects | select(.nodes == $1) | [.seconds, .mib] | @tsv" "$iteration_dir/plan") ||
    die "the plan benchmark printed no line for $1 nodes"
  record_sample plan "$seconds" "$mib"
}

run_iteration() {
  local cluster_size=(3 22) machine_count=200 inventory_size=5000
  [[ $1 == kprov ]] || cluster_size=(1 2) machine_count=20 inventory_size=500
  run_cluster_case "${cluster_size[@]}"
  run_role_cases "$machine_count"
  run_validate_case "$inventory_size"
  run_plan_case "$inventory_size"
}
