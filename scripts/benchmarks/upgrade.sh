# shellcheck shell=bash disable=SC2154 # shares its variables with bench
# Times an upgrade by one minor version, with drains, until the tool has exited and every node runs the new version.

# shellcheck source=scripts/benchmarks/lib/kubeadm.sh
source scripts/benchmarks/lib/kubeadm.sh

OLD_KUBERNETES=1.33.4

# response_contains URL TEXT
response_contains() {
  [[ $(curl --silent --max-time 2 "$1") == *"$2"* ]]
}

# Checking the kubelets' version is not enough: the last kube-proxy pod may still run the old version.
wait_for_kube_proxy() {
  poll_on_node "$1" response_contains http://127.0.0.1:10249/metrics "git_version=\"v$kubernetes\""
}

upgrade_etcd() {
  local master
  if is_tuned; then
    for master in "${masters[@]}"; do
      upload_binaries "$master" /usr/local/bin etcd
      run_on_node "$master" systemctl restart etcd
      poll_on_node "$master" response_contains http://127.0.0.1:2381/health '"true"'
    done
  else
    # kubeadm replaces the members itself, with the image that its configuration names.
    run_on_node m1 "$KUBECTL -n kube-system get configmap kubeadm-config -o yaml |
      sed -E 's/imageTag: [0-9.]+-0/imageTag: ${image_references[etcd]##*:}/' | $KUBECTL replace -f -"
  fi
}

# A new kubelet restarts its master's static pods. There is no load balancer to mask that, so each step uses
# an API server that should be running, and is retried on failure.
upgrade_node() {
  local step=node node_address=${address[$1]} api_address=${address[m1]} config=/etc/kubernetes/kubelet.conf
  [[ $1 != m1 ]] || step="apply v$kubernetes --yes" api_address=${address[${masters[-1]}]}
  if is_master "$1"; then
    config=local-admin.conf
    run_on_node "$1" "sed 's|server: .*|server: https://$node_address:6443|' /etc/kubernetes/admin.conf >$config"
  fi
  # CoreDNS is the same in both bundles.
  retry run_on_node "$1" "kubeadm upgrade $step --kubeconfig $config --certificate-renewal=false --skip-phases preflight,addon/coredns"
  retry run_on_node m1 "$KUBECTL --server https://$api_address:6443 drain $1 --ignore-daemonsets"
  run_on_node "$1" systemctl restart kubelet
  retry run_on_node m1 "$KUBECTL --server https://$api_address:6443 uncordon $1"
}

# Follows kubeadm's documented order: the masters and then the workers, one at a time.
upgrade_with_kubeadm() {
  local node
  run_parallel upload_kubernetes "${nodes[@]}"
  upgrade_etcd
  for node in "${nodes[@]}"; do upgrade_node "$node"; done
}

upgrade_cluster() {
  if [[ $contender == kprov ]]; then deploy_with_kprov --yes; else upgrade_with_kubeadm; fi
  run_parallel wait_for_kube_proxy "${nodes[@]}"
  wait_for_cluster
}

# set_inventory_version KUBERNETES_VERSION: selects that version's artifacts and rewrites the lab's inventory.
set_inventory_version() {
  select_kubernetes_version "$1"
  [[ $contender == kprov ]] || load_kubeadm_artifacts
  start_lab
}

run_iteration() {
  add_cluster_nodes "$MASTERS" "$WORKERS"
  set_inventory_version "$OLD_KUBERNETES"
  create_cluster
  wait_for_cluster
  set_inventory_version "$KUBERNETES"
  sleep_before_measuring
  time_command upgraded upgrade_cluster
}
