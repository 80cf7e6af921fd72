#!/bin/bash
# Connects stdin and stdout to TCP host $1, port $2, when sshd forbids forwarding. Prints `+` once connected.
exec 3<>"/dev/tcp/$1/$2" || exit 1
printf +
# Use dd: uutils' cat splices between the socket and sshd's pipe, which can block the whole SSH connection.
dd bs=64K status=none <&3 &
# Leave stdout and stderr open only in the background dd, so that the stream ends when that dd exits.
exec >/dev/null 2>&1
dd bs=64K status=none >&3 && kill %1
wait
