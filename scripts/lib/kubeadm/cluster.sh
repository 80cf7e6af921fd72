# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with the caller and config.sh
# Builds a kubeadm cluster on blank machines, for the benchmarks and for lab-kubeadm. Source it after lib/lab.sh.
#
# The caller sets `nodes`, `masters`, `workers`, `address`, $kubernetes and $bundle_dir, and defines:
#   run_on_node NODE COMMAND           runs a shell command as root, in /root
#   has_host_etcd                      succeeds if etcd runs as a systemd unit instead of a static pod
#   needs_kubectl NODE                 succeeds if NODE gets kubectl
#   get_pod_subnet NODE                prints the subnet of NODE's pods
#   render_node_script NODE            prints a script that writes the units and starts containerd
#   render_cluster_fields NODE         prints ClusterConfiguration fields
#   start_control_plane_dependencies   runs first, to start etcd or a load balancer
#   finish_init                        runs after `kubeadm init`, before any node joins
# It may override the variables below, and the functions that are marked as hooks.

# shellcheck source=scripts/lib/kubeadm/artifacts.sh
source scripts/lib/kubeadm/artifacts.sh
# shellcheck source=scripts/lib/kubeadm/config.sh
source scripts/lib/kubeadm/config.sh

KUBECTL='kubectl --kubeconfig /etc/kubernetes/admin.conf'
CNI_PLUGINS=(bridge host-local loopback portmap)
# A sed command. The bundle's CoreDNS is older than kubeadm's, and rejects `disable`.
COREFILE_EDIT='/^ *disable /d'

bin_dir=/usr/local/bin runc_dir=/usr/local/bin
init_config_path=kubeadm.yaml
# The images that every node gets, besides kube-proxy.
node_images=(pause coredns)
# If set, the directory with a gzipped copy of each artifact, which is sent in its place.
upload_dir=

# Hook: prints the path of NODE's JoinConfiguration.
get_join_config_path() {
  echo kubeadm.yaml
}

# Hook: runs after NODE has joined.
finish_join() { :; }

generate_join_secrets() {
  token=$(openssl rand -hex 3).$(openssl rand -hex 8) certificate_key=$(openssl rand -hex 32)
}

# contains VALUE ITEM...: succeeds if an ITEM equals VALUE.
contains() {
  [[ " ${*:2} " == *" $1 "* ]]
}

is_master() {
  contains "$1" "${masters[@]}"
}

# run_with_file NODE COMMAND FILE: runs COMMAND on NODE with the contents of FILE as its input.
run_with_file() {
  if [[ -z $upload_dir ]]; then
    run_on_node "$1" "$2" <"$3"
  else
    run_on_node "$1" "gzip -d | { $2; }" <"$upload_dir/${3##*/}"
  fi
}

# upload_binaries NODE DIRECTORY BINARY...: replaces each BINARY by a rename, because the old one may be running.
upload_binaries() {
  local file
  for file in "${@:3}"; do
    run_with_file "$1" "mkdir -p $2 && cd $2 && cat >$file.new && chmod +x $file.new && mv $file.new $file" "${binary_paths[$file]}"
  done
}

# import_image NODE IMAGE
import_image() {
  run_with_file "$1" 'ctr -n k8s.io images import --local -' "${image_paths[$2]}"
}

# upload_kubernetes NODE [IMAGE...]: uploads the version-specific binaries and images that NODE needs, and each IMAGE.
upload_kubernetes() {
  local node=$1 binaries=(kubeadm kubelet) images=(kube-proxy "${@:2}") upload_pid
  ! needs_kubectl "$node" || binaries+=(kubectl)
  if is_master "$node"; then
    images+=(kube-apiserver kube-controller-manager kube-scheduler)
    has_host_etcd || images+=(etcd)
  fi
  upload_binaries "$node" "$bin_dir" "${binaries[@]}" &
  upload_pid=$!
  run_parallel "import_image $node" "${images[@]}"
  wait "$upload_pid"
}

prepare_node() {
  upload_binaries "$1" "$bin_dir" containerd containerd-shim-runc-v2 ctr
  upload_binaries "$1" "$runc_dir" runc
  upload_binaries "$1" /opt/cni/bin "${CNI_PLUGINS[@]}"
  render_node_script "$1" | run_on_node "$1" sh -e
  upload_kubernetes "$1" "${node_images[@]}"
}

# create_coredns SED_SCRIPT: creates kubeadm's CoreDNS objects, edited by SED_SCRIPT, if `kubeadm init` skipped them.
create_coredns() {
  run_on_node "${masters[0]}" "kubeadm init phase addon coredns --config $init_config_path --print-manifest |
    sed -E '$1' | $KUBECTL create --validate=false -f -"
}

init_cluster() {
  local master=${masters[0]}
  render_init_config "$master" |
    run_on_node "$master" "cat >$init_config_path && kubeadm init --config $init_config_path --upload-certs"
  cluster_info=$(run_on_node "$master" "$KUBECTL -n kube-public get configmap cluster-info -o 'jsonpath={.data.kubeconfig}'")
  finish_init
}

join_node() {
  local config_path
  config_path=$(get_join_config_path "$1")
  run_on_node "$1" 'cat >cluster-info' <<<"$cluster_info"
  render_join_config "$1" | run_on_node "$1" "cat >$config_path && kubeadm join --config $config_path"
  finish_join "$1"
}

deploy_with_kubeadm() {
  local master background_pid
  start_control_plane_dependencies
  # Prepare the first master alone, so that it gets all the bandwidth. Prepare the others during `kubeadm init`.
  prepare_node "${masters[0]}"
  run_parallel prepare_node "${masters[@]:1}" "${workers[@]}" &
  background_pid=$!
  init_cluster
  wait "$background_pid"
  if has_host_etcd; then
    run_parallel join_node "${masters[@]:1}" "${workers[@]}"
  else
    # etcd accepts one learner at a time.
    run_parallel join_node "${workers[@]}" &
    background_pid=$!
    for master in "${masters[@]:1}"; do join_node "$master"; done
    wait "$background_pid"
  fi
}
