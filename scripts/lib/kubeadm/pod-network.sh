# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with lab-kubeadm
# Stands in for a CNI DaemonSet, with a bridge on each Node's spec.podCIDR and direct routes between the nodes.

declare -A pod_subnets

get_pod_subnet() {
  echo "${pod_subnets[$1]}"
}

# load_pod_subnets [NODE...]: fills `pod_subnets`. Fails if a NODE has not registered, or any Node has no spec.podCIDR.
load_pod_subnets() {
  local node_list node subnet
  node_list=$(run_on_node "$admin_node" "$KUBECTL get nodes -o json") || return
  while read -r node subnet; do
    [[ -v address[$node] ]] || die "the Node $node is not in $lab"
    [[ -n $subnet ]] || return
    pod_subnets[$node]=$subnet
  done < <(jq -r '.items[] | "\(.metadata.name) \(.spec.podCIDR // "")"' <<<"$node_list")
  for node; do [[ -v pod_subnets[$node] ]] || return; done
}

render_pod_network_script() {
  { echo '#!/bin/sh -e' && render_routes_script "$1" "${!pod_subnets[@]}"; } | render_file /etc/pod-network/routes.sh 755
  render_file /etc/systemd/system/pod-network.service <<END
[Unit]
Description=Routes to the pods of other nodes
Wants=network-online.target
After=network-online.target

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/etc/pod-network/routes.sh

[Install]
WantedBy=multi-user.target
END
  echo 'systemctl enable pod-network && systemctl restart pod-network'
  # Rename the file, so that containerd never reads a partial one.
  render_cni_config "$1" | render_file "$CNI_CONFIG_PATH.new"
  echo "mv $CNI_CONFIG_PATH.new $CNI_CONFIG_PATH"
}

# A node that another tool added may lack the CNI plugins, and the images that a real node would pull.
install_missing_artifacts() {
  local installed plugin image
  installed=$(run_on_node "$1" 'mkdir -p /opt/cni/bin && ls /opt/cni/bin && ctr -n k8s.io images list -q' | xargs)
  for plugin in "${CNI_PLUGINS[@]}"; do
    contains "$plugin" "$installed" || upload_binaries "$1" /opt/cni/bin "$plugin"
  done
  for image in "${node_images[@]}"; do
    contains "${image_references[$image]}" "$installed" || import_image "$1" "$image"
  done
}

configure_node_network() {
  install_missing_artifacts "$1"
  render_pod_network_script "$1" | run_on_node "$1" sh -e
}

# configure_pod_network [NODE...]: waits for each NODE to register, which can happen after `kubeadm join` has returned.
# Then configures every Node whose machine is running.
configure_pod_network() {
  local running_nodes
  retry load_pod_subnets "$@"
  mapfile -t running_nodes < <(jq -r '.machines[] | select(.state == "running").name | select(IN($ARGS.positional[]))' \
    --args "${!pod_subnets[@]}" <<<"$lab_status")
  run_parallel configure_node_network "${running_nodes[@]}"
}
