# shellcheck shell=sh
# Functions for every script that changes a node. All variables are global, except in subshells.
set -eu
RECORDS_DIR=/var/lib/kprov

# Exits with the reason $1, the fix $2 and the optional error code $3.
fail() {
    printf 'kprov reason: %s\nkprov fix: %s\nkprov code: %s\n' "$1" "$2" "${3-}" >&2
    exit 1
}

create_state_directories() {
    if [ -d $RECORDS_DIR/parts ] && [ -d /run/kprov ]; then return; fi
    # shellcheck disable=SC2174
    mkdir -p -m 700 $RECORDS_DIR $RECORDS_DIR/parts /run/kprov
}

# Holds the lock named $1 on descriptor 9 until the script exits. A killed run may have left a script that holds it.
acquire_lock() {
    exec 9>"/run/kprov/$1.lock"
    flock -w 900 9 || fail "an earlier run is still working on $1" "wait for it to end, then deploy again"
}

# Fails if the node's records name a cluster ID other than $1. A killed run's script may have written them
# after the node was probed.
require_cluster_id() {
    for record in $RECORDS_DIR/cluster.json $RECORDS_DIR/node.json; do
        [ -e "$record" ] || continue
        # A damaged record names no cluster, and is replaced.
        ! grep -Eqs '"(cluster_)?id":"[^"]*"' "$record" || grep -q "\"$1\"" "$record" ||
            fail "the machine has joined another cluster since it was observed" "run the command again" cluster_mismatch
    done
}

# Creates each argument as an empty directory with mode 700, deleting whatever a crash or another user left there.
recreate_private_directories() {
    for directory; do
        [ -d "${directory%/*}/" ] || mkdir -p "${directory%/*}"
        if [ -e "$directory" ] || [ -L "$directory" ]; then rm -rf "$directory"; fi
    done
    mkdir -m 700 "$@"
}

# Atomically renames the root-only file $1.new to $1.
commit_record() {
    sync -d "$1.new"
    mv -f "$1.new" "$1"
    restore_selinux_labels "$1"
    # Only `sync -f` makes a rename durable on every kernel. A deploy rebuilds any record but the cluster's.
    if [ "$1" = $RECORDS_DIR/cluster.json ]; then sync -f "$1"; else sync -d "${1%/*}"; fi
}

# Adds ADDED_LINES to the root-only file $1, and deletes DELETED_LINES, duplicates and blank lines from it.
# shellcheck disable=SC2154
update_lines() (
    umask 077
    touch "$1"
    printf '\n%s\n' "$DELETED_LINES" >"$1.deleted"
    printf '%s\n' "$ADDED_LINES" | sort -u - "$1" | { grep -avxF -f "$1.deleted" || [ $? = 1 ]; } >"$1.new"
    rm "$1.deleted"
    commit_record "$1"
)

restore_selinux_labels() {
    [ ! -e /sys/fs/selinux/enforce ] || restorecon -R "$@" 9>&-
}

export_proxy_settings() {
    [ -e /etc/kprov/proxy.env ] || return 0
    set -a
    # shellcheck source=/dev/null
    . /etc/kprov/proxy.env
    set +a
}

install_packages() (
    acquire_lock packages
    export_proxy_settings
    if command -v apt-get >/dev/null; then
        export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
        apt() { apt-get -q -y -o DPkg::Lock::Timeout=600 --no-install-recommends --no-remove "$@"; }
        apt install "$@" || { apt update; apt install "$@"; }
    elif command -v dnf >/dev/null; then
        run_dnf() { dnf -q -y --setopt=install_weak_deps=False "$@"; }
        run_dnf install "$@" || run_dnf --refresh install "$@"
    elif command -v zypper >/dev/null; then
        # Status 106 means that zypper succeeded, but skipped a repository that it could not read.
        run_zypper() { ZYPP_LOCK_TIMEOUT=600 zypper -q -n "$@" || [ $? = 106 ]; }
        run_zypper install --no-recommends "$@" || { run_zypper refresh || true; run_zypper install --no-recommends "$@"; }
    else
        false
    fi </dev/null || fail "cannot install $*" "install the packages on the node manually, or correct its package sources"
)

