#!/bin/sh
# Creates backup archives, which contain an etcd snapshot, the cluster's keys and credentials, and the pod subnets.
#   print  writes an archive to standard output
#   keep   stores an archive, and deletes all but the newest $KEEP
#   pin    stores a pre-upgrade archive, which `keep` never deletes
#   list   prints the paths of the stored archives
#   copy   runs `backup.command` on the newest archive that `keep` stored
set -eu
umask 077
# shellcheck source=/dev/null
. /etc/kprov/backup.env
PATH=/opt/kprov/libexec:$PATH
# An adoption sets KPROV_PKI and KPROV_KUBERNETES, because its backup precedes kprov's API server.
pki=${KPROV_PKI:-/etc/kubernetes/pki}
export ETCDCTL_CACERT="$pki/etcd/ca.crt"
export ETCDCTL_CERT="$pki/apiserver-etcd-client.crt"
export ETCDCTL_KEY="$pki/apiserver-etcd-client.key"

# Archive names include the cluster ID and node, since $FOLDER may hold archives of other masters and clusters.
cluster_id=$(grep -Ehos '"(cluster_)?id":"[^"]*"' /var/lib/kprov/node.json /var/lib/kprov/cluster.json | head -n 1 | cut -d '"' -f 4)
name_prefix=${CLUSTER}_${cluster_id}_$NODE
PINNED_COUNT=3

# Prints the paths of this node's archives whose name ends in $1, newest first.
list_archives() {
    [ ! -d "$FOLDER" ] || find "$FOLDER/" -maxdepth 1 -name "${name_prefix}_*Z$1" | sort -r
}

# Prints the client URL of a healthy etcd member or, if quorum is lost, of any member that responds.
find_etcd_endpoint() {
    for subcommand in health status; do
        for address in $MEMBERS; do
            if etcdctl --endpoints "https://$address:2379" endpoint $subcommand >"$work_directory/log" 2>&1; then
                echo "https://$address:2379"
                return
            fi
        done
    done
    tail -n 2 "$work_directory/log" >&2
    echo "no etcd member answers" >&2
    return 1
}

# Checks that cluster.json has the digest of the record that kprov validated, and test-restores the snapshot.
verify_contents() {
    if [ "$(sha256sum <"$work_directory/cluster.json" | cut -d ' ' -f 1)" != "$(cat /etc/kubernetes/pki/cluster-record.sha256)" ] ||
        [ ! -s "$work_directory/peers" ]; then
        echo "/var/lib/kprov/cluster.json or /etc/kprov/peers is damaged; \`kprov deploy\` repairs it" >&2
        exit 1
    fi
    if ! etcdutl snapshot restore "$work_directory/etcd.db" --data-dir "$work_directory/restored" >"$work_directory/log" 2>&1; then
        tail -n 3 "$work_directory/log" >&2
        exit 1
    fi
    rm -rf "$work_directory/restored"
}

# Locks $FOLDER, and writes the archive's files to $work_directory, which is deleted on exit.
collect_contents() {
    mkdir -p "$FOLDER"
    exec 8<"$FOLDER"
    flock -w 3600 8
    work_directory=$FOLDER/.$name_prefix
    trap 'rm -rf "$work_directory"' EXIT
    trap 'exit 1' HUP INT PIPE TERM
    rm -rf "$work_directory"
    mkdir "$work_directory"
    endpoint=$(find_etcd_endpoint)
    # A full disk stops etcd, so require three times the database size plus 256 MiB.
    database_size=$(etcdctl --endpoints "$endpoint" endpoint status -w fields | sed -n 's/^"DBSize" : //p')
    if [ $(($(stat -f -c '%a * %S' "$FOLDER"))) -lt $((3 * database_size + 268435456)) ]; then
        echo "No space left in $FOLDER for a backup of $((database_size / 1048576 + 1)) MiB" >&2
        exit 1
    fi
    cp /var/lib/kprov/cluster.json "$work_directory"
    if ! etcdctl --endpoints "$endpoint" snapshot save "$work_directory/etcd.db" >"$work_directory/log" 2>&1; then
        tail -n 3 "$work_directory/log" >&2
        exit 1
    fi
    # A key rotation may have deleted a key that the snapshot needs, or begun to use one that the copy lacks.
    if [ "$(sha256sum </var/lib/kprov/cluster.json)" != "$(sha256sum <"$work_directory/cluster.json")" ]; then
        echo "the cluster's keys changed during the backup; take it again" >&2
        exit 1
    fi
    cp /etc/kprov/peers /etc/kprov/revocations.json "$work_directory"
    : >"$work_directory/kubeconfigs.jsonl"
    [ ! -e /var/lib/kprov/kubeconfigs.jsonl ] || cp /var/lib/kprov/kubeconfigs.jsonl "$work_directory"
    verify_contents
    version=${KPROV_KUBERNETES:-$(/usr/local/bin/kube-apiserver --version | grep -Eo '[0-9]+[.][0-9]+[.][0-9]+')}
    printf '{"format":1,"created":"%s","kubernetes":"%s"}\n' "$(date -u +%FT%TZ)" "$version" >"$work_directory/backup.json"
}

# Writes the archive to the path $1, or to standard output for `-`.
write_archive() {
    tar -C "$work_directory" -c -I 'gzip -1' -f "$1" backup.json cluster.json peers revocations.json kubeconfigs.jsonl etcd.db
}

# Stores an archive whose name ends in $1, and retains the newest $2 archives with that suffix.
store_archive() {
    collect_contents
    write_archive "$work_directory/archive"
    sync -d "$work_directory/archive"
    archive=$FOLDER/${name_prefix}_$(date -u +%Y%m%dT%H%M%SZ)$1
    mv "$work_directory/archive" "$archive"
    list_archives "$1" | tail -n "+$(($2 + 1))" | xargs rm -f
    echo "saved $archive"
}

case ${1-} in
print)
    collect_contents
    write_archive -
    ;;
keep) store_archive .tar.gz "$KEEP" ;;
pin) store_archive .pre-upgrade.tar.gz $PINNED_COUNT ;;
list) list_archives '*.tar.gz' ;;
copy) exec sh -e /etc/kprov/backup-copy "$(list_archives .tar.gz | head -n 1)" ;;
*) echo "usage: $0 print|keep|pin|list|copy" >&2 && exit 2 ;;
esac
