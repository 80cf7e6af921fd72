# shellcheck shell=bash
# Shared functions for the demo, test and benchmark scripts: error reporting and package installation.

die() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 1
}

require_root() {
  ((EUID == 0)) || die "container machines need root; run it with: sudo --preserve-env=PATH,HOME $0"
}

# install_packages PACKAGE...: installs each missing PACKAGE. Fails if apt would have to remove another package.
install_packages() {
  local package missing=()
  command -v apt-get >/dev/null || die "apt-get is missing; Debian or Ubuntu is required to install: $*"
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  apt-get -qq update
  DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends --no-remove "${missing[@]}" >/dev/null
}

# install_base_packages [PACKAGE...]: installs the packages needed to build kprov and run a lab, and each PACKAGE.
install_base_packages() {
  require_root
  install_packages build-essential ca-certificates curl debian-archive-keyring iproute2 jq mmdebstrap runc util-linux "$@"
  [[ ! -x $HOME/.cargo/bin/cargo ]] || PATH=$PATH:$HOME/.cargo/bin
  command -v cargo >/dev/null || die "cargo is missing; install Rust from https://rustup.rs"
}
