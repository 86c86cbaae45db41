# The command line of release dc7a5f1.

# Each option has all its spellings. After `=` come its choices, or VALUE if it takes any other value.
options:
  run:
    - -h --help
    - -H --host --url=VALUE
    - -u --users --scale=VALUE
    - -t --run-time=VALUE
    - --processes=VALUE
    - --web
    - --concurrency=VALUE
    - --min-turns=VALUE
    - --max-turns=VALUE
    - --think-min=VALUE
    - --think-max=VALUE
    - --think=VALUE
    - --reset-data=VALUE
    - --action=VALUE
    - --tool-weights=VALUE
    - --exclude-tools=VALUE
    - --empty-args
    - --verify
    - --wait=VALUE
    - --seed=VALUE
    - --shape=batch|oversample|pool|lockstep
    - --rl-steps=VALUE
    - --train-time=VALUE
    - --group-size=VALUE
    - --hold
    - --reuse-sessions
    - --keep=VALUE
    - --abort-style=close|fin|rst|silent
    - --episodes=VALUE
    - --arrival-rate=VALUE
    - --stop-after-turns=VALUE
    - --linger=VALUE
    - --reset-concurrency=VALUE
    - --hosts=VALUE
    - --client-timeout=VALUE
    - --connect-timeout=VALUE
    - --close-timeout=VALUE
    - --max-reply-size=VALUE
    - --ca-file=VALUE
    - --source-addresses=VALUE
    - --ws-engine=websocket-client|websockets
    - --ws-compression
    - --attach-session
    - --mcp-dialect=auto|handshake|stateless|openenv|openenv-ws
    - --new-connection-per-call
    - --envs-per-user=VALUE
    - --threshold=VALUE
    - --max-lag-ms=VALUE
    - --gpus=VALUE
    - --server-pid=VALUE
    - --monitor-url=VALUE
    - --fixture=VALUE
    - --out=VALUE
    - --metrics-port=VALUE
  serve:
    - -h --help
    - --env=tools|benchmark|vector|mcp
    - --host=VALUE
    - --port=VALUE
    - --workers=VALUE
    - --seed=VALUE
    - --certfile=VALUE
    - --keyfile=VALUE
    - --exit-with-stdin
    - --max-sessions=VALUE
    - --isolation=none|process
    - --wait-mode=async|thread|blocking|cpu
    - --threads=VALUE
    - --ping-interval=VALUE
    - --ping-timeout=VALUE
    - --max-message=VALUE
    - --http-mode=stateless|production|awm
    - --keep-alive=VALUE
    - --mcp-era=both|handshake|stateless
    - --mcp-reply=json|sse
    - --page-size=VALUE
    - --num-envs=VALUE
    - --episode-steps=VALUE
    - --batch-timeout=VALUE
    - --connect-delay=VALUE
    - --reset-delay=VALUE
    - --tool-delay=VALUE
    - --verify-delay=VALUE
    - --done-delay=VALUE
    - --session-memory=VALUE
    - --reply-size=VALUE
    - --error-rate=VALUE
    - --hang-rate=VALUE
    - --disconnect-rate=VALUE
    - --malformed-rate=VALUE
    - --reset-error-rate=VALUE
    - --leak-slots-on=close|fin|rst|silent
    - --leak-memory-on=close|fin|rst|silent
    - --leak-memory=VALUE
    - --leak-descriptors
    - --leak-threads
    - --zombies
    - --keep-cancelled
    - --idle-timeout=VALUE
    - --late-reply-rate=VALUE
    - --accept-burst=VALUE
    - --slow-verify-rate=VALUE
    - --slow-verify-delay=VALUE
    - --shared-state
    - --silent-reset-rate=VALUE
  check:
    - -h --help
    - -H --host=VALUE
    - --fixture=VALUE
    - --out=VALUE
    - --idle
    - --idle-max=VALUE
  init:
    - -h --help
    - -H --host --url=VALUE
    - --reset-data=VALUE
    - --ca-file=VALUE
    - --client-timeout=VALUE
    - --connect-timeout=VALUE
  capacity:
    - -h --help
    - -H --host=VALUE
    - --fixture=VALUE
    - --out=VALUE
    - --max-users=VALUE
    - --start=VALUE
    - --target=VALUE
    - --max-memory=VALUE
    - --time-limit=VALUE
  soak:
    - -h --help
    - -H --host=VALUE
    - --fixture=VALUE
    - --out=VALUE
    - --waves=VALUE
    - -u --users=VALUE
    - --endings=normal|close|fin|rst|silent
    - --settle=VALUE
    - --silent-wait=VALUE
    - --time-limit=VALUE
  integrity:
    - -h --help
    - -H --host=VALUE
    - --fixture=VALUE
    - --out=VALUE
    - -u --users=VALUE
    - --scripts=VALUE
    - --rounds=VALUE
    - --ignore=VALUE
    - --time-limit=VALUE
  sweep:
    - -h --help
    - -H --host=VALUE
    - --fixture=VALUE
    - --out=VALUE
    - -u --url=VALUE
    - -t --timeout=VALUE
    - -n --requests --batch-size=VALUE
    - -w --wait=VALUE
    - -m --mode=ws|http
    - --requests-grid --batch-size-grid=VALUE
    - --wait-grid=VALUE
    - --reps=VALUE
    - --compare
    - --hardware=VALUE
    - --expected-hosts=VALUE
    - --require-hosts
    - -o --output-dir=VALUE
    - -v --verbose
  suite:
    - -h --help
    - --out=VALUE
    - --junit=VALUE
    - --list --dry-run
  report:
    - -h --help
  compare:
    - -h --help
    - --out=VALUE
    - --fail-on-regression
    - --tolerance=VALUE
    - --floor=VALUE
  agent:
    - -h --help
    - --server-pid=VALUE
    - --server-port=VALUE
    - --bind=VALUE
    - --port=VALUE
  dashboards:
    - -h --help
    - --force

