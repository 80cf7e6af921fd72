#!/bin/sh
# PID 1 of a container machine. Protects the host's kernel settings, then execs systemd. runc rejects mounts
# inside /proc, so this script creates them.
set -eu

override_dir=/dev/.lab
mkdir "$override_dir"

# Bind-mounts a regular file with the contents of stdin over the /proc file $1.
override_proc_file() {
    cat >"$override_dir/${1##*/}"
    mount --bind "$override_dir/${1##*/}" "$1"
}

# A new network namespace inherits the host's ip_forward, but a fresh machine has it disabled.
echo 0 >/proc/sys/net/ipv4/ip_forward

# Make /proc/sys read-only, except for /proc/sys/net, which is per namespace.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys

# The kubelet fails unless it can write these sysctls.
for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    echo 0 | override_proc_file "/proc/sys/$setting"
done

printf 'Filename\tType\tSize\tUsed\tPriority\n' | override_proc_file /proc/swaps
override_proc_file /proc/sys/kernel/random/boot_id </proc/sys/kernel/random/uuid

mount --make-rshared /
exec /sbin/init
