# shellcheck shell=sh disable=SC2154
# Deletes or restores the paths in `made.v1`, and deletes what kprov's services wrote to their data directories.
# Never deletes across a mount point. Deletes the records last, so that an interrupted wipe can run again.
acquire_lock identity
claims_file=$RECORDS_DIR/made.v1
touch "$claims_file"

# Without a node record the data directories are unknown, so default to a path that does not exist.
: "${KUBELET_DIR:=/var/lib/kprov/none}" "${CONTAINERD_DIR:=/var/lib/kprov/none}"

# Prints the mount points at or under $1, deepest first, with the kernel's octal escapes.
list_mounts_under() {
    real_path=$(readlink -f "$1") || return 0
    cut -d ' ' -f 5 /proc/self/mountinfo | while read -r mount_point; do
        case $mount_point/ in "$real_path"/*) printf '%s\n' "$mount_point" ;; esac
    done | sort -r
}

unmount_under() {
    while mount_point=$(list_mounts_under "$1" | grep -vxF "$(readlink -f "$1")" | head -n 1) && [ -n "$mount_point" ]; do
        mount_point=$(printf '%b' "$(printf '%s' "$mount_point" | sed 's/\\/\\0/g')")
        umount "$mount_point" || fail "$mount_point cannot be unmounted, so no data was deleted" "stop what uses it, then run the command again"
    done
}

# Deletes each argument recursively. Fails if it contains a mount point.
delete_paths() {
    for path; do
        [ -e "$path" ] || [ -L "$path" ] || continue
        if [ ! -L "$path" ] && [ -d "$path" ] && [ -n "$(list_mounts_under "$path")" ]; then
            fail "something is mounted in $path" "unmount it, then run the command again"
        fi
        rm -rf --one-file-system "$path"
    done
}

stop_pods() {
    systemctl -q is-active kubepods.slice || return 0
    systemctl kill -s TERM kubepods.slice || true
    timeout 3 systemctl stop kubepods.slice && return
    systemctl kill -s KILL kubepods.slice || true
    systemctl stop kubepods.slice 2>/dev/null || ! systemctl -q is-active kubepods.slice
}

# The kubelet adds these chains wherever it finds iptables. $1 is the nftables family, and $2 its iptables command.
delete_kubelet_chains() {
    for table in filter nat mangle; do
        "$2" -w -t $table -S KUBE-KUBELET-CANARY >/dev/null || continue
        for chain in INPUT OUTPUT; do "$2" -w -t $table -D $chain -j KUBE-FIREWALL || true; done
        for chain in KUBE-FIREWALL KUBE-IPTABLES-HINT KUBE-KUBELET-CANARY; do
            "$2" -w -t $table -F $chain || continue
            "$2" -w -t $table -X $chain || true
        done
        # iptables creates a table on first use, and never deletes it. Delete the table only if it has no rules and accepts all packets.
        rules=$(nft list table "$1" $table) || continue
        echo "$rules" | grep -Eqv '^[[:space:]]*(table .*|chain (INPUT|OUTPUT) [{]|type .* policy accept;|[}])?$' ||
            nft delete table "$1" $table || true
    done 2>/dev/null
}

if is_claimed_unit containerd.service && systemctl -q start containerd.service; then
    for namespace in $(ctr namespaces ls -q); do
        [ "$namespace" = k8s.io ] || [ -z "$(ctr -n "$namespace" containers ls -q)" ] ||
            fail "containerd has containers that kprov does not manage, in the namespace $namespace" "remove them, then run the command again"
    done
fi

# Stop the VIPs first so that they fail over, and the API server before etcd so that it can close its connections.
stop_units kprov-ingress-vip.service kprov-vip.service kube-scheduler.service kube-controller-manager.service kube-apiserver.service etcd.service
units=$(sed -En 's,^/etc/systemd/system/([^/]*[^@][.](service|timer))$,\1,p' "$claims_file" | sort -ru)
for unit in $units; do
    ! is_claimed_unit "$unit" || systemctl -q disable --no-reload --now "$unit"
done
if is_claimed_unit kubelet.service; then
    stop_pods
    if is_claimed_unit containerd.service; then
        # The shims outlive containerd itself.
        systemctl kill -s KILL containerd.service 2>/dev/null || true
        unmount_under /run/containerd
    fi
    for directory in "$KUBELET_DIR/pods" "$KUBELET_DIR/plugins"; do unmount_under "$directory"; done
    for namespace in /run/netns/cni-*; do
        [ ! -e "$namespace" ] || ip netns delete "${namespace##*/}"
    done
    (cd "$KUBELET_DIR" 2>/dev/null || exit 0 && delete_paths pods plugins plugins_registry device-plugins pod-resources pki checkpoints image_manager ./*_state)
    # The next cluster would use leftover Calico or Cilium configuration. A reboot removes their interfaces and rules.
    # An adopted node's configuration is its user's.
    [ -e "$RECORDS_DIR/taken-over" ] ||
        delete_paths /etc/cni/net.d/10-calico.conflist /etc/cni/net.d/calico-kubeconfig /var/lib/calico /etc/cni/net.d/05-cilium.conflist
    delete_paths /var/log/pods /var/log/containers /var/lib/cni /run/cni
    for table in 'ip kprov' 'ip6 kprov' 'ip kube-proxy' 'ip6 kube-proxy' 'ip cni_hostport' 'ip6 cni_hostport' \
        'inet kube-network-policies'; do
        nft "delete table $table" 2>/dev/null || true
    done
    delete_kubelet_chains ip iptables
    delete_kubelet_chains ip6 ip6tables
    for family in -4 -6; do ip $family route flush proto 107 || true; done
    for link in kprov0 cni0; do
        [ ! -e /sys/class/net/$link ] || ip link delete $link
    done
    swapon -a 2>/dev/null || true
fi
! is_claimed_unit containerd.service || delete_paths /run/containerd "$CONTAINERD_DIR"/io.containerd.* "$CONTAINERD_DIR/tmpmounts"
# The audit log of an adopted node may predate kprov.
! is_claimed_unit kube-apiserver.service || [ -e "$RECORDS_DIR/taken-over" ] || delete_paths /var/log/kubernetes/audit*.log
[ -z "$ETCD_DIR" ] || delete_paths "$ETCD_DIR/member" "$ETCD_DIR"/member.before-* "$ETCD_DIR/.restored"
[ -z "$BACKUP_DIR" ] || [ ! -x /opt/kprov/libexec/backup ] || /opt/kprov/libexec/backup list | xargs -r rm -f
[ ! -x /opt/kprov/libexec/firewall ] || /opt/kprov/libexec/firewall close || echo "kprov's firewall rules could not all be removed"

sort -ru "$claims_file" | while read -r path; do
    original=$RECORDS_DIR/original$path
    case $path in
    /proc/*) [ ! -e "$original" ] || cat "$original" >"$path" ;;
    */) rmdir "$path" 2>/dev/null || true ;;
    *)
        rm -rf "${path%/*}"/.kprov-*
        rm -f "$path"
        ! grep -qsxF "$path" "$RECORDS_DIR/taken-over" || continue
        if [ -e "$original" ] || [ -L "$original" ]; then cp -a "$original" "$path"; fi
        ;;
    esac
done
systemctl daemon-reload
# shellcheck disable=SC2086
[ -z "$units" ] || systemctl reset-failed $units 2>/dev/null || true
delete_paths /opt/kprov/bin /opt/kprov/libexec /run/kprov/kubectl
rmdir /opt/kprov /opt/containerd/bin /opt/containerd/lib /opt/containerd "$KUBELET_DIR" "$CONTAINERD_DIR" "$BACKUP_DIR" 2>/dev/null || true
# Delete the claims before the originals: another wipe would delete each claimed file that has no original.
sync -f /etc
delete_paths "$RECORDS_DIR/parts" "$RECORDS_DIR/good" "$claims_file" "$RECORDS_DIR/original" "$RECORDS_DIR/cluster.json" "$RECORDS_DIR"
