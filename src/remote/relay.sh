# shellcheck shell=bash
# Serves staged files to other nodes until standard input closes, or is silent for 30 s.
# Arguments: ADDRESS:PORT, the parent of the temporary grant directory, and the cipher command.
# Prints systemd-socket-activate's first log line. Each input line is then an empty heartbeat or the grant
# `TOKEN KEY PATH...`, which is answered with `granted TOKEN` or `missing TOKEN`. A connection then gets one file:
# it requests `TOKEN.INDEX`, and the file is encrypted with `KEY.INDEX`.
exec 2>&1
address=$1 parent_directory=$2
shift 2

# Reads a request from the connection, and writes its file through the cipher command "$@".
serve_connection() {
    read -r -t 5 -n 36 request && [[ $request =~ ^[0-9a-f]{32}\.[0-9]{1,2}$ ]] || return
    # Only one connection can rename the grant, so a request works once.
    mv "$request" "$request.used" || return
    read -r key path <"$request.used"
    RELAY_KEY=$key exec "$@" -in "$path"
}

# Stores the grants of the token $1. The remaining arguments are its key and paths.
add_grant() {
    index=0
    for path in "${@:3}"; do
        [[ -e $path ]] || { echo "missing $1" && return; }
        echo "$2.$index $path" >"$1.$index" || return
        index=$((index + 1))
    done
    echo "granted $1"
}

hash "$1" || exit
# OpenSSL otherwise writes 4 KiB at a time, which triples the CPU time of a transfer.
! stdbuf -o 256K true 2>/dev/null || set -- stdbuf -o 256K "$@"
umask 077
grant_directory=$(mktemp -d "$parent_directory/kprov-relay.XXXXXX") || exit
trap 'kill %1; rm -rf "$grant_directory"' EXIT
cd "$grant_directory" || exit

# Job control gives the listener and its connections one process group, which `kill %1` ends. The parent-death
# signal ends the listener if this shell gets SIGKILL. Without --norc, bash reads .bashrc when stdin is a socket.
set -m
setpriv --pdeathsig TERM systemd-socket-activate --accept --inetd --listen "$address" \
    bash --norc -c "$(declare -f serve_connection); serve_connection \"\$@\"" kprov-relay "$@" </dev/null 2>&1 |
    { head -n 1 && exec cat >/dev/null; } &
set +m
# bash reports a dead job on stderr. Once the SSH session has closed, SIGPIPE would then prevent the cleanup.
trap '' PIPE

while read -r -t 30 -a words; do
    ((${#words[@]} == 0)) || add_grant "${words[@]}" || exit
done
