# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with bench and kubeadm.sh
# Puts the contenders behind one 50 Mbit/s uplink, and counts the bytes that they send. Source it after kubeadm.sh.

contenders=(kprov kubeadm-tuned)

# Compresses the bundle's files and kubeadm's, each under its original base name.
compress_artifacts() {
  local path
  for path in "${binary_paths[@]}" "${image_paths[@]}"; do
    gzip -6 <"$path" >"$output_dir/${path##*/}"
  done
}

prepare_benchmark() {
  install_packages nftables
  prepare_kubeadm
  compressed_dir=$(build_cached "compressed-${bundle_dir##*/}" compress_artifacts)
  cat "$compressed_dir"/* >/dev/null
}

# Moves kprov and ssh behind the uplink, and makes kubeadm send the compressed files.
create_uplink() {
  attach_client_to_switch
  run_in_client_namespace tc qdisc add dev near root tbf rate 50mbit burst 128kb latency 50ms
  upload_dir=$compressed_dir
}

# get_copy_bytes COMPONENT...: prints the size of one compressed copy of the bundle's COMPONENTs.
get_copy_bytes() {
  jq -r '.artifacts[] | select(.name | IN($ARGS.positional[])) | .files[].sha256' "$bundle_dir/bundle.json" --args "$@" |
    (cd "$compressed_dir" && xargs stat -c %s) | jq -s add
}

# record_sent_bytes COMPONENT...: adds to the iteration's samples the bytes that have crossed the uplink, headers
# included, and their ratio to one compressed copy of the COMPONENTs.
record_sent_bytes() {
  local sent_bytes copy_bytes
  sent_bytes=$(run_in_client_namespace tc -s -j qdisc show dev near | jq '.[0].bytes')
  copy_bytes=$(get_copy_bytes "$@")
  log_progress "  sent: $sent_bytes bytes; one compressed copy is $copy_bytes"
  jq -c --arg contender "$contender" --argjson sent_bytes "$sent_bytes" --argjson copy_bytes "$copy_bytes" \
    'if .contender == $contender then {$sent_bytes, sent_copies: ($sent_bytes / $copy_bytes)} + . else . end' \
    "$run_dir/samples" >"$run_dir/samples.new"
  mv "$run_dir/samples.new" "$run_dir/samples"
}

WORKER_COMPONENTS=(containerd runc cni kubelet kube-proxy pause haproxy coredns busybox)
MASTER_COMPONENTS=(etcd kube-apiserver kube-controller-manager kube-scheduler kubectl)
