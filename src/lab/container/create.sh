#!/bin/sh
# Mounts a machine's root overlay, then runs the given command. Runs in the machine's directory and in a
# private mount namespace, so the host never sees the mount. Relative paths keep commas out of the options.
set -eu
mount -t overlay overlay -o lowerdir=image,upperdir=disk/upper,workdir=disk/work root
exec "$@"
