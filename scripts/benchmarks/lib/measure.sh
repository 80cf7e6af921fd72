# shellcheck shell=bash disable=SC2154 # bench sets $run_dir, $contender and the other globals
# Timing, the readiness checks that all contenders share, and result formatting.

# record_sample CASE SECONDS [MIB]
record_sample() {
  log_progress "  $1: $2 s${3:+, $3 MiB}"
  jq -nc --arg case "$1" --arg contender "$contender" --argjson seconds "$2" --argjson mib "${3:-null}" \
    '{$case, $contender, $seconds, $mib}' >>"$run_dir/samples"
}

start_timer() {
  # Flush the setup's writes now, so that a contender's time does not include them.
  sync --file-system "$iteration_dir"
  start_microseconds=${EPOCHREALTIME/./}
}

get_elapsed_seconds() {
  local milliseconds=$(((${EPOCHREALTIME/./} - start_microseconds) / 1000))
  printf '%d.%03d\n' $((milliseconds / 1000)) $((milliseconds % 1000))
}

# time_command CASE COMMAND...: records the time until COMMAND exits.
time_command() {
  start_timer
  "${@:2}"
  record_sample "$1" "$(get_elapsed_seconds)"
}

# time_until_ready OBSERVER COMMAND...: records `ready` when OBSERVER returns, and `exit` when COMMAND does.
time_until_ready() {
  local observer_pid
  start_timer
  { "$1" && get_elapsed_seconds >"$iteration_dir/ready"; } &
  observer_pid=$!
  "${@:2}"
  get_elapsed_seconds >"$iteration_dir/exit"
  wait "$observer_pid"
  record_sample ready "$(<"$iteration_dir/ready")"
  record_sample exit "$(<"$iteration_dir/exit")"
}

# A new cluster keeps using CPU for a while, which would slow the contender.
sleep_before_measuring() {
  sleep 10
}

# poll_on_node NODE FUNCTION ARGUMENT...: repeats FUNCTION on NODE until it succeeds. One shell on NODE does all
# the polling, because starting kubectl or an SSH session for each attempt would use much of a small host's CPU.
poll_on_node() {
  exec_in_machine "$1" bash -c "$(declare -f "$2")"'
    until "$@" 2>/dev/null; do
      ((SECONDS < 600)) || { echo "timed out after 600 s waiting for: $*" >&2; exit 1; }
      sleep 0.2
    done' poll "${@:2}"
}

# Queries the DNS Service for the `kubernetes` Service. The response must end with that Service's address, 10.96.0.1.
is_dns_ready() {
  local query='\0\1\1\0\0\1\0\0\0\0\0\0\x0akubernetes\7default\3svc\7cluster\5local\0\0\1\0\1'
  {
    # shellcheck disable=SC2059 # the escapes are the packet; dd sends it as one datagram
    printf "$query" | dd bs=512 iflag=fullblock >&5
    [[ $(timeout 0.2 dd bs=512 count=1 <&5 | od -An -v -tu1 -w512) =~ \ 10\ +96\ +0\ +1$ ]]
  } 5<>/dev/udp/10.96.0.10/53
}

# are_nodes_ready COUNT VERSION: a cordoned node does not count, as its status is "Ready,SchedulingDisabled".
are_nodes_ready() {
  if [[ ! -s /run/observer.pem ]]; then
    sed -nE 's/ *client-(certificate|key)-data: //p' /etc/kubernetes/admin.conf | base64 -d >/run/observer.pem
  fi
  (($(curl --silent --max-time 2 --cert /run/observer.pem --cacert /etc/kubernetes/pki/ca.crt \
    --resolve kubernetes:6443:127.0.0.1 --header 'Accept: application/json;as=Table;g=meta.k8s.io;v=v1' \
    'https://kubernetes:6443/api/v1/nodes?includeObject=None&pretty=false' |
    grep -oE "\"Ready\",\"[^\"]*\",\"[^\"]*\",\"v$2\"" | wc -l) == $1))
}

# are_api_servers_ready ADDRESS...
are_api_servers_ready() {
  for server_address; do
    curl --silent --fail --max-time 2 --output /dev/null --cacert /etc/kubernetes/pki/ca.crt \
      "https://$server_address:6443/readyz" || return
  done
}

wait_for_api_servers() {
  local master master_addresses=()
  for master in "${masters[@]}"; do master_addresses+=("${address[$master]}"); done
  poll_on_node m1 are_api_servers_ready "${master_addresses[@]}"
}

wait_for_nodes() {
  poll_on_node m1 are_nodes_ready $((${#masters[@]} + ${#workers[@]})) "$kubernetes"
}

# Checks DNS first, because that check is cheaper and puts no load on an API server that is starting.
wait_for_cluster() {
  poll_on_node w1 is_dns_ready && wait_for_nodes && wait_for_api_servers
}

# Prints the results as JSON. A contender's ratio is its median divided by kprov's. A case's ratio is the lowest
# among the other contenders, excluding `baselines`. The first case's fields are repeated at the top level.
summarize_samples() {
  jq -s --arg name "$benchmark_name" --argjson rounds "$ROUNDS" --arg baselines "${baselines[*]}" '
    def median: sort | (.[(length - 1) / 2 | floor] + .[length / 2 | floor]) / 2;
    def rounded: . * 1000 | round / 1000;
    def by(key; f): reduce .[] as $sample ({}; .[$sample | key] += [$sample]) | map_values(f);
    by(.case;
      by(.contender; {times: map(.seconds), median: (map(.seconds) | median | rounded)}
        + if .[0].mib then {mib: (map(.mib) | median)} else {} end
        + if .[0].sent_bytes then
          {sent_bytes: (map(.sent_bytes) | median), sent_copies: (map(.sent_copies) | median | rounded)}
        else {} end)
      | .kprov.median as $kprov
      | map_values(.ratio = if $kprov > 0 then .median / $kprov | rounded else null end)
      | {ratio: (delpaths([["kprov"], ($baselines | splits(" ") | [.])]) | map(.ratio) | min), contenders: .})
    | {$name, $rounds} + first(.[]) + {cases: .}' "$run_dir/samples"
}

format_table() {
  jq -r '["CASE", "CONTENDER", "MEDIAN S", "OVER KPROV", "PEAK MIB", "SENT MB", "TIMES"],
    (.cases | to_entries[] | .key as $case | .value.contenders | to_entries[]
      | [$case, .key, (.value | .median, .ratio // "-", .mib // "-", (.sent_bytes | if . then . / 1e5 | round / 10 else "-" end),
        (.times | map(tostring) | join(" ")))])
    | @tsv' | awk -F '\t' '{ printf "%-10s %-14s %9s %11s %9s %9s  %s\n", $1, $2, $3, $4, $5, $6, $7 }'
}
