# shellcheck shell=sh
# Assertions that test-vm runs as root on a guest. The first argument is a function, and the others are its arguments.
set -eu

fail() {
  echo "$(hostname): $*" >&2
  exit 1
}

# assert_equal DESCRIPTION ACTUAL EXPECTED
assert_equal() {
  [ "$2" = "$3" ] || fail "$1 is '$2', expected '$3'"
}

# Prints the PID of this node's container of the DaemonSet in vm-probe.yaml.
get_probe_pid() {
  pgrep --oldest --exact httpd || fail "the probe pod has no httpd process"
}

# assert_base_system DEBIAN_VERSION
assert_base_system() {
  assert_equal "the Debian version" "$(cut -d . -f 1 /etc/debian_version)" "$1"
  [ -e /sys/fs/cgroup/cgroup.controllers ] || fail "/sys/fs/cgroup is not cgroup v2"
  grep -q ^br_netfilter /proc/modules || fail "br_netfilter is not loaded as a module"
  grep -q swap /etc/fstab || fail "/etc/fstab has no swap entry"
  assert_equal "the number of active swap devices" "$(sed 1d /proc/swaps | wc -l)" 0
}

assert_apparmor_confines_pod() {
  assert_equal "AppArmor's parameter 'enabled'" "$(cat /sys/module/apparmor/parameters/enabled)" Y
  assert_equal "the state of apparmor.service" "$(systemctl is-active apparmor.service)" active
  pid=$(get_probe_pid)
  assert_equal "the AppArmor profile of the probe pod" "$(cat "/proc/$pid/attr/apparmor/current")" \
    "cri-containerd.apparmor.d (enforce)"
}

assert_selinux_enforcing() {
  assert_equal "the SELinux mode" "$(getenforce)" Enforcing
  assert_equal "the SELinux type of PID 1" "$(cut -d : -f 3 /proc/1/attr/current)" init_t
}

# NetworkManager must configure eth0, and must not have activated a profile of its own on the pod network's devices.
assert_network_manager_devices() {
  assert_equal "the state of NetworkManager.service" "$(systemctl is-active NetworkManager.service)" active
  ! systemctl --quiet is-active systemd-networkd.service || fail "systemd-networkd.service is active"
  nm-online --quiet --wait-for-startup --timeout 60 || fail "NetworkManager did not complete its startup in 60 s"
  assert_equal "NetworkManager's state of eth0" "$(nmcli -g GENERAL.STATE device show eth0)" "100 (connected)"
  for device in kprov0 cni0; do
    state=$(nmcli -g GENERAL.STATE device show "$device")
    case $state in
    "10 (unmanaged)" | "100 (connected (externally))") ;;
    *) fail "NetworkManager's state of $device is '$state', expected unmanaged or externally connected" ;;
    esac
  done
}

# wait_for_pod_traffic TIMEOUT_SECONDS POD_ADDRESS...: until this node's probe pod gets a response from each address.
wait_for_pod_traffic() {
  timeout=$1 start_time=$(date +%s) pid=$(get_probe_pid)
  shift
  for address; do
    until nsenter --target "$pid" --net curl -fs --max-time 3 -o /dev/null "http://$address:8080/"; do
      [ $(($(date +%s) - start_time)) -lt "$timeout" ] || fail "the probe pod cannot reach $address after $timeout s"
      sleep 1
    done
  done
}

# assert_recovery_after_network_manager_restart POD_ADDRESS...
assert_recovery_after_network_manager_restart() {
  expected_routes=$(list_pod_routes)
  [ -n "$expected_routes" ] || fail "there is no route to another node's pods before the restart"
  restart_time=$(date +%s) deadline=$((restart_time + 60))
  systemctl restart NetworkManager.service
  # NetworkManager may change routes until its startup is complete, so an earlier check would prove nothing.
  assert_network_manager_devices
  until [ "$(list_pod_routes)" = "$expected_routes" ]; do
    [ "$(date +%s)" -lt $deadline ] || fail "routes 60 s after the restart are '$(list_pod_routes)', expected '$expected_routes'"
    sleep 1
  done
  wait_for_pod_traffic $((deadline - $(date +%s))) "$@"
  elapsed_seconds=$(($(date +%s) - restart_time))
  [ $elapsed_seconds -le 60 ] || fail "pod traffic took $elapsed_seconds s to recover, expected at most 60 s"
  echo "$(hostname): pod routes and traffic confirmed $elapsed_seconds s after restarting NetworkManager"
}

# 107 is the protocol number of the built-in network's routes.
list_pod_routes() {
  ip route show proto 107
}

"$@"
