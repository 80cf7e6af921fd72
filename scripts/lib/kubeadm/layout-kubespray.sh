# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with lab-kubeadm
# A kubeadm cluster with Kubespray's paths, units and default settings. docs/contributing/tests.md lists the differences.

# shellcheck source=scripts/lib/kubeadm/kubespray-etcd.sh
source scripts/lib/kubeadm/kubespray-etcd.sh

SERVICE_SUBNET=10.233.0.0/18 POD_SUBNET=10.233.64.0/18 DNS_ADDRESS=10.233.0.3
# A sed command that points a kubeconfig to the local API server or load balancer.
LOCAL_SERVER_EDIT='s|server: https://.*|server: https://127.0.0.1:6443|'
init_config_path=/etc/kubernetes/kubeadm-config.yaml
skipped_init_phases+=(addon/coredns)
node_images+=(haproxy)

has_host_etcd() {
  true
}

get_join_config_path() {
  if is_master "$1"; then echo /etc/kubernetes/kubeadm-controlplane.yaml; else echo /etc/kubernetes/kubeadm-client.conf; fi
}

# The kubelet reads this file, and not the one that kubeadm writes.
render_kubelet_config() {
  cat <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: "${address[$1]}"
authentication:
  anonymous: { enabled: false }
  webhook: { enabled: true }
  x509: { clientCAFile: /etc/kubernetes/ssl/ca.crt }
authorization: { mode: Webhook }
cgroupDriver: systemd
clusterDNS: [$DNS_ADDRESS]
clusterDomain: cluster.local
containerLogMaxFiles: 5
containerLogMaxSize: 10Mi
containerRuntimeEndpoint : unix:///var/run/containerd/containerd.sock
eventRecordQPS: 50
healthzBindAddress: "127.0.0.1"
healthzPort: 10248
kubeletCgroups: /system.slice/kubelet.service
kubeReserved: { cpu: 100m, memory: 256Mi, ephemeral-storage: 500Mi, pid: "1000" }
maxParallelImagePulls: 1
maxPods: 110
nodeStatusReportFrequency: 5m
nodeStatusUpdateFrequency: 10s
podPidsLimit: -1
protectKernelDefaults: true
readOnlyPort: 0
resolvConf: /etc/resolv.conf
rotateCertificates: true
shutdownGracePeriod: 60s
shutdownGracePeriodCriticalPods: 20s
staticPodPath: /etc/kubernetes/manifests
systemReserved: { cpu: 500m, memory: 512Mi, ephemeral-storage: 500Mi, pid: "1000" }
END
  render_kubelet_lab_fields
}

render_kubelet_script() {
  render_kubelet_config "$1" | render_file /etc/kubernetes/kubelet-config.yaml 600
  render_file /etc/kubernetes/kubelet.env 600 <<END
KUBE_LOG_LEVEL="--v=2"
KUBELET_ADDRESS="--node-ip=${address[$1]}"
KUBELET_HOSTNAME="--hostname-override=$1"
KUBELET_ARGS="--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \\
--config=/etc/kubernetes/kubelet-config.yaml \\
--kubeconfig=/etc/kubernetes/kubelet.conf \\
--runtime-cgroups=/system.slice/containerd.service \\
 "
KUBELET_CLOUDPROVIDER=""
PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin
END
  render_file /etc/systemd/system/kubelet.service <<'END'
[Unit]
Description=Kubernetes Kubelet Server
After=containerd.service
Wants=containerd.service

[Service]
EnvironmentFile=-/etc/kubernetes/kubelet.env
ExecStart=/usr/local/bin/kubelet \
  $KUBE_LOG_LEVEL $KUBELET_ADDRESS $KUBELET_HOSTNAME \
  $KUBELET_ARGS $KUBELET_VOLUME_PLUGIN $KUBELET_CLOUDPROVIDER
Restart=always
RestartSec=10s

[Install]
WantedBy=multi-user.target
END
}

