# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with bench
# Times applying 1,000 small ConfigMaps as one add-on to a single-node cluster, then applying them again unchanged.

contenders=(kprov kubectl)
OBJECT_COUNT=1000

write_manifest() {
  local number
  for ((number = 1; number <= OBJECT_COUNT; number++)); do
    printf -- '---\napiVersion: v1\nkind: ConfigMap\n'
    printf 'metadata: { name: many-%d, namespace: default }\ndata: { number: "%d" }\n' "$number" "$number"
  done >"$iteration_dir/many.yaml"
}

kubectl() {
  "$bundle_dir/tools/kubectl" --kubeconfig "$iteration_dir/kubeconfig" --cache-dir "$iteration_dir/kubectl" "$@"
}

apply_manifest() {
  if [[ $contender == kprov ]]; then
    deploy_with_kprov
  else
    # Validation would first download the API's schema.
    kubectl apply --server-side --validate=false -f "$iteration_dir/many.yaml"
  fi
}

assert_applied() {
  local actual_count
  actual_count=$(kubectl get configmaps --namespace default -o name | awk '/\/many-/ { count++ } END { print count + 0 }')
  ((actual_count == OBJECT_COUNT)) || die "the cluster has $actual_count of the $OBJECT_COUNT objects"
}

run_iteration() {
  add_nodes m 1 etcd master worker
  start_lab
  deploy_with_kprov
  "$kprov" kubeconfig "$lab" >"$iteration_dir/kubeconfig"
  write_manifest
  [[ $1 != kprov ]] || start_lab $'[[addons]]\nname = "many"\nmanifests = ["many.yaml"]'
  sleep_before_measuring
  time_command first apply_manifest
  assert_applied
  time_command second apply_manifest
  assert_applied
  [[ $1 != kprov ]] || warn_if_changed
}
