# shellcheck shell=bash disable=SC2154 # shares its variables with bench and kubeadm.sh
# Renders the files that the kubeadm contenders write on the machines.

ETCD_PKI=/etc/etcd
skipped_init_phases+=(addon/coredns)

get_pod_subnet() {
  echo "10.244.${address[$1]##*.}.0/24"
}

# Prints a script that starts containerd and the pod network, and leaves the kubelet for kubeadm to start.
render_node_script() {
  cat <<END
mkdir -p /etc/containerd /etc/cni/net.d /etc/kubernetes/manifests
cat >/etc/containerd/config.toml <<'FILE'
$(render_containerd_config)
FILE
cat >$CNI_CONFIG_PATH <<'FILE'
$(render_cni_config "$1")
FILE
cat >/etc/systemd/system/containerd.service <<'FILE'
[Service]
Type=notify
ExecStart=/usr/local/bin/containerd
Delegate=yes
KillMode=process
TasksMax=infinity
FILE
cat >/etc/systemd/system/kubelet.service <<'FILE'
[Service]
EnvironmentFile=/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/local/bin/kubelet --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \\
  --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml \$KUBELET_KUBEADM_ARGS
Restart=always
RestartSec=1
FILE
sysctl -q net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
systemctl start containerd
$(render_routes_script "$1" "${nodes[@]}")
END
}

render_etcd_unit() {
  local peer members='' member_url=https://${address[$1]}
  for peer in "${masters[@]}"; do members+=,$peer=https://${address[$peer]}:2380; done
  cat <<END
[Service]
ExecStart=/usr/local/bin/etcd --name $1 --data-dir /var/lib/etcd --initial-cluster ${members#,} \\
  --listen-client-urls $member_url:2379 --advertise-client-urls $member_url:2379 --listen-metrics-urls http://127.0.0.1:2381 \\
  --listen-peer-urls $member_url:2380 --initial-advertise-peer-urls $member_url:2380 \\
  --client-cert-auth --trusted-ca-file $ETCD_PKI/ca.crt --cert-file $ETCD_PKI/etcd.crt --key-file $ETCD_PKI/etcd.key \\
  --peer-client-cert-auth --peer-trusted-ca-file $ETCD_PKI/ca.crt \\
  --peer-cert-file $ETCD_PKI/etcd.crt --peer-key-file $ETCD_PKI/etcd.key
Restart=always
END
}

render_cluster_fields() {
  cat <<END
controlPlaneEndpoint: ${address[m1]}:6443
networking: { podSubnet: 10.244.0.0/16 }
$(render_dns_field)
END
  if ! is_tuned; then
    render_stacked_etcd_field
    return
  fi
  cat <<END
encryptionAlgorithm: ECDSA-P256
controllerManager:
  extraArgs: [{ name: kube-api-qps, value: "200" }, { name: kube-api-burst, value: "400" }]
END
  render_external_etcd_field "$ETCD_PKI"/{ca.crt,etcd.crt,etcd.key} "${masters[@]}"
}
