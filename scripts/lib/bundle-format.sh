# shellcheck shell=bash disable=SC2154 # test-bundle sets $work_dir, $bundle_dir and $arch
# Writes binaries and images into $bundle_dir, in the format that docs/reference/artifacts.md describes.

# store_blob FILE DIR: moves FILE into DIR/blobs under its digest, and prints its digest and size as JSON.
store_blob() {
  local sha256 size
  sha256=$(sha256sum <"$1" | cut -d' ' -f1)
  size=$(stat -c %s "$1")
  chmod 644 "$1"
  mv "$1" "$2/blobs/sha256/$sha256"
  jq -nc --arg sha256 "$sha256" --argjson size "$size" '{$sha256, $size}'
}

# add_binaries COMPONENT VERSION BINARY...: stores each BINARY, and appends an entry to $work_dir/artifacts.
add_binaries() {
  local name=$1 version=$2 binary files digest
  shift 2
  files=$(for binary; do
    cp "$binary" "$work_dir/binary"
    store_blob "$work_dir/binary" "$bundle_dir" | jq -c --arg name "${binary##*/}" '{$name} + .'
  done)
  if (($# == 1)); then
    digest=$(jq -r .sha256 <<<"$files")
  else
    # These builds have no published archive, so hash the list of their digests instead.
    digest=$(sha256sum <<<"$files" | cut -d' ' -f1)
  fi
  jq -s --arg name "$name" --arg arch "$arch" --arg version "$version" --arg digest "$digest" \
    '{$name, $arch, $version, $digest, files: .}' <<<"$files" >>"$work_dir/artifacts"
}

# store_oci_blob FILE LAYOUT_DIR MEDIA_TYPE_SUFFIX: stores FILE in an OCI layout, and prints its OCI descriptor.
store_oci_blob() {
  store_blob "$1" "$2" | jq -c --arg type "application/vnd.oci.image.$3" '{mediaType: $type, digest: "sha256:\(.sha256)", size}'
}

create_reproducible_tar() {
  tar --create --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner "$@"
}

# add_image COMPONENT VERSION REFERENCE CONFIG: adds a one-layer image built from $work_dir/images/COMPONENT.
# CONFIG is the image's `config` object, written in jq.
add_image() {
  local name=$1 version=$2 image=$3 root=$work_dir/images/$1 layout=$work_dir/layout layer config manifest
  mkdir -p "$layout/blobs/sha256"
  install -d -m 1777 "$root/tmp"
  create_reproducible_tar -C "$root" -f "$work_dir/layer" .
  layer=$(store_oci_blob "$work_dir/layer" "$layout" layer.v1.tar)

  jq -n "$4" | jq -c --arg architecture "$arch" --argjson layer "$layer" '{
    $architecture, os: "linux", rootfs: {type: "layers", diff_ids: [$layer.digest]},
    config: (. + {Env: ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]})}' >"$work_dir/config"
  config=$(store_oci_blob "$work_dir/config" "$layout" config.v1+json)

  jq -nc --argjson config "$config" --argjson layer "$layer" '{schemaVersion: 2,
    mediaType: "application/vnd.oci.image.manifest.v1+json", $config, layers: [$layer]}' >"$work_dir/manifest"
  manifest=$(store_oci_blob "$work_dir/manifest" "$layout" manifest.v1+json)

  jq -c --arg image "$image" --arg architecture "$arch" '{schemaVersion: 2, manifests: [. + {
    platform: {$architecture, os: "linux"}, annotations: {"io.containerd.image.name": $image}}]}' \
    <<<"$manifest" >"$layout/index.json"
  echo '{"imageLayoutVersion":"1.0.0"}' >"$layout/oci-layout"
  create_reproducible_tar -C "$layout" -f "$work_dir/image.tar" oci-layout index.json blobs
  rm -r "$layout" "$root"

  store_blob "$work_dir/image.tar" "$bundle_dir" |
    jq --arg name "$name" --arg arch "$arch" --arg version "$version" --arg image "$image" \
      --argjson manifest "$manifest" '{$name, $arch, $version, digest: ($manifest.digest | ltrimstr("sha256:")),
        $image, files: [{name: "image.tar"} + .]}' >>"$work_dir/artifacts"
}

# write_bundle_index KUBERNETES_VERSION: writes bundle.json from the entries in $work_dir/artifacts.
write_bundle_index() {
  jq -s --arg kubernetes "$1" '{format: 1, $kubernetes, artifacts: .}' "$work_dir/artifacts" >"$bundle_dir/bundle.json"
}
