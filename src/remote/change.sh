# shellcheck shell=sh disable=SC2154
# Generations and uncommitted changes. $1 is a part's name throughout, and the caller holds its lock.
PENDING_DIR=$RECORDS_DIR/pending

# Saves the existing paths among the remaining arguments as the generation that a later change can roll back to.
save_generation() {
    generation=$RECORDS_DIR/good/$1
    shift
    for path; do
        shift
        if [ -e "$path" ] || [ -L "$path" ]; then set -- "$@" "$path"; fi
    done
    rm -rf "$generation.new"
    mkdir -p "$generation.new"
    [ $# = 0 ] || cp -a --parents "$@" "$generation.new"
    rm -rf "$generation"
    mv "$generation.new" "$generation"
}

# Atomically restores each remaining argument from the saved generation, and skips paths that it lacks.
restore_generation() {
    generation=$RECORDS_DIR/good/$1
    shift
    for path; do
        [ -e "$generation$path" ] || [ -L "$generation$path" ] || continue
        (claim_paths "$path")
        restore_file "$generation$path" "$path"
    done
}

# Flushes the saved copies of the remaining arguments to disk.
sync_generation() (
    generation=$RECORDS_DIR/good/$1
    shift
    for path; do
        shift
        if [ -f "$generation$path" ] && [ ! -L "$generation$path" ]; then set -- "$@" "$generation$path"; fi
    done
    sync -d "$generation" "$@"
)

# Makes sure that a previous generation is on disk. A part without a service has none between changes.
# Also stops the watchdog of an earlier uncommitted change.
prepare_change() {
    [ -d "$RECORDS_DIR/good/$1" ] || save_generation "$@"
    sync_generation "$@"
    mkdir -p "$PENDING_DIR"
    [ ! -e "$PENDING_DIR/$1.sh" ] || systemctl -q stop "kprov-rollback-$1-*.service"
    rm -f "$PENDING_DIR/$1.json" "/run/kprov/$1.rolled-back"
}

start_watchdog() {
    systemd-run -q --collect --unit "kprov-rollback-$1-$$" --description "Rolls back an abandoned change to $1" \
        sh "$PENDING_DIR/$1.sh" watch 9>&-
}

# Returns, holding the lock, once the unit $2 crash-loops or $3 seconds have passed; 0 is no deadline.
# Exits if the change is committed or replaced first. Ignores crashes in the first 30 s, which kprov handles itself.
wait_until_abandoned() {
    elapsed_seconds=0 previous_restart_count=0 restart_count=0
    exec 7<"$PENDING_DIR/$1.sh"
    while sleep 5; do
        is_current_change "$1" || exit 0
        elapsed_seconds=$((elapsed_seconds + 5))
        [ "$3" = 0 ] || [ $elapsed_seconds -lt "$3" ] || break
        [ -n "$2" ] || continue
        previous_restart_count=$restart_count
        restart_count=$(systemctl show --value -p NRestarts "$2") || true
        restart_count=${restart_count:-0}
        [ $elapsed_seconds -ge 30 ] || continue
        if systemctl -q is-failed "$2" || { [ "$restart_count" -ge 3 ] && [ "$restart_count" -gt "$previous_restart_count" ]; }; then break; fi
    done
    acquire_lock "$1"
    is_current_change "$1" || exit 0
}

# Succeeds if the part's rollback script is still the file that this watchdog opened on descriptor 7.
is_current_change() {
    # shellcheck disable=SC3013
    [ "$PENDING_DIR/$1.sh" -ef /proc/self/fd/7 ]
}

roll_back_change() {
    [ ! -e "$PENDING_DIR/$1.sh" ] || sh "$PENDING_DIR/$1.sh"
}

mark_rolled_back() {
    : >"/run/kprov/$1.rolled-back"
    end_change "$1"
}

require_not_rolled_back() {
    [ ! -e "/run/kprov/$1.rolled-back" ] ||
        fail "the node rolled $1 back before the change was committed" "run \`journalctl -u 'kprov-rollback-*'\` on the node to see why, then deploy again"
}

# Deletes the rollback script last, because its existence marks the change as pending.
end_change() {
    rm -f "$PENDING_DIR/$1.json" "$PENDING_DIR/$1.sh"
}
