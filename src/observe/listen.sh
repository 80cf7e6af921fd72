# shellcheck shell=sh disable=SC2086,SC2154
# Listens on the cluster's service ports until stdin closes, and prints each UDP datagram received.
# TCP and UDP hold the `-l ADDRESS:PORT` flags for systemd-socket-activate.
exec 2>&1
listener_pids=
if [ -n "$TCP" ]; then
    timeout 60 systemd-socket-activate $TCP sleep 60 </dev/null &
    listener_pids=$!
fi
if [ -n "$UDP" ]; then
    timeout 60 systemd-socket-activate --datagram $UDP sh -c 'exec dd bs=64K status=none <&3' </dev/null &
    listener_pids="$listener_pids $!"
fi
timeout 60 cat >/dev/null
kill $listener_pids
wait
