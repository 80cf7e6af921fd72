#!/bin/sh
# `open` adds ufw or firewalld rules that allow the cluster's nodes, its pods and API clients. `close` removes them.
# The script removes only rules that it added, which it records in $ADDED_RULES_FILE.
set -eu
# shellcheck source=/dev/null
. /etc/kprov/firewall.env
ADDED_RULES_FILE=/var/lib/kprov/firewall.v1

# Prints each rule as the command that adds it.
list_desired_rules() {
    if command -v ufw >/dev/null; then
        for source in $NODES $PODS; do echo "ufw allow from $source"; done
        for port in $PORTS; do echo "ufw allow $port"; done
        for source in $PODS; do printf 'ufw route allow %s %s\n' from "$source" to "$source"; done
    fi
    if systemctl -q is-active firewalld.service; then
        for scope in '' ' --permanent'; do
            for source in $NODES $PODS; do echo "firewall-cmd$scope --zone=trusted --add-source=$source"; done
            for port in $PORTS; do echo "firewall-cmd$scope --add-port=$port"; done
        done
    fi
}

rules=$([ "$1" = close ] || list_desired_rules)
touch $ADDED_RULES_FILE
while read -r rule; do
    [ -n "$rule" ] || continue
    # ufw would replace an existing rule that differs only in its action, logging or comment.
    if [ "${rule%% *}" = ufw ] && existing_rule=$(ufw show added | sed "s/ log\(-all\)\?//; s/ comment '.*//" | grep -Ex "$(echo "${rule%/32}" | sed 's/allow/[a-z]+/')"); then
        [ "$existing_rule" != "${rule%/32}" ] || continue
        echo "your rule '$existing_rule' conflicts with '$rule'" >&2 && exit 1
    fi
    output=$($rule 2>&1 </dev/null) || { echo "$rule: $output" >&2 && exit 1; }
    case $output in *Skipping* | *ALREADY*) ;; *) echo "$rule" | tee -a $ADDED_RULES_FILE ;; esac
done <<END
$rules
END
# Remove the recorded rules that are no longer desired.
grep -vxF -e "$rules" $ADDED_RULES_FILE | sed 's/allow/delete allow/; s/--add-/--remove-/' | sh -e
grep -xF -e "$rules" $ADDED_RULES_FILE >$ADDED_RULES_FILE.new || true
mv $ADDED_RULES_FILE.new $ADDED_RULES_FILE
