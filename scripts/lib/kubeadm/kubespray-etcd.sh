# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with lab-kubeadm
# Runs etcd as Kubespray does: a host service that /etc/etcd.env configures, with members named etcd1, etcd2 and so on.

ETCD_CERT_DIR=/etc/ssl/etcd/ssl

# issue_etcd_certificate NAME: writes NAME.pem and NAME-key.pem. Every certificate names all members.
issue_etcd_certificate() {
  local member names=DNS:localhost,IP:127.0.0.1,IP:::1,DNS:etcd,DNS:etcd.kube-system,DNS:etcd.kube-system.svc
  for member in "${etcd_nodes[@]}"; do names+=,DNS:$member,IP:${address[$member]}; done
  openssl req -x509 -newkey rsa:2048 -nodes -days 36500 -subj "/CN=etcd-$1" \
    -keyout "$temp_dir/ssl/$1-key.pem" -out "$temp_dir/ssl/$1.pem" -CA "$temp_dir/ssl/ca.pem" -CAkey "$temp_dir/ssl/ca-key.pem" \
    -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=clientAuth,serverAuth -addext "subjectAltName=$names"
}

issue_etcd_certificates() {
  mkdir "$temp_dir/ssl"
  openssl req -x509 -newkey rsa:2048 -nodes -days 36500 -subj /CN=etcd-ca \
    -keyout "$temp_dir/ssl/ca-key.pem" -out "$temp_dir/ssl/ca.pem"
  run_parallel issue_etcd_certificate "${etcd_nodes[@]/#/member-}" "${etcd_nodes[@]/#/admin-}" "${masters[@]/#/node-}"
}

# An etcd node gets every file, with the CA's key. Any other master gets its own client certificate, and symlinks to it
# under the other masters' names.
upload_etcd_certificates() {
  local files=(ca.pem "node-$1.pem" "node-$1-key.pem") master suffix
  ! contains "$1" "${etcd_nodes[@]}" || files=(.)
  tar -cC "$temp_dir/ssl" "${files[@]}" | run_on_node "$1" "mkdir -p $ETCD_CERT_DIR && tar -xC $ETCD_CERT_DIR"
  {
    echo "useradd --system --shell /usr/sbin/nologin etcd"
    echo "cd $ETCD_CERT_DIR && chown -R etcd:root . && chmod 700 . && chmod 640 ./*"
    for master in "${masters[@]}"; do
      for suffix in .pem -key.pem; do echo "test -e node-$master$suffix || ln -s $ETCD_CERT_DIR/node-$1$suffix node-$master$suffix"; done
    done
  } | run_on_node "$1" sh -e
}

render_etcd_environment() {
  local index member_name members='' member_url=https://${address[$1]}
  for index in "${!etcd_nodes[@]}"; do
    members+=,etcd$((index + 1))=https://${address[${etcd_nodes[index]}]}:2380
    [[ ${etcd_nodes[index]} != "$1" ]] || member_name=etcd$((index + 1))
  done
  cat <<END
ETCD_NAME=$member_name
ETCD_DATA_DIR=/var/lib/etcd
ETCD_ADVERTISE_CLIENT_URLS=$member_url:2379
ETCD_LISTEN_CLIENT_URLS=$member_url:2379,https://127.0.0.1:2379
ETCD_INITIAL_ADVERTISE_PEER_URLS=$member_url:2380
ETCD_LISTEN_PEER_URLS=$member_url:2380
ETCD_INITIAL_CLUSTER=${members#,}
ETCD_INITIAL_CLUSTER_STATE=new
ETCD_INITIAL_CLUSTER_TOKEN=k8s_etcd
ETCD_METRICS=basic
ETCD_LOG_LEVEL=info
ETCD_ELECTION_TIMEOUT=5000
ETCD_HEARTBEAT_INTERVAL=250
ETCD_AUTO_COMPACTION_RETENTION=8
ETCD_SNAPSHOT_COUNT=10000
ETCD_QUOTA_BACKEND_BYTES=2147483648
ETCD_MAX_REQUEST_BYTES=1572864
ETCD_MAX_SNAPSHOTS=5
ETCD_MAX_WALS=5
ETCD_EXPERIMENTAL_INITIAL_CORRUPT_CHECK=True
ETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL=5s

# TLS
ETCD_TRUSTED_CA_FILE=$ETCD_CERT_DIR/ca.pem
ETCD_CERT_FILE=$ETCD_CERT_DIR/member-$1.pem
ETCD_KEY_FILE=$ETCD_CERT_DIR/member-$1-key.pem
ETCD_CLIENT_CERT_AUTH=true
ETCD_PEER_TRUSTED_CA_FILE=$ETCD_CERT_DIR/ca.pem
ETCD_PEER_CERT_FILE=$ETCD_CERT_DIR/member-$1.pem
ETCD_PEER_KEY_FILE=$ETCD_CERT_DIR/member-$1-key.pem
ETCD_PEER_CLIENT_CERT_AUTH=True

# etcdctl
ETCDCTL_ENDPOINTS=https://127.0.0.1:2379
ETCDCTL_CACERT=$ETCD_CERT_DIR/ca.pem
ETCDCTL_CERT=$ETCD_CERT_DIR/admin-$1.pem
ETCDCTL_KEY=$ETCD_CERT_DIR/admin-$1-key.pem
END
}

render_etcd_script() {
  render_etcd_environment "$1" | render_file /etc/etcd.env 640
  render_file /etc/systemd/system/etcd.service <<END
[Unit]
Description=etcd
After=network.target

[Service]
Type=notify
User=root
EnvironmentFile=/etc/etcd.env
ExecStart=$bin_dir/etcd
NotifyAccess=all
Restart=always
RestartSec=10s
LimitNOFILE=40000

[Install]
WantedBy=multi-user.target
END
  # Waiting for the election here would delay the preparation of the first master.
  echo 'systemctl enable etcd && systemctl start --no-block etcd'
}

set_up_etcd_node() {
  if is_master "$1" || contains "$1" "${etcd_nodes[@]}"; then upload_etcd_certificates "$1"; fi
  contains "$1" "${etcd_nodes[@]}" || return 0
  upload_binaries "$1" "$bin_dir" etcd etcdctl etcdutl
  render_etcd_script "$1" | run_on_node "$1" sh -e
}
