# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with bench and kubeadm-config.sh
# Runs kubeadm over parallel OpenSSH, without the overhead of any tool that wraps it.
#   kubeadm-stock: stacked etcd, and masters join one at a time.
#   kubeadm-tuned: etcd as systemd units, ECDSA keys, parallel joins, a higher rate limit and a faster DNS probe.

# shellcheck source=scripts/benchmarks/lib/client.sh
source scripts/benchmarks/lib/client.sh
# shellcheck source=scripts/lib/kubeadm/cluster.sh
source scripts/lib/kubeadm/cluster.sh
# shellcheck source=scripts/benchmarks/lib/kubeadm-config.sh
source scripts/benchmarks/lib/kubeadm-config.sh

contenders=(kprov kubeadm-stock kubeadm-tuned)

prepare_benchmark() {
  install_packages nftables
  ! is_selected kubeadm || prepare_kubeadm
}

prepare_kubeadm() {
  install_packages openssl
  load_kubeadm_artifacts
  generate_join_secrets
}

# Creates a cluster on new machines with the tool that $contender names.
create_cluster() {
  if [[ $contender == kprov ]]; then deploy_with_kprov; else deploy_with_kubeadm; fi
}

is_tuned() {
  [[ $contender == kubeadm-tuned ]]
}

has_host_etcd() {
  is_tuned
}

needs_kubectl() {
  [[ $1 == m1 ]]
}

# run_on_node NODE COMMAND: runs COMMAND over NODE's multiplexed SSH connection, which closes when the machine stops.
run_on_node() {
  run_ssh -o ControlMaster=auto -o ControlPersist=yes -o "ControlPath=$iteration_dir/%n" "$@"
}

# One certificate serves every member and the API servers.
issue_etcd_certificates() {
  local master names='' request_arguments=(req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes)
  for master in "${masters[@]}"; do names+=,IP:${address[$master]}; done
  openssl "${request_arguments[@]}" -subj /CN=etcd-ca -keyout "$iteration_dir/ca.key" -out "$iteration_dir/ca.crt"
  openssl "${request_arguments[@]}" -subj /CN=etcd -keyout "$iteration_dir/etcd.key" -out "$iteration_dir/etcd.crt" \
    -CA "$iteration_dir/ca.crt" -CAkey "$iteration_dir/ca.key" \
    -addext basicConstraints=CA:FALSE -addext "subjectAltName=${names#,}"
}

start_etcd() {
  tar -cC "$iteration_dir" ca.crt etcd.crt etcd.key | run_on_node "$1" "mkdir $ETCD_PKI && tar -xC $ETCD_PKI"
  upload_binaries "$1" /usr/local/bin etcd
  render_etcd_unit "$1" | run_on_node "$1" 'cat >/etc/systemd/system/etcd.service && systemctl start etcd'
}

start_control_plane_dependencies() {
  is_tuned || return 0
  issue_etcd_certificates
  run_parallel start_etcd "${masters[@]}"
}

finish_init() {
  local edits=$COREFILE_EDIT
  ! is_tuned || edits+='; s/^( *)readinessProbe:/&\n\1  periodSeconds: 1/'
  create_coredns "$edits"
}
