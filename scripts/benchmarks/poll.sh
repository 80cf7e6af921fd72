# shellcheck shell=bash disable=SC2034,SC2154 # shares its variables with bench
# Times the agent under 200 polling clients. `kprov` also has 50 clients that never read, and `alone` has none.
#
#   p99     the time to fetch the whole result of a running 1,000-node run, whose journal is simulated
#   deploy  a real two-node deploy by the agent, polled in the same way. A ratio of 1 means no slower

contenders=(kprov alone)

prepare_benchmark() {
  install_packages python3 wrk
}

start_agent() {
  "$kprov" agent --dir "$iteration_dir/clusters" --listen 127.0.0.1:0 --json >"$iteration_dir/agent.json" &
  retry test -s "$iteration_dir/agent.json"
  url=$(jq -r .url "$iteration_dir/agent.json")
  token=$(<"$iteration_dir/clusters/.agent/token")
}

call_api() {
  curl --silent --show-error --fail --noproxy '*' --header "Authorization: Bearer $token" "$url$1" "${@:2}"
}

# run_polling_clients RUN_ID: runs until SIGINT. Each client sends about four requests a second, without an ETag.
run_polling_clients() {
  cat >"$iteration_dir/wrk.lua" <<'END'
function delay() return math.random(100, 400) end
function done(summary, latency)
  local errors = summary.errors
  local failure_count = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(string.format("result %.4f %d %d", latency:percentile(99) / 1e6, summary.requests, failure_count))
end
END
  exec wrk --threads 1 --connections 200 --duration 1h --timeout 20 --script "$iteration_dir/wrk.lua" \
    --header "Authorization: Bearer $token" "$url/v1/runs/$1"
}

# run_stalled_clients RUN_ID: 25 clients request the events and 25 request the result repeatedly. None reads a response.
run_stalled_clients() {
  [[ $contender == kprov ]] || return 0
  exec python3 - "${url##*:}" "$1" "$token" <<'END'
import signal, socket, sys
port, run, token = sys.argv[1:]
clients = []
for path in ["/events", ""] * 25:
    clients.append(client := socket.socket())
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", int(port)))
    client.sendall(f"GET /v1/runs/{run}{path} HTTP/1.1\r\nHost: agent\r\nAuthorization: Bearer {token}\r\n\r\n".encode() * 100)
signal.pause()
END
}

# run_under_load RUN_ID COMMAND...: runs COMMAND while the clients run. Writes wrk's output to $iteration_dir/wrk.out.
run_under_load() {
  local stalled_pid polling_pid
  run_stalled_clients "$1" &
  stalled_pid=$!
  run_polling_clients "$1" >"$iteration_dir/wrk.out" &
  polling_pid=$!
  "${@:2}"
  kill -INT "$polling_pid"
  wait "$polling_pid"
  kill "$stalled_pid" 2>/dev/null || [[ $contender == alone ]]
}

wait_for_success() {
  call_api "/v1/runs/$1/events" >/dev/null
  call_api "/v1/runs/$1" | jq -e '.status == "successful"'
}

run_p99_case() {
  local id seconds request_count failure_count
  read -r id < <(python3 tests/support/simulated_run.py "$XDG_STATE_HOME" 1000 30)
  call_api "/v1/runs/$id" | jq -e '.status == "running"'
  run_under_load "$id" wait_for_success "$id"
  read -r _ seconds request_count failure_count < <(grep ^result "$iteration_dir/wrk.out")
  ((failure_count == 0)) || die "$failure_count of $request_count requests failed"
  log_progress "  $request_count responses"
  record_sample p99 "$seconds"
}

run_deploy_case() {
  local id
  add_cluster_nodes 1 1
  start_lab
  install -D "$lab" "$iteration_dir/clusters/bench-lab/inventory.toml"
  retry call_api /v1/clusters/bench-lab
  sync --file-system "$iteration_dir"
  id=$(call_api /v1/clusters/bench-lab/deploy --request POST | jq -r .run)
  run_under_load "$id" wait_for_success "$id"
  record_sample deploy "$(call_api "/v1/runs/$id" | jq .seconds)"
}

run_iteration() {
  mkdir -p "$iteration_dir/clusters/prod"
  start_agent
  run_p99_case
  run_deploy_case
}
