# shellcheck shell=bash
# Provides qemu-system-x86_64 for test-vm. Requires setup.sh.

# install_qemu DIRECTORY: installs the package qemu-system-x86. If apt would have to remove a package for it, such
# as a qemu-utils from backports, unpacks it under DIRECTORY instead and writes the wrapper
# DIRECTORY/bin/qemu-system-x86_64. The caller adds DIRECTORY/bin to PATH.
install_qemu() {
  local directory=$1 archive library_directory
  [[ ! -x /usr/bin/qemu-system-x86_64 ]] || return 0
  apt-get -qq update
  if apt-get --simulate install --no-install-recommends --no-remove qemu-system-x86 >/dev/null 2>&1; then
    install_packages qemu-system-x86
    return
  fi

  echo "${0##*/}: qemu-system-x86 conflicts with an installed package; unpacking it in $directory" >&2
  mkdir -p "$directory"/{archives/partial,bin,root}
  apt-get -qq -o "Dir::Cache::archives=$directory/archives" -o APT::Sandbox::User=root -o Debug::NoLocking=true \
    install --download-only --no-install-recommends qemu-system-x86 >/dev/null
  for archive in "$directory"/archives/*.deb; do
    dpkg-deb -x "$archive" "$directory/root"
  done
  rm -r "$directory/archives"
  library_directory=lib/$(uname -m)-linux-gnu
  cat >"$directory/bin/qemu-system-x86_64" <<END
#!/bin/sh
root='$directory/root'
export LD_LIBRARY_PATH="\$root/usr/$library_directory:\$root/$library_directory"
export QEMU_MODULE_DIR="\$root/usr/$library_directory/qemu"
exec "\$root/usr/bin/qemu-system-x86_64" -L "\$root/usr/share/qemu" -L "\$root/usr/share/seabios" "\$@"
END
  chmod 755 "$directory/bin/qemu-system-x86_64"
}