# Loads the module $1, which creates the path $2. The package name includes the running kernel's version,
# because the unversioned package could install another kernel.
load_module() {
    if modprobe -q "$1" || [ -e "$2" ]; then return; fi
    if command -v dnf >/dev/null; then install_packages "kernel-modules-extra-$(uname -r)"; fi
    modprobe "$1" || fail "the kernel lacks $1" "install the kernel's extra modules, or boot a kernel that has it"
}

# Records in `made.v1` the paths that kprov is about to write and the parent directories that it must create,
# and saves any existing contents under `original`. A path that ends in a slash is a directory.
claim_paths() {
    existing_paths=' ' claimed_paths='' new_claims=''
    for path; do [ ! -e "$path" ] || existing_paths="$existing_paths$path "; done
    # Read `made.v1` after the existence test, because another part may be claiming the same file concurrently.
    [ ! -e $RECORDS_DIR/made.v1 ] || claimed_paths=" $(exec tr '\n' ' ' <$RECORDS_DIR/made.v1)"
    for path; do
        case $claimed_paths in *" $path "*) continue ;; esac
        case $existing_paths in *" $path "*)
            case $path in
            */) continue ;;
            /proc/*) mkdir -p "$RECORDS_DIR/original${path%/*}" && cat "$path" >"$RECORDS_DIR/original$path" ;;
            *) mkdir -p $RECORDS_DIR/original && cp -a --parents "$path" $RECORDS_DIR/original ;;
            esac
            ;;
        esac
        new_claims="$new_claims $path"
        while path=${path%/*} && [ ! -d "$path/" ]; do new_claims="$new_claims $path/"; done
    done
    # shellcheck disable=SC2086
    [ -z "$new_claims" ] || (flock 8 && printf '%s\n' $new_claims >>$RECORDS_DIR/made.v1) 8<$RECORDS_DIR
}

# Atomically replaces the path $2 with a copy of the file or symlink $1.
restore_file() {
    cp -a "$1" "${2%/*}/.restored.$$"
    [ -L "$1" ] || sync -d "${2%/*}/.restored.$$"
    mv -fT "${2%/*}/.restored.$$" "$2"
}

# Restores the original of each claimed path among the arguments, or deletes the path if it has none, and drops
# the claim. The original is deleted last, so that an interrupted release can run again.
release_paths() (
    flock 8
    for path; do
        grep -qxF "$path" $RECORDS_DIR/made.v1 || continue
        original=$RECORDS_DIR/original$path
        if [ -e "$original" ] || [ -L "$original" ]; then restore_file "$original" "$path"; else rm -f "$path"; fi
        { grep -vxF "$path" $RECORDS_DIR/made.v1 || true; } >$RECORDS_DIR/made.new
        mv $RECORDS_DIR/made.new $RECORDS_DIR/made.v1
        rm -f "$original"
    done
) 8<$RECORDS_DIR

# Copies the files named after the run ID $1 into `replaced/$1`. An existing copy is not overwritten.
back_up_files() {
    backup_directory=$RECORDS_DIR/replaced/$1
    shift
    mkdir -p "$backup_directory"
    for path; do
        [ -e "$backup_directory$path" ] || [ ! -e "$path" ] || cp -p --parents "$path" "$backup_directory"
        echo "kept the old $path in $backup_directory"
    done
}

compute_sha256() {
    # OpenSSL is several times faster than sha256sum on processors with SHA instructions.
    digest_line=$(openssl dgst -sha256 -r "$1" 2>/dev/null || sha256sum "$1")
    echo "${digest_line%% *}"
}

# Creates a directory inside $1 that is deleted on exit, and sets `temp_directory` to its path.
# Also deletes the temporary directories of scripts that are no longer running.
create_temp_directory() {
    temp_directory=$1/.part.$$
    for leftover in "$1"/.part.*; do [ ! -e "$leftover" ] || [ -d "/proc/${leftover##*.}" ] || rm -rf "$leftover"; done
    mkdir -p "$temp_directory"
    # shellcheck disable=SC2064
    trap "rm -rf '$temp_directory'; rmdir '$1' 2>/dev/null || true" EXIT
    trap 'exit 1' HUP PIPE TERM
}

# Moves the verified file $1 to $2, with the modification time $3, so that a later write is detectable.
install_verified_file() {
    touch -d "@$3" "$1"
    if [ "${2##*/}" = image.tar ]; then
        # The image may have been pulled with credentials.
        chmod 600 "$1"
    else
        chmod 755 "$1"
        sync -d "$1"
    fi
    mv -f "$1" "$2"
    restore_selinux_labels "$2"
}

