# shellcheck shell=sh disable=SC2154
# Takes a kubeadm node's components over, and gives the node back. Each function may run again after a crash.

# Claims the arguments, and lists them as files that a wipe deletes in place of restoring them.
take_over_paths() {
    claim_paths "$@"
    printf '%s\n' "$@" >"$RECORDS_DIR/taken-over.new"
    commit_record "$RECORDS_DIR/taken-over"
    sync -f "$RECORDS_DIR"
}

# Deletes the manifest $2, and waits until its pod has released the port $3 to the unit $1.
retire_static_pod() {
    if [ -e "$2" ]; then
        claim_paths "$2"
        sync -f "$RECORDS_DIR"
        ! systemctl -q is-active "$1" || systemctl stop "$1"
        rm "$2"
    fi
    ! systemctl -q is-active "$1" || return 0
    listener=$(printf ':%04X [0]*:0000 0A ' "$3")
    deadline=$(($(date +%s) + 90))
    while grep -qs "$listener" /proc/net/tcp /proc/net/tcp6; do
        [ "$(date +%s)" -lt $deadline ] ||
            fail "the pod of $2 still listens on port $3" "run \`journalctl -u kubelet\` on the node to see why" unhealthy
        sleep 0.1
    done
}

# Masks the drop-ins of the unit $1 with the files in the remaining arguments. A package cannot replace those.
retire_unit() {
    unit=$1
    shift
    for path; do
        (claim_paths "$path")
        mkdir -p "${path%/*}"
        rm -f "$path"
        echo "# Masks a drop-in that would replace the command line of kprov's unit." >"$path"
    done
    # The link that starts the unit at boot may point to the packaged file.
    systemctl -q disable "$unit"
}

# Restores every file that kprov replaced, deletes the rest, and enables the timers in the arguments. Deletes the
# cluster record last, so that an interrupted undo still has the cluster's keys.
release_node() {
    for timer; do systemctl -q enable --now "$timer"; done
    touch "$RECORDS_DIR/made.v1"
    systemctl -q stop 'kprov-rollback-*.service'
    sed -En 's,^/etc/systemd/system/(kprov-[^/]*[.]timer)$,\1,p' "$RECORDS_DIR/made.v1" | while read -r timer; do
        disable_unit "$timer"
    done
    [ ! -x /opt/kprov/libexec/firewall ] || /opt/kprov/libexec/firewall close
    # Kernel settings stay, because kubeadm's components need them too.
    # shellcheck disable=SC2046
    release_paths $(grep -v -e '^/proc/' -e '/$' "$RECORDS_DIR/made.v1" | sort -u)
    rm -rf /opt/kprov/bin /opt/kprov/libexec /run/kprov/kubectl
    grep '/$' "$RECORDS_DIR/made.v1" | sort -ru | xargs -r rmdir 2>/dev/null || true
    rmdir /opt/kprov 2>/dev/null || true
    systemctl daemon-reload
    systemctl reset-failed 'kprov-*' 'kube-*' etcd.service 2>/dev/null || true
    sync -f /etc
    rm -rf "$RECORDS_DIR/parts" "$RECORDS_DIR/adoption.json"
    find "$RECORDS_DIR" -mindepth 1 -maxdepth 1 ! -name cluster.json -exec rm -rf {} +
    rm -rf "$RECORDS_DIR"
}
