#!/bin/sh
# An mmdebstrap setup hook for Debian unstable; $1 is the image's root.
set -eu
apt_dir=$1/etc/apt

# Pin systemd to Debian 13's version: systemd 258 and later do not boot on a host with cgroup v1.
sed 's/ unstable / trixie /' "$apt_dir/sources.list" >"$apt_dir/sources.list.d/trixie.list"
printf 'Package: src:systemd\nPin: release n=trixie\nPin-Priority: 990\n' >"$apt_dir/preferences.d/systemd"

# Unstable's index expires after a week, so a host that uses a snapshot of it turns that check off.
# mmdebstrap ignores the host's apt configuration, so copy this setting.
apt-config dump Acquire::Check-Valid-Until >"$apt_dir/apt.conf.d/50valid-until"
