# shellcheck shell=sh disable=SC2154
# Holds this node's lock until no heartbeat has arrived on standard input for 30 s, or the input closes.
# Prints `held`, or `taken HOLDER` if another run still holds the lock after TIMEOUT_SECONDS.
umask 077
command -v flock >/dev/null || exit
exec 9>>/run/kprov.lock
if ! flock -w "$TIMEOUT_SECONDS" 9; then
    printf 'taken '
    cat /run/kprov.lock
    exit
fi
printf '%s\n' "$HOLDER" >/run/kprov.lock
echo held
while [ -n "$(timeout 30 head -c 1)" ]; do :; done
