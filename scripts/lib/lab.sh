# shellcheck shell=bash disable=SC2034,SC2154 # the caller sets $kprov, $lab and $cache_dir, and defines log_progress
# Shared functions for the scripts that run commands on a lab's machines.

nodes=() masters=() workers=()
declare -A address

# Sets $cache_dir to the directory that `build_cached` fills.
create_cache_dir() {
  cache_dir=$(realpath -m "${KPROV_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/kprov}/bench")
  mkdir -p "$cache_dir"
}

# build_cached NAME FUNCTION: prints a cached directory. On a cache miss, runs FUNCTION to fill it as $output_dir,
# with $work_dir for temporary files.
build_cached() (
  output_dir=$cache_dir/$1-$(declare -f "$2" | sha256sum | cut -c1-8) work_dir=$cache_dir/work
  exec 9>"$cache_dir/lock"
  flock 9
  if [[ ! -e $output_dir/finished ]]; then
    log_progress "building $1 for the cache"
    # shellcheck source=scripts/lib/bundle-packages.sh
    source scripts/lib/bundle-packages.sh
    install_bundle_dependencies >&2
    arch=$(dpkg --print-architecture)
    debian_mirror_url=$(get_debian_mirror)
    rm -rf "$output_dir" "$work_dir"
    mkdir "$output_dir" "$work_dir"
    "$2" >&2
    rm -rf "$work_dir"
    touch "$output_dir/finished"
  fi
  echo "$output_dir"
)

# exec_in_machine NODE COMMAND...: runs COMMAND with `kprov lab exec`. In a benchmark, use it only for setup and
# checks that are not a contender's work.
exec_in_machine() {
  "$kprov" lab exec "$lab" "$1" -- "${@:2}"
}

# run_parallel "COMMAND [ARGUMENT...]" ITEM...: runs COMMAND concurrently for each ITEM, passed as its last argument.
run_parallel() {
  local item pids=()
  for item in "${@:2}"; do
    $1 "$item" &
    pids+=($!)
  done
  wait_for_pids "${pids[@]}"
}

retry() {
  local deadline=$((SECONDS + 60))
  until "$@"; do
    ((SECONDS < deadline)) || die "timed out after 60 s retrying: $*"
    sleep 0.5
  done
}

# wait_for_pids PID...: unlike `wait PID...`, fails if any of the processes fails.
wait_for_pids() {
  local pid
  for pid; do wait "$pid"; done
}
