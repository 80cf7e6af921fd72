# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with bench and the benchmarks
# Writes inventories, starts the lab's machines, and runs commands on them.

# shellcheck source=scripts/lib/lab.sh
source scripts/lib/lab.sh

KUBERNETES=1.34.3
# A command prefix for kprov and ssh. A benchmark sets it to run them in another network namespace.
client_wrapper=()
declare -A roles ssh_port

select_kubernetes_version() {
  kubernetes=$1
  bundle_dir=$(scripts/test-bundle "$1")
  # Warm the page cache, so that no contender's time includes reading the bundle from disk.
  cat "$bundle_dir"/blobs/sha256/* >/dev/null
}

# is_selected PREFIX: succeeds if the name of a selected contender starts with PREFIX.
is_selected() {
  [[ " ${selected_contenders[*]}" == *" $1"* ]]
}

# add_nodes PREFIX COUNT ROLE...: adds COUNT nodes named PREFIX plus an unused number. Sets `added_nodes` to their names.
add_nodes() {
  local prefix=$1 count=$2 number=1 role_list node_index
  printf -v role_list '"%s", ' "${@:3}"
  added_nodes=()
  for (( ; ${#added_nodes[@]} < count; number++)); do
    [[ ! -v roles[$prefix$number] ]] || continue
    node_index=${#nodes[@]}
    nodes+=("$prefix$number") added_nodes+=("$prefix$number")
    address[$prefix$number]=198.18.$((node_index / 250)).$((node_index % 250 + 1))
    roles[$prefix$number]=${role_list%, }
  done
}

# add_cluster_nodes MASTER_COUNT WORKER_COUNT
add_cluster_nodes() {
  add_nodes m "$1" etcd master
  masters+=("${added_nodes[@]}")
  add_nodes w "$2" worker
  workers+=("${added_nodes[@]}")
}

# write_inventory [EXTRA_TOML]
write_inventory() {
  local node
  cat <<END
[cluster]
name = "bench"
kubernetes = "$kubernetes"

[artifacts]
bundle = $(jq -n --arg path "$bundle_dir" '$path')

${1:-}
END
  for node in "${nodes[@]}"; do
    printf '\n[[nodes]]\nname = "%s"\naddress = "%s"\nroles = [%s]\n' "$node" "${address[$node]}" "${roles[$node]}"
  done
} >"$iteration_dir/inventory.toml"

# start_lab [EXTRA_TOML]: starts a machine for each node that has none, and writes an ssh_config for all machines.
start_lab() {
  local node port
  write_inventory "${1:-}"
  "$kprov" lab up "$iteration_dir/inventory.toml" -o "$lab" --json >"$iteration_dir/lab.json" || die "$(<"$iteration_dir/lab.json")"
  lab_dir=$(jq -r .folder "$iteration_dir/lab.json")
  while read -r node port; do
    ssh_port[$node]=$port
    printf 'Host %s\n  Port %s\n  ProxyCommand none\n' "$node" "$port"
  done < <(jq -r '.machines[] | "\(.name) \(.ssh_port)"' "$iteration_dir/lab.json") >"$iteration_dir/ssh_config"
  # Select OpenSSH's fastest key exchange and cipher; its defaults are slower.
  cat >>"$iteration_dir/ssh_config" <<END
Host *
  # Any other name would reach this computer's own sshd.
  ProxyCommand false
  HostName 127.0.0.1
  User root
  IdentityFile "$lab_dir/id_ed25519"
  IdentitiesOnly yes
  UserKnownHostsFile "$lab_dir/known_hosts"
  UpdateHostKeys no
  BatchMode yes
  KexAlgorithms curve25519-sha256
  Ciphers aes128-gcm@openssh.com
END
}

deploy_with_kprov() {
  "${client_wrapper[@]}" "$kprov" deploy "$lab" --json "$@" >"$iteration_dir/result.json" || die "$(<"$iteration_dir/result.json")"
}

# Warns if the last deploy changed anything. The extra work only increases kprov's time, so the benchmark continues.
warn_if_changed() {
  jq -e '[.. | objects | select(.changed == true)] == []' "$iteration_dir/result.json" ||
    log_progress "  warning: the second deploy made changes, expected none"
}

# run_ssh NODE COMMAND: runs COMMAND over a new SSH connection.
run_ssh() {
  "${client_wrapper[@]}" ssh -F "$iteration_dir/ssh_config" "$@"
}
