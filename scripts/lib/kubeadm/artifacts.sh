# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with the caller and `build_cached`
# Provides kubeadm's artifacts: the test bundle, plus images built from the binaries that kubeadm runs as pods.

declare -A binary_paths image_paths image_references

# load_bundle DIRECTORY: adds the bundle's files to `binary_paths`, `image_paths` and `image_references`.
load_bundle() {
  local component file sha256 tag
  while read -r component file sha256 tag; do
    if [[ -n $tag ]]; then
      image_paths[$component]=$1/blobs/sha256/$sha256 image_references[$component]=$tag
    else
      binary_paths[$file]=$1/blobs/sha256/$sha256
    fi
  done < <(jq -r '.artifacts[] | . as {$name, $image} | .files[] | "\($name) \(.name) \(.sha256) \($image // "")"' \
    "$1/bundle.json")
}

build_images() {
  local source_bundle_dir=$bundle_dir bundle_dir=$output_dir bookworm_root=$work_dir/bookworm/root component root version tag
  # shellcheck source=scripts/lib/bundle-format.sh
  source scripts/lib/bundle-format.sh
  mkdir -p "$bundle_dir/blobs/sha256"
  unpack_debian_package_with_libraries bookworm nftables
  unpack_debian_packages bookworm netbase
  for component in kube-apiserver kube-controller-manager kube-scheduler kube-proxy etcd; do
    root=$work_dir/images/$component
    install -D "${binary_paths[$component]}" "$root/usr/local/bin/$component"
    copy_libraries "$bookworm_root" "$root/usr/local/bin/$component" "$root"
    version=$(jq -r --arg name "$component" '.artifacts[] | select(.name == $name).version' "$source_bundle_dir/bundle.json")
    tag=v$version
    case $component in
    etcd) tag=$version-0 ;;
    kube-proxy)
      install -D "$bookworm_root/usr/sbin/nft" "$root/usr/sbin/nft"
      copy_libraries "$bookworm_root" "$root/usr/sbin/nft" "$root"
      # Without this file nft lists protocols by number, so a restarted kube-proxy deletes its own rules as unknown.
      install -D -m 644 "$bookworm_root/etc/protocols" "$root/etc/protocols"
      ;;
    esac
    add_image "$component" "$version" "registry.k8s.io/$component:$tag" '{}'
  done
  write_bundle_index "$kubernetes"
}

# Loads the artifacts for version $kubernetes, and reads them into the page cache.
load_kubeadm_artifacts() {
  local images
  load_bundle "$bundle_dir"
  images=$(build_cached "kubeadm-images-${bundle_dir##*/}" build_images)
  load_bundle "$images"
  binary_paths[kubeadm]=$bundle_dir/tools/kubeadm
  cat "${image_paths[@]}" "${binary_paths[kubeadm]}" >/dev/null
}
