# shellcheck shell=sh
# Functions that run helm on a master. The chart, the values and an uploaded helm are in unlinked files, so that
# nothing remains on the node even after a kill.
set -e
umask 077
export KUBECONFIG=/etc/kubernetes/admin.conf KUBECACHEDIR=/run/kprov/kubectl HOME=/run/kprov/helm
helm=helm

# Opens file descriptor 3 for the chart and 4 for the values.
open_chart_files() {
  chart_file=$(mktemp -p /run)
  values_file=$(mktemp -p /run)
  exec 3<>"$chart_file" 4<>"$values_file"
  rm "$chart_file" "$values_file"
}

# receive_helm SHA256: uses the binary on standard input in place of an installed one. /run is often noexec.
receive_helm() {
  helm_file=$(mktemp -p /usr/local/bin)
  chmod 700 "$helm_file"
  # shellcheck disable=SC2094 # The file cannot be executed while a descriptor has it open for writing.
  exec 5<"$helm_file" 6>"$helm_file"
  rm "$helm_file"
  cat >&6
  exec 6>&-
  helm=/proc/self/fd/5
  [ "$(sha256sum <$helm | cut -c -64)" = "$1" ] || { echo "the uploaded helm does not match its digest" >&2 && exit 1; }
}

# render_chart KUBERNETES_VERSION ARGUMENT...: prints the chart's CRDs, objects and hooks.
# Without `--take-ownership`, Helm would reject an existing CRD as an object of another release.
render_chart() {
  kubernetes_version=$1
  shift
  set -- template --include-crds --skip-tests --take-ownership --values /proc/self/fd/4 "$@" /proc/self/fd/3
  exec 7>&1
  errors=$("$helm" "$@" --dry-run=server 2>&1 >&7) && return
  case $errors in
  # Helm consults the server only if the server has all of the chart's kinds.
  *"no matches for kind"*) "$helm" "$@" --kube-version "$kubernetes_version" ;;
  *) printf '%s\n' "$errors" >&2 && exit 1 ;;
  esac
}

# Creates the plugin `kprov`, a post-renderer that applies the kustomization that is then written to $plugin.
create_post_renderer() {
  HELM_PLUGINS=$(mktemp -d -p /run)
  export HELM_PLUGINS
  plugin=$HELM_PLUGINS/kprov
  # Helm discards a plugin's error output.
  trap 'cat "$plugin/errors" >&2; rm -r "$HELM_PLUGINS"' EXIT
  trap 'exit 1' HUP PIPE TERM
  mkdir "$plugin"
  touch "$plugin/errors"
  # `annotate` changes nothing but removes duplicate keys, which Helm accepts and Kustomize does not.
  cat >"$plugin/run.sh" <<END
set -e
cd $plugin
exec 2>errors
trap 'rm rendered.yaml' EXIT
kubectl annotate --local --filename - --output yaml kprov/none- >rendered.yaml
kubectl kustomize
END
  cat >"$plugin/plugin.yaml" <<END
{ apiVersion: v1, name: kprov, version: 1.0.0, type: postrenderer/v1, runtime: subprocess,
  runtimeConfig: { platformCommand: [{ command: sh, args: [$plugin/run.sh] }] } }
END
}

# install_chart SECONDS ARGUMENT...: Helm's own timeout applies to each hook, so `timeout` bounds their sum.
# The notes are hidden because they may contain a password.
install_chart() {
  seconds=$1
  shift
  timeout -k 5 "$seconds" helm upgrade --install --create-namespace --reset-values --force-conflicts --skip-crds \
    --hide-notes --timeout "${seconds}s" --values /proc/self/fd/4 "$@" /proc/self/fd/3
}

# uninstall_chart SECONDS ARGUMENT...
uninstall_chart() {
  seconds=$1
  shift
  timeout -k 5 "$seconds" helm uninstall --ignore-not-found --timeout "${seconds}s" "$@"
}