render_master_script() {
  render_file /etc/kubernetes/kubescheduler-config.yaml <<END
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: "/etc/kubernetes/scheduler.conf"
leaderElection:
  leaseDuration: 15s
  renewDeadline: 10s
END
  render_init_config "$1" | render_file "$init_config_path" 640
  render_file /etc/systemd/system/k8s-certs-renew.service <<END
[Unit]
Description=Renew K8S control plane certificates

[Service]
Type=oneshot
ExecStart=$bin_dir/kubeadm certs renew all
END
  render_file /etc/systemd/system/k8s-certs-renew.timer <<END
[Unit]
Description=Timer to renew K8S control plane certificates

[Timer]
OnCalendar=Mon *-*-1,2,3,4,5,6,7 03:00:00
RandomizedDelaySec=$((10 * ${#masters[@]}))min
FixedRandomDelay=yes
Persistent=yes

[Install]
WantedBy=multi-user.target
END
  echo 'systemctl enable --now k8s-certs-renew.timer'
}

# HAProxy stands in for nginx, of which the bundle has no image. Like nginx, it runs no active health checks.
render_local_balancer_script() {
  {
    render_haproxy_config 127.0.0.1:6443 'retries 3'
    printf '\nfrontend health\n    bind :8081\n    mode http\n    timeout client 10s\n    monitor-uri /healthz\n'
  } | render_file /etc/nginx/haproxy.cfg
  render_file /etc/kubernetes/manifests/nginx-proxy.yml 640 <<END
apiVersion: v1
kind: Pod
metadata:
  name: nginx-proxy
  namespace: kube-system
  labels: { addonmanager.kubernetes.io/mode: Reconcile, k8s-app: kube-nginx }
spec:
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  priority: 2000001000
  priorityClassName: system-node-critical
  containers:
    - name: nginx-proxy
      image: ${image_references[haproxy]}
      command: [haproxy, -W, -db, -f, /etc/nginx/haproxy.cfg]
      resources: { requests: { cpu: 25m, memory: 32M } }
      livenessProbe: { httpGet: { path: /healthz, port: 8081 }, timeoutSeconds: 10 }
      volumeMounts: [{ name: etc-nginx, mountPath: /etc/nginx, readOnly: true }]
  volumes: [{ name: etc-nginx, hostPath: { path: /etc/nginx } }]
END
}

render_node_script() {
  # With protectKernelDefaults, the kubelet requires the last six values instead of setting them.
  render_sysctl_script /etc/sysctl.d/99-sysctl.conf net.ipv4.ip_local_reserved_ports=30000-32767 \
    vm.overcommit_memory=1 vm.panic_on_oom=0 kernel.panic=10 kernel.panic_on_oops=1 \
    kernel.keys.root_maxkeys=1000000 kernel.keys.root_maxbytes=25000000
  echo 'mkdir -p /etc/kubernetes/ssl && ln -s /etc/kubernetes/ssl /etc/kubernetes/pki'
  render_kubelet_script "$1"
  if is_master "$1"; then render_master_script "$1"; else render_local_balancer_script; fi
  render_containerd_script /etc/systemd/system
  echo 'groupadd --system kube-cert && useradd --system --gid kube-cert --shell /usr/sbin/nologin kube'
  echo 'chown kube /etc/kubernetes /etc/kubernetes/manifests /etc/cni/net.d /opt/cni/bin'
}

# render_extra_args NAME=VALUE...
render_extra_args() {
  local flag
  echo '  extraArgs:'
  for flag; do echo "    - { name: ${flag%%=*}, value: \"${flag#*=}\" }"; done
}

render_cluster_fields() {
  local master names='localhost, 127.0.0.1, "::1"'
  for master in "${masters[@]}"; do names+=", $master, ${address[$master]}"; done
  cat <<END
clusterName: cluster.local
certificatesDir: /etc/kubernetes/ssl
controlPlaneEndpoint: ${address[$1]}:6443
networking: { dnsDomain: cluster.local, serviceSubnet: $SERVICE_SUBNET, podSubnet: $POD_SUBNET }
$(render_dns_field)
$(render_external_etcd_field "$ETCD_CERT_DIR"/{ca.pem,"node-$1.pem","node-$1-key.pem"} "${etcd_nodes[@]}")
apiServer:
  certSANs: [$names]
  extraVolumes:
    - { name: usr-share-ca-certificates, hostPath: /usr/share/ca-certificates, mountPath: /usr/share/ca-certificates, readOnly: true }
END
  render_extra_args etcd-compaction-interval=5m0s default-{not-ready,unreachable}-toleration-seconds=300 \
    anonymous-auth=True authorization-mode=Node,RBAC bind-address=:: endpoint-reconciler-type=lease \
    service-node-port-range=30000-32767 "service-cluster-ip-range=$SERVICE_SUBNET" \
    kubelet-preferred-address-types=InternalDNS,InternalIP,Hostname,ExternalDNS,ExternalIP profiling=False \
    request-timeout=1m0s enable-aggregator-routing=False service-account-lookup=True storage-backend=etcd3 \
    allow-privileged=true event-ttl=1h0m0s
  echo 'controllerManager:'
  render_extra_args node-monitor-grace-period=40s node-monitor-period=5s "cluster-cidr=$POD_SUBNET" \
    "service-cluster-ip-range=$SERVICE_SUBNET" node-cidr-mask-size-ipv4=24 profiling=False \
    terminated-pod-gc-threshold=12500 bind-address=:: leader-elect-lease-duration=15s leader-elect-renew-deadline=10s \
    configure-cloud-routes=false
  cat <<END
scheduler:
  extraVolumes:
    - name: kubescheduler-config
      hostPath: /etc/kubernetes/kubescheduler-config.yaml
      mountPath: /etc/kubernetes/kubescheduler-config.yaml
      readOnly: true
END
  render_extra_args bind-address=:: config=/etc/kubernetes/kubescheduler-config.yaml profiling=False
}

render_kubelet_fields() {
  echo "clusterDNS: [$DNS_ADDRESS]"
}

render_kube_proxy_fields() {
  cat <<END
bindAddress: 0.0.0.0
clientConnection: { burst: 10, qps: 5, contentType: application/vnd.kubernetes.protobuf }
clusterCIDR: $POD_SUBNET
configSyncPeriod: 15m0s
healthzBindAddress: 0.0.0.0:10256
hostnameOverride: $1
iptables: { masqueradeAll: false, masqueradeBit: 14, minSyncPeriod: 0s, syncPeriod: 30s }
ipvs: { scheduler: rr, strictARP: false, minSyncPeriod: 0s, syncPeriod: 30s }
metricsBindAddress: 127.0.0.1:10249
oomScoreAdj: -999
END
}

start_control_plane_dependencies() {
  issue_etcd_certificates
  run_parallel set_up_etcd_node "${nodes[@]}"
}

finish_init() {
  edit_config_map kube-proxy "$LOCAL_SERVER_EDIT"
  run_on_node "${masters[0]}" "$KUBECTL -n kube-system delete pod -l k8s-app=kube-proxy --force --grace-period 0"
  create_coredns "$COREFILE_EDIT; s/^  name: kube-dns$/  name: coredns/; s/clusterIP: .*/clusterIP: $DNS_ADDRESS/"
  finish_join "${masters[0]}"
}

finish_join() {
  if is_master "$1"; then
    run_on_node "$1" install -D -m 600 /etc/kubernetes/admin.conf .kube/config
  else
    # A kubelet that starts before its balancer backs off for up to a minute.
    retry run_on_node "$1" curl -sSf -m 5 --cacert /etc/kubernetes/ssl/ca.crt https://127.0.0.1:6443/readyz
    run_on_node "$1" "sed -i -E '$LOCAL_SERVER_EDIT' /etc/kubernetes/kubelet.conf && systemctl restart kubelet"
  fi
}
