# shellcheck shell=bash disable=SC2154 # shares its variables with bench
# A custom role of 20 small files, for extra machines in a running single-node cluster.

# add_role_machines COUNT: deploys the cluster, then starts COUNT machines for the role. Sets `added_nodes` to their names.
add_role_machines() {
  local number entries=''
  add_cluster_nodes 1 0
  start_lab
  deploy_with_kprov

  role_dir=$iteration_dir/roles/files
  mkdir -p "$role_dir"
  for number in {01..20}; do
    seq -f "setting_${number}_%g = on" 10 >"$role_dir/$number.conf"
    entries+="  { path = \"/etc/bench/$number.conf\", template = \"$number.conf\" },"$'\n'
  done
  printf '[[parts]]\nname = "files"\nfiles = [\n%s]\n' "$entries" >"$role_dir/role.toml"
  add_nodes n "$1" files
  start_lab
}

assert_files_installed() {
  (cd "$role_dir" && sha256sum -- *.conf) | exec_in_machine "$1" sh -c 'cd /etc/bench && sha256sum --check --quiet'
}
