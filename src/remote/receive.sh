# shellcheck shell=sh disable=SC2154
# Receives an artifact's files from kprov or from another node's relay. The caller has run `create_temp_directory`.

require_commands() {
    for name; do
        command -v "$name" >/dev/null || fail "the node has no \`$name\`" "install \`$name\` on the node" missing_command
    done
}

# Receives files into the directory $2, with the modification time $3. The remaining arguments are the name, size
# and digest of each file. The function $1 prints one file, given its size and its index.
receive_files() {
    read_function=$1 directory=$2 mtime=$3 file_index=0
    shift 3
    while [ $# != 0 ]; do
        $read_function "$2" $file_index >"$temp_directory/file"
        [ "$(compute_sha256 "$temp_directory/file")" = "$3" ] || fail "$1 arrived with the wrong digest" "deploy again; if it comes from a bundle, make the bundle again" digest_mismatch
        install_verified_file "$temp_directory/file" "$directory/$1" "$mtime"
        file_index=$((file_index + 1))
        shift 3
    done
}

read_stdin() {
    dd bs=256K count="$1" iflag=count_bytes,fullblock status=none
}

receive_uploaded_files() {
    receive_files read_stdin "$@"
}

receive_compressed_files() {
    require_commands gzip
    gzip -d | receive_uploaded_files "$@"
}

# Receives from the relay at $RELAY_HOST and $RELAY_PORT, with $RELAY_TOKEN and $RELAY_KEY.
receive_relayed_files() {
    require_commands bash openssl
    export RELAY_HOST RELAY_PORT
    # bash has no connect timeout, so a separate connection tests the port.
    # shellcheck disable=SC2016
    timeout 3 bash --norc -c ': <>"/dev/tcp/$RELAY_HOST/$RELAY_PORT"' 2>/dev/null ||
        fail_relay "cannot connect to $RELAY_HOST:$RELAY_PORT"
    # As in `relay.sh`, large buffers save most of the CPU time.
    ! stdbuf -o 256K true 2>/dev/null || CIPHER_COMMAND="stdbuf -i 256K -o 256K $CIPHER_COMMAND"
    receive_files read_relay "$@"
}

fail_relay() {
    fail "$1" "allow TCP port $RELAY_PORT between the nodes" unreachable
}

# Prints the relay's file with the size $1 and the index $2, decrypted with $CIPHER_COMMAND. The file size limit
# keeps a faulty relay from filling the disk.
read_relay() {
    # shellcheck disable=SC2016,SC2086
    RELAY_REQUEST=$RELAY_TOKEN.$2 RELAY_KEY=$RELAY_KEY.$2 MAX_KIB=$(($1 / 1024 + 1)) bash --norc -c \
        'ulimit -c 0 -f "$MAX_KIB" && exec <>"/dev/tcp/$RELAY_HOST/$RELAY_PORT" && echo "$RELAY_REQUEST" >&0 && exec "$@"' \
        kprov-relay $CIPHER_COMMAND &
    reader_pid=$! reader_status=0
    kill_when_stalled $reader_pid &
    wait $reader_pid || reader_status=$?
    kill $! 2>/dev/null || true
    [ $reader_status = 0 ] || fail_relay "the transfer from $RELAY_HOST:$RELAY_PORT stalled or was reset"
}

# Kills the process $1 once the file that is being received has not changed for $STALL_SECONDS.
kill_when_stalled() {
    exec >/dev/null 2>&1
    previous_state=
    while sleep "$STALL_SECONDS"; do
        state=$(stat -c '%i %s' "$temp_directory/file" || echo absent)
        [ "$state" != "$previous_state" ] || break
        previous_state=$state
    done
    kill "$1"
}