# Downloads $URL, which must have the digest $2, into the directory $1. The remaining arguments after the
# modification time $3 name the binaries to install from it.
download_binaries() {
    directory=$1 digest=$2 mtime=$3
    shift 3
    export_proxy_settings
    create_temp_directory "$directory"
    # The URL goes through standard input, because it may contain credentials.
    # A slow download is aborted, so that kprov pushes the file instead.
    printf 'url = %s\n' "$URL" | curl -q -fsSL -K - --connect-timeout 4 --speed-limit 100000 --speed-time 15 --max-filesize 2G -o "$temp_directory/file"
    [ "$(compute_sha256 "$temp_directory/file")" = "$digest" ] || fail "got a file with the wrong digest" "check the mirror"
    if [ $# = 1 ] && [ "$(head -c 2 "$temp_directory/file" | od -An -tx1)" != " 1f 8b" ]; then
        install_verified_file "$temp_directory/file" "$directory/$1" "$mtime"
        return
    fi
    # Strip the directories from every archive path, to prevent path traversal.
    mkdir "$temp_directory/out"
    tar -x -f "$temp_directory/file" -C "$temp_directory/out" --no-same-owner --transform 's,.*/,,' --no-anchored "$@"
    for binary; do
        [ "$(stat -c %F "$temp_directory/out/$binary")" = "regular file" ]
        install_verified_file "$temp_directory/out/$binary" "$directory/$binary" "$mtime"
    done
}

# Pulls the image with the digest $2 and tags it $1. An empty `image.tar` in the directory $3 marks it as pulled.
# If $4 is true, only the registry's mirrors are contacted.
pull_image() {
    export_proxy_settings
    hosts_directory=/etc/containerd/certs.d
    if [ "$4" = true ]; then
        # The copy holds the mirrors' credentials, and mktemp gives its directory mode 700.
        hosts_directory=$(mktemp -d /run/kprov/hosts.XXXXXX)
        trap 'rm -rf "$hosts_directory"' EXIT
        trap 'exit 1' HUP PIPE TERM
        mkdir "$hosts_directory/_default"
        hosts_file=/etc/containerd/certs.d/${1%%/*}/hosts.toml
        [ -e "$hosts_file" ] || hosts_file=/etc/containerd/certs.d/_default/hosts.toml
        # Top-level keys apply to the registry itself, which containerd skips unless it has the pull capability.
        echo 'capabilities = ["push"]' | cat - "$hosts_file" >"$hosts_directory/_default/hosts.toml"
    fi
    name=${1%@*}
    case ${name##*/} in *:*) name=${name%:*} ;; esac
    # Kill the pull unless it starts within 40 polls (8 s), so that an unresponsive registry fails quickly.
    ctr -n k8s.io images pull --local --hosts-dir "$hosts_directory" "$name@sha256:$2" >/dev/null 9>&- &
    poll_count=0
    until ctr -n k8s.io content ls -q | grep -q "$2" || [ ! -d /proc/$! ] || grep -q zombie /proc/$!/status; do
        [ $((poll_count += 1)) -lt 40 ] || kill $!
        sleep 0.2
    done
    wait $!
    [ "$1" = "$name@sha256:$2" ] || ctr -n k8s.io images tag --local --force "$name@sha256:$2" "$1" >/dev/null
    ctr -n k8s.io images label "$1" io.cri-containerd.pinned=pinned >/dev/null
    mkdir -p "$3"
    : >"$3/image.tar"
}