also_named_in_help:
  run: [episodes, awm, benchmark, openenv_http, mcp_tools, vector]
  sweep: [--urls]

# Each variable has a value that is not the default of its option.
variables:
  LOCUST_MIN_TURNS: "7"
  LOCUST_MAX_TURNS: "7"
  LOCUST_THINK_MIN: "7"
  LOCUST_THINK_MAX: "7"
  LOCUST_THINK: "exponential:5"
  LOCUST_RESET_DATA: "rows.csv"
  LOCUST_ACTION: "actions.csv"
  LOCUST_TOOL_WEIGHTS: "get_cart=2"
  LOCUST_EXCLUDE_TOOLS: "checkout"
  LOCUST_EMPTY_ARGS: "true"
  LOCUST_VERIFY: "true"
  LOCUST_WAIT: "7"
  LOCUST_SEED: "7"
  LOCUST_SHAPE: "lockstep"
  LOCUST_RL_STEPS: "7"
  LOCUST_TRAIN_TIME: "7"
  LOCUST_GROUP_SIZE: "7"
  LOCUST_HOLD: "true"
  LOCUST_REUSE_SESSIONS: "true"
  LOCUST_KEEP: "7"
  LOCUST_ABORT_STYLE: "rst"
  LOCUST_EPISODES: "7"
  LOCUST_ARRIVAL_RATE: "7"
  LOCUST_STOP_AFTER_TURNS: "7"
  LOCUST_LINGER: "7"
  LOCUST_RESET_CONCURRENCY: "7"
  LOCUST_HOSTS: "127.0.0.1:1,127.0.0.1:2"
  LOCUST_CLIENT_TIMEOUT: "7"
  LOCUST_CONNECT_TIMEOUT: "7"
  LOCUST_CLOSE_TIMEOUT: "7"
  LOCUST_MAX_REPLY_SIZE: "1MiB"
  LOCUST_CA_FILE: "ca.pem"
  LOCUST_SOURCE_ADDRESSES: "127.0.0.2"
  LOCUST_WS_ENGINE: "websockets"
  LOCUST_WS_COMPRESSION: "true"
  LOCUST_ATTACH_SESSION: "true"
  LOCUST_MCP_DIALECT: "stateless"
  LOCUST_NEW_CONNECTION_PER_CALL: "true"
  LOCUST_ENVS_PER_USER: "7"
  LOCUST_THRESHOLD: "reset.p95<2s"
  LOCUST_MAX_LAG_MS: "7"
  LOCUST_GPUS: "7"
  LOCUST_SERVER_PID: "7"
  LOCUST_MONITOR_URL: "127.0.0.1:1"
  LOCUST_FIXTURE: "--zombies"
  LOCUST_OUT: "results"
  LOCUST_METRICS_PORT: "7"

# The experiments of each file in examples/suites.
experiments:
  awm_scale_tests.yaml: ["awm-step[users=256]", "awm-step[users=2000]"]
  docs_my_env.yaml: ["my-env[users=16]", "my-env[users=256]"]
  docs_smoke.yaml: [smoke]
  http_vs_websocket_tests.yaml: ["websocket[users=10]", "websocket[users=100]", "http[users=10]", "http[users=100]"]
  smoke_tests.yaml: [smoke, tools-on-a-started-server, reward-and-throughput]
