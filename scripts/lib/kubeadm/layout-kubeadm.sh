# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with lab-kubeadm
# A stock kubeadm cluster with stacked etcd, at the paths of the Debian packages.

BALANCER_PORT=8443
ENCRYPTION_DIR=/etc/kubernetes/enc
bin_dir=/usr/bin runc_dir=/usr/sbin

has_host_etcd() {
  false
}

# Prints the node that runs the API's load balancer, or nothing if there is only one master.
get_balancer_node() {
  ((${#masters[@]} == 1)) || echo "${workers[0]:-${masters[-1]}}"
}

render_encryption_config() {
  cat <<END
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - resources: [secrets]
    providers: [{ aescbc: { keys: [{ name: key1, secret: "$encryption_key" }] } }, { identity: {} }]
END
}

render_node_script() {
  if [[ -n $encryption_key ]] && is_master "$1"; then
    render_encryption_config | render_file $ENCRYPTION_DIR/enc.yaml 600
  fi
  render_sysctl_script /etc/sysctl.d/k8s.conf
  render_file /etc/default/kubelet <<<'KUBELET_EXTRA_ARGS='
  render_file /usr/lib/systemd/system/kubelet.service <<'END'
[Unit]
Description=kubelet: The Kubernetes Node Agent
Wants=network-online.target
After=network-online.target

[Service]
ExecStart=/usr/bin/kubelet
Restart=always
StartLimitInterval=0
RestartSec=10

[Install]
WantedBy=multi-user.target
END
  render_file /usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf <<'END'
[Service]
Environment="KUBELET_KUBECONFIG_ARGS=--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf"
Environment="KUBELET_CONFIG_ARGS=--config=/var/lib/kubelet/config.yaml"
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=/usr/bin/kubelet $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
END
  render_containerd_script /usr/lib/systemd/system
}

render_cluster_fields() {
  local balancer_node
  balancer_node=$(get_balancer_node)
  [[ -z $balancer_node ]] || echo "controlPlaneEndpoint: ${address[$balancer_node]}:$BALANCER_PORT"
  echo 'networking: { podSubnet: 10.244.0.0/16 }'
  render_dns_field
  render_stacked_etcd_field
  [[ -z $encryption_key ]] || cat <<END
apiServer:
  extraArgs: [{ name: encryption-provider-config, value: $ENCRYPTION_DIR/enc.yaml }]
  extraVolumes: [{ name: enc, hostPath: $ENCRYPTION_DIR, mountPath: $ENCRYPTION_DIR, readOnly: true }]
END
}

# unpack_image NODE IMAGE DIRECTORY: extracts the layers of IMAGE into DIRECTORY on NODE.
unpack_image() {
  local archive=${image_paths[$2]} manifest layers layer
  manifest=$(tar -xOf "$archive" index.json | jq -r '.manifests[0].digest')
  layers=$(tar -xOf "$archive" "blobs/${manifest/://}" | jq -r '.layers[].digest')
  for layer in $layers; do
    tar -xOf "$archive" "blobs/${layer/://}" | gzip -dcf | run_on_node "$1" "mkdir -p $3 && tar -xC $3"
  done
}

# HAProxy runs from its unpacked image, so it depends on neither containerd nor the machine's libraries.
render_balancer_script() {
  render_haproxy_config ":$BALANCER_PORT" 'option httpchk GET /readyz' 'timeout check 5s' \
    'default-server check check-ssl verify none inter 1s fall 2 rise 1' | render_file /etc/haproxy/haproxy.cfg
  render_file /usr/lib/systemd/system/haproxy.service <<END
[Unit]
Description=HAProxy Load Balancer
After=network.target

[Service]
RootDirectory=/opt/haproxy
MountAPIVFS=yes
BindReadOnlyPaths=/etc/haproxy
ExecStart=/usr/local/sbin/haproxy -db -f /etc/haproxy/haproxy.cfg
Restart=always

[Install]
WantedBy=multi-user.target
END
  echo 'systemctl enable --now haproxy'
}

start_control_plane_dependencies() {
  local balancer_node
  [[ ${etcd_nodes[*]} == "${masters[*]}" ]] ||
    die "the kubeadm layout has stacked etcd, but the etcd nodes are '${etcd_nodes[*]}' and the masters '${masters[*]}'"
  balancer_node=$(get_balancer_node)
  [[ -n $balancer_node ]] || return 0
  unpack_image "$balancer_node" haproxy /opt/haproxy
  render_balancer_script | run_on_node "$balancer_node" sh -e
}

# CoreDNS has not started yet, because there is no pod network.
finish_init() {
  edit_config_map coredns "$COREFILE_EDIT"
}