# Imports the image archives, and skips the empty ones that `pull_image` leaves. The images are pinned against
# garbage collection, because an offline kubelet could not pull them again.
import_images() {
    # An adopted node may have containerd 1.7, whose import cannot set labels. IMAGES names the archives' images.
    if [ -L /usr/local/bin/ctr ]; then label=--label=io.cri-containerd.pinned=pinned; else label=; fi
    for archive; do [ -e "$archive" ] && [ ! -s "$archive" ] || echo "$archive"; done |
        xargs -r -n 1 -P 4 ctr -n k8s.io images import --local ${label:+"$label"} >/dev/null
    # shellcheck disable=SC2154
    [ -n "$label" ] || for image in $IMAGES; do ctr -n k8s.io images label "$image" io.cri-containerd.pinned=pinned >/dev/null; done
}

# Runs the command $2 unless the check $3 passes; $1 is the command's `because` text.
# Fails if the check still fails afterwards, because every deploy would then run the command again.
run_guarded_command() {
    ! sh -c "$3" >/dev/null 2>&1 </dev/null || return 0
    sh -ec "$2" </dev/null 9>&-
    sh -c "$3" >/dev/null </dev/null ||
        fail "the \`unless\` check still fails after running the command: $1" "change \`run\` or \`unless\` in the role, so that the check passes after the command"
}

# Enables the unit $1. The remaining arguments are the part's unit files. systemd loads new unit files on demand,
# so the slow `daemon-reload` runs only if its view of one of them is out of date.
enable_unit_with_lazy_reload() {
    systemctl -q --root=/ enable "$1"
    shift
    for path; do
        case $(systemctl show -p FragmentPath,UnitFileState,NeedDaemonReload "${path##*/}" || echo) in
        *=disabled* | *Reload=yes*) ;;
        *"FragmentPath=$path"*) continue ;;
        esac
        systemctl daemon-reload
        return
    done
}

# $1 is `start` or `restart`, and $2 the unit.
control_unit() {
    systemctl "$1" "$2" || {
        journalctl -u "$2" -n 12 -o cat --no-pager
        fail "$2 did not start" "run \`journalctl -u $2\` on the node, correct the cause, then deploy again" unhealthy
    }
}

# An interrupted run may have deleted the unit's file already.
disable_unit() {
    systemctl -q disable --now "$1" || ! systemctl -q is-active "$1"
}

# Succeeds if kprov installed the unit $1.
is_claimed_unit() {
    [ -e "/etc/systemd/system/$1" ] && grep -qx "/etc/systemd/system/$1" $RECORDS_DIR/made.v1
}

# Stops every rollback watchdog, which could restart a unit, and then the claimed units among the arguments, in order.
# The units in KILLED_UNITS get no time to shut down.
stop_units() {
    systemctl -q stop 'kprov-rollback-*.service'
    for unit; do
        is_claimed_unit "$unit" || continue
        case " ${KILLED_UNITS-} " in
        *" $unit "*) kill_unit "$unit" ;;
        *) systemctl stop "$unit" ;;
        esac
    done
}

# The stop job comes first, so that systemd does not restart the killed unit $1.
kill_unit() {
    systemctl stop --no-block "$1"
    systemctl kill -s KILL "$1" 2>/dev/null || true
    systemctl stop "$1"
    systemctl reset-failed "$1" 2>/dev/null || true
}

# Stops the units in the arguments and reboots, or starts them again if that fails. Ignores a lost connection,
# so that the units are never left stopped on a node that does not reboot.
stop_and_reboot() {
    trap '' HUP PIPE
    if stop_units "$@" && systemctl --no-block reboot; then return; fi
    for unit; do
        ! is_claimed_unit "$unit" || systemctl start "$unit"
    done
    fail "systemd refused to reboot" "run \`systemd-inhibit --list\` on the node, and end what blocks it"
}

# Runs the `rollout.gate` script at the path $1, and deletes it on exit.
run_gate() {
    chmod 700 "$1"
    # shellcheck disable=SC2064
    trap "rm -f '$1'" EXIT
    KUBECONFIG=/etc/kubernetes/admin.conf KUBECACHEDIR=/run/kprov/kubectl timeout 600 "$1"
}

# Deletes the staged versions $1_*, except those in the remaining arguments and those that a part record refers to.
prune_staged_versions() {
    prefix=$1
    shift
    for directory in "$prefix"_*; do
        case " $* " in *" $directory "*) ;; *) grep -qF "$directory/" $RECORDS_DIR/parts/*.json || rm -rf "$directory" ;; esac
    done
}
