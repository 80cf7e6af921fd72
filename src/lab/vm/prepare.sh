#!/bin/sh
# Runs once in a stock cloud image, the only time it has a way out, to add what lab machines cannot fetch.
set -eu

missing=
for package in nftables iptables keepalived sudo iproute2 curl openssl ca-certificates kmod netbase procps; do
    dpkg -s "$package" >/dev/null 2>&1 || missing="$missing $package"
done
if [ -n "$missing" ]; then
    apt-get update
    # shellcheck disable=SC2086 # one word for each package
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $missing
    apt-get clean
fi
systemctl disable keepalived.service apt-daily.timer apt-daily-upgrade.timer

# Each machine gets an identity and a network of its own.
rm -f /etc/ssh/ssh_host_* /etc/netplan/50-cloud-init.yaml /var/lib/dbus/machine-id
: >/etc/machine-id

echo "kprov: image prepared" >/dev/console
