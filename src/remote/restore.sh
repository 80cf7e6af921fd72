# shellcheck shell=sh disable=SC2154
# The steps of a restore. DATA_DIR is etcd's data directory, and is an empty string on a master without etcd.
acquire_lock etcd

# Restores the snapshot on standard input to DATA_DIR/.restored. All files stay inside DATA_DIR, which may be a
# separate filesystem. Arguments: the path of etcdutl, member name, peer URL, initial cluster and revision bump.
unpack_snapshot() {
    claim_paths "$DATA_DIR/"
    install -d -m 700 "$DATA_DIR"
    rm -rf "$DATA_DIR/.restored" "$DATA_DIR/.snapshot"
    trap 'rm -f "$DATA_DIR/.snapshot"' EXIT
    cat >"$DATA_DIR/.snapshot"
    # The revision jumps past any that a client has seen, so that every watcher lists again.
    # A new token keeps a member that missed the restore from joining with its old data.
    "$1" snapshot restore "$DATA_DIR/.snapshot" --data-dir "$DATA_DIR/.restored" --name "$2" --initial-advertise-peer-urls "$3" \
        --initial-cluster "$4" --initial-cluster-token "$RUN_ID" --bump-revision "$5" --mark-compacted
}

# Flags the node as part of a restore, and stops the units in the arguments.
halt_for_restore() {
    touch "$RECORDS_DIR/restoring"
    sync -f "$RECORDS_DIR"
    stop_units "$@"
}

# Renames the live data, moves the restored data into its place, and clears the restore flag.
swap_restored_data() {
    if [ -n "$DATA_DIR" ] && [ -d "$DATA_DIR/.restored/member" ]; then
        if [ -d "$DATA_DIR/member" ]; then
            mv -T "$DATA_DIR/member" "$DATA_DIR/member.before-$RUN_ID"
            echo "the old data is in $DATA_DIR/member.before-$RUN_ID"
        fi
        mv -T "$DATA_DIR/.restored/member" "$DATA_DIR/member"
        rmdir "$DATA_DIR/.restored"
        sync -f "$DATA_DIR"
    fi
    rm -f "$RECORDS_DIR/restoring"
}
