# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with cluster.sh and its caller
# Renders the configuration that every kubeadm cluster shares. The settings that container machines need are the same
# as in kprov's lab.

CNI_CONFIG_PATH=/etc/cni/net.d/10-bridge.conflist
skipped_init_phases=(preflight)

# Hooks: print more KubeletConfiguration, KubeProxyConfiguration and nodeRegistration fields for NODE.
render_kubelet_fields() { :; }
render_kube_proxy_fields() { :; }
render_registration_fields() { :; }

render_containerd_config() {
  cat <<END
version = 3
[plugins."io.containerd.cri.v1.images"]
pinned_images.sandbox = "${image_references[pause]}"
[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true
containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", options.SystemdCgroup = true }
END
}

render_cni_config() {
  cat <<END
{ "cniVersion": "1.0.0", "name": "pods", "plugins": [
  { "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
    "ipam": { "type": "host-local", "subnet": "$(get_pod_subnet "$1")" } } ] }
END
}

# render_routes_script NODE PEER...: prints a script that adds direct routes from NODE to the pods of each other PEER.
# The routes replace a network plugin, and are cheaper.
render_routes_script() {
  local peer
  for peer in "${@:2}"; do
    [[ $peer == "$1" ]] || echo "ip route replace $(get_pod_subnet "$peer") via ${address[$peer]} dev eth0 onlink"
  done
}

render_dns_field() {
  echo "dns: { imageTag: ${image_references[coredns]##*:} }"
}

render_stacked_etcd_field() {
  echo "etcd: { local: { imageTag: ${image_references[etcd]##*:} } }"
}

# render_external_etcd_field CA_FILE CERT_FILE KEY_FILE MEMBER...
render_external_etcd_field() {
  local member endpoints=''
  for member in "${@:4}"; do endpoints+=", \"https://${address[$member]}:2379\""; done
  echo "etcd: { external: { endpoints: [${endpoints#, }], caFile: $1, certFile: $2, keyFile: $3 } }"
}

render_kubelet_lab_fields() {
  cat <<END
failCgroupV1: false
failSwapOn: false
imageGCHighThresholdPercent: 100
evictionHard: { nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%, imagefs.inodesFree: 0% }
END
}

render_node_registration() {
  cat <<END
nodeRegistration:
  criSocket: unix:///run/containerd/containerd.sock
  imagePullPolicy: Never
  kubeletExtraArgs: [{ name: node-ip, value: ${address[$1]} }]
END
  render_registration_fields "$1"
}

render_init_config() {
  cat <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens: [{ token: "$token" }]
certificateKey: "$certificate_key"
localAPIEndpoint: { advertiseAddress: ${address[$1]} }
skipPhases: [$(IFS=, && echo "${skipped_init_phases[*]}")]
$(render_node_registration "$1")
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v$kubernetes
$(render_cluster_fields "$1")
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
$(render_kubelet_lab_fields && render_kubelet_fields "$1")
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
conntrack: { maxPerCore: 0 }
END
  render_kube_proxy_fields "$1"
}

# Uses file discovery, because token discovery polls for a signature at 5 s intervals.
render_join_config() {
  cat <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
discovery: { file: { kubeConfigPath: /root/cluster-info }, tlsBootstrapToken: "$token" }
skipPhases: [preflight]
$(render_node_registration "$1")
END
  ! is_master "$1" ||
    echo "controlPlane: { certificateKey: \"$certificate_key\", localAPIEndpoint: { advertiseAddress: ${address[$1]} } }"
}
