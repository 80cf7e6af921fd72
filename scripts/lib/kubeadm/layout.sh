# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with lab-kubeadm
# What lab-kubeadm's layouts have in common. Each layout-NAME.sh defines the other functions that cluster.sh requires.

node_images+=(busybox)

needs_kubectl() {
  is_master "$1"
}

render_registration_fields() {
  ! contains "$1" "${schedulable_nodes[@]}" || echo '  taints: []'
}

# render_file PATH [MODE]: prints a script that writes this function's stdin to PATH.
render_file() {
  printf "mkdir -p %s\ncat >%s <<'FILE'\n%s\nFILE\nchmod %s %s\n" "${1%/*}" "$1" "$(cat)" "${2:-644}" "$1"
}

# render_sysctl_script PATH [SETTING...]: prints a script that persists and applies the required sysctls and each SETTING.
render_sysctl_script() {
  printf '%s\n' net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1 "${@:2}" | render_file "$1"
  echo "sysctl -q -p $1"
}

# render_containerd_script UNIT_DIRECTORY: prints a script that installs upstream's unit, and starts containerd.
render_containerd_script() {
  render_containerd_config | render_file /etc/containerd/config.toml
  render_file "$1/containerd.service" <<END
[Unit]
Description=containerd container runtime
After=network.target local-fs.target dbus.service

[Service]
ExecStartPre=-/sbin/modprobe overlay
ExecStart=$bin_dir/containerd
Type=notify
Delegate=yes
KillMode=process
Restart=always
RestartSec=5
LimitNPROC=infinity
LimitCORE=infinity
TasksMax=infinity
OOMScoreAdjust=-999

[Install]
WantedBy=multi-user.target
END
  echo 'mkdir -p /etc/cni/net.d /etc/kubernetes/manifests'
  echo 'systemctl enable containerd kubelet && systemctl start containerd'
}

# render_haproxy_config BIND_ADDRESS [LINE...]: prints a TCP proxy to the API servers, with each LINE in its section.
render_haproxy_config() {
  local master
  cat <<END
global
    maxconn 1000
    nbthread 1

listen kube-apiserver
    bind $1
    mode tcp
    balance leastconn
    option redispatch 1
    timeout connect 1s
    timeout client 1h
    timeout server 1h
END
  printf '    %s\n' "${@:2}"
  for master in "${masters[@]}"; do echo "    server $master ${address[$master]}:6443"; done
}

# edit_config_map NAME SED_SCRIPT: edits the YAML of a ConfigMap in kube-system.
edit_config_map() {
  run_on_node "${masters[0]}" "$KUBECTL -n kube-system get configmap $1 -o yaml | sed -E '$2' | $KUBECTL replace --validate=false -f -"
}
