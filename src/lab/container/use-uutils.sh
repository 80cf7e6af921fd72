#!/bin/sh
# An mmdebstrap customize hook; $1 is the image's root. Debian installs rust-coreutils and sudo-rs outside
# PATH, so this diverts the binaries of GNU coreutils and sudo, and links the Rust ones at their paths.
set -eu
root=$1

# replace_binary PATH TARGET
replace_binary() {
    chroot "$root" dpkg-divert --quiet --local --no-rename --add "$1"
    ln -sfn "$2" "$root$1"
}

for path in $(chroot "$root" dpkg-query --listfiles coreutils | grep -E '^/usr/s?bin/'); do
    target=/usr/lib/cargo/bin/coreutils/${path##*/}
    if [ -L "$root$target" ]; then
        replace_binary "$path" "$target"
    fi
done
replace_binary /usr/bin/sudo /usr/lib/cargo/bin/sudo
replace_binary /usr/sbin/visudo /usr/lib/cargo/bin/visudo
