# shellcheck shell=bash disable=SC2154 # the caller sets $work_dir, $debian_mirror_url and $arch
# Unpacks Debian and conda-forge packages under $work_dir, without installing them.

install_bundle_dependencies() {
  local missing=() sudo=()
  command -v apt-get >/dev/null || die "apt-get is missing; run this on Debian"
  command -v jq >/dev/null || missing+=(jq)
  command -v readelf >/dev/null || missing+=(binutils)
  [[ -e /usr/share/keyrings/debian-archive-keyring.gpg ]] || missing+=(debian-archive-keyring)
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get -qq update
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install \
    --no-install-recommends "${missing[@]}"
}

# Prints KPROV_DEBIAN_MIRROR if it is set, otherwise the URL of the Debian archive that this host's apt uses.
get_debian_mirror() {
  local mirror_url=${KPROV_DEBIAN_MIRROR:-}
  if [[ -z $mirror_url ]]; then
    # shellcheck disable=SC2016 # apt expands these fields
    mirror_url=$(apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' |
      awk '!url && $1 ~ /^(bookworm|trixie|forky|sid|(old|un)?stable|testing)$/ { url = $2 } END { print url }')
  fi
  [[ -n $mirror_url ]] || die "apt's sources have no Debian archive; set KPROV_DEBIAN_MIRROR to the URL of one"
  echo "$mirror_url"
}

# run_apt_get SUITE ARGUMENT...: runs apt-get with private state that has only SUITE and no installed packages.
run_apt_get() {
  local suite=$1 suite_dir=$work_dir/$1
  shift
  local options=(
    -qq -o "Dir::Etc::sourcelist=$suite_dir/sources.list" -o Dir::Etc::sourceparts=- -o Dir::Etc::preferences=-
    -o "Dir::Etc::preferencesparts=$suite_dir/none" -o "Dir::State=$suite_dir" -o "Dir::State::Lists=$suite_dir/lists"
    -o "Dir::State::status=$suite_dir/status" -o "Dir::Cache=$suite_dir" -o "Dir::Cache::archives=$suite_dir/debs"
    -o "APT::Sandbox::User=$(id -un)" -o APT::Default-Release= -o Acquire::Languages=none -o Acquire::Retries=3
  )
  if [[ ! -d $suite_dir ]]; then
    mkdir -p "$suite_dir"/{lists/partial,debs/partial,none,root}
    touch "$suite_dir/status"
    echo "deb [arch=$arch target=Packages signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
      "$debian_mirror_url $suite main" >"$suite_dir/sources.list"
    apt-get "${options[@]}" --error-on=any update
  fi
  (cd "$suite_dir/debs" && apt-get "${options[@]}" "$@")
}

# unpack_debian_packages SUITE PACKAGE...: downloads each PACKAGE and unpacks it into $work_dir/SUITE/root.
unpack_debian_packages() {
  local suite=$1 package
  shift
  run_apt_get "$suite" download "$@"
  for package; do
    dpkg-deb -x "$work_dir/$suite/debs/${package}_"*.deb "$work_dir/$suite/root"
  done
}

# unpack_debian_package_with_libraries SUITE PACKAGE: unpacks PACKAGE and the library packages that it depends on.
unpack_debian_package_with_libraries() {
  local file
  run_apt_get "$1" install --download-only --no-install-recommends "$2"
  for file in "$work_dir/$1/debs/"{"$2"_,lib,zlib}*.deb; do
    [[ ! -e $file ]] || dpkg-deb -x "$file" "$work_dir/$1/root"
  done
}

# get_debian_version SUITE PACKAGE: prints MAJOR.MINOR.PATCH, without Debian's epoch and suffixes.
get_debian_version() {
  dpkg-deb -f "$work_dir/$1/debs/$2_"*.deb Version | sed -E 's/^[0-9]+://; s/^([0-9]+\.[0-9]+\.[0-9]+).*/\1/'
}

# unpack_conda_packages SPEC...: unpacks the packages, without their dependencies, into $work_dir/conda.
unpack_conda_packages() {
  micromamba create --quiet --yes --no-deps --override-channels --channel conda-forge --prefix "$work_dir/conda" "$@" ||
    die "could not get $* from conda-forge; \`micromamba search kubernetes-server\` lists its versions"
}

get_conda_version() {
  jq -r .version "$work_dir/conda/conda-meta/$1"-[0-9]*.json
}

# install_stripped SOURCE TARGET TEST_ARGUMENT: installs SOURCE without its symbols. Keeps the symbols if
# `TARGET TEST_ARGUMENT` then fails, as it does for some binaries whose ELF headers conda has rewritten.
install_stripped() {
  mkdir -p "$(dirname "$2")"
  if ! { strip -o "$2" "$1" && "$2" "$3"; } >/dev/null 2>&1; then
    install "$1" "$2"
  fi
}

# copy_libraries SOURCE_ROOT BINARY TARGET_ROOT: copies the loader and shared libraries of BINARY, recursively.
copy_libraries() {
  local source_root=$1 binary=$2 target_root=$3 headers libraries name library_path target
  headers=$(readelf --program-headers --dynamic "$binary" 2>/dev/null)
  libraries=$(sed -nE 's/.*\(NEEDED\).*\[(.*)\]/\1/p; s/.*program interpreter: (.*)\]/\1/p' <<<"$headers")
  for name in $libraries; do
    library_path=$(find "$source_root"/{,usr/}lib/*-linux-gnu -maxdepth 1 -name "${name##*/}" -print -quit)
    [[ -n $library_path ]] || die "${binary##*/} needs $name, which is not in $source_root"
    target=$target_root${library_path#"$source_root"}
    [[ $name != /* ]] || target=$target_root$name
    if [[ ! -e $target ]]; then
      install -D "$library_path" "$target"
      copy_libraries "$source_root" "$target" "$target_root"
    fi
  done
}
