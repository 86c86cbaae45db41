"""Real OpenEnv replicas behind real nginx and HAProxy, and a real Prometheus that has their containers' figures."""

import contextlib
import http.server
import os
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import prometheus_client
import psutil
import requests
from interop.real_servers import HERE, NO_UPDATES_OR_TELEMETRY, interpreter
from running import find_tool, free_port
from servers import wait_for

from envusers.servers.owned import accepts

NGINX = """
daemon off; pid {folder}/pid; error_log stderr crit; events {{}}
http {{
    access_log off; client_body_temp_path {folder}; proxy_temp_path {folder};
    fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
    upstream env {{ {rule} {servers} }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://env; proxy_http_version 1.1;
            proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;
            {header}
        }}
    }}
}}
"""
HAPROXY = """
listen env
    mode http
    timeout connect 5s
    timeout client 1m
    timeout server 1m
    option redispatch 1
    bind 127.0.0.1:{port}
    balance {rule}
    {header}
{servers}
"""
PROMETHEUS = """
global: {{scrape_interval: {interval}}}
scrape_configs: [{{job_name: cadvisor, static_configs: [{{targets: ["127.0.0.1:{port}"]}}]}}]
"""


@contextlib.contextmanager
def started(*command):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": os.environ | NO_UPDATES_OR_TELEMETRY}
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **quiet) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def replica_command(sessions, *replicas):
    packages = Path(prometheus_client.__file__).parent.parent
    return list(map(str, [interpreter("openenv"), HERE / "real_replica.py", packages, sessions, *replicas]))


@contextlib.contextmanager
def replicas(*delays_s, sessions=16):
    """Yields the process of each replica by its address."""
    ports = [free_port() for _ in delays_s]
    with started(*replica_command(sessions, *map("{}:{}".format, ports, delays_s))):
        wait_for(lambda: all(accepts(f"127.0.0.1:{port}") for port in ports), timeout_s=150)
        yield {f"127.0.0.1:{port}": psutil.Process(min(_holders(port))) for port in ports}


def _holders(port):
    return [each.pid for each in psutil.net_connections() if each.status == "LISTEN" and each.laddr.port == port]


@contextlib.contextmanager
def balancer(kind, addresses, *, by_client=False, header=True):
    """Yields its address. It takes the replicas in turn, or else picks one `by_client` address."""
    program, port = find_tool(kind), free_port()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "conf")
        if kind == "nginx":
            servers = " ".join(f"server {address};" for address in addresses)
            line, rule = "add_header X-Upstream $upstream_addr always;" * header, "ip_hash;" * by_client
            path.write_text(NGINX.format(folder=folder, port=port, servers=servers, header=line, rule=rule))
        else:
            servers = "\n".join(f"    server s{number} {address}" for number, address in enumerate(addresses))
            line, rule = "http-response set-header X-Upstream %si:%sp" * header, "source" if by_client else "roundrobin"
            path.write_text(HAPROXY.format(port=port, servers=servers, header=line, rule=rule))
        with started(program, "-c" if kind == "nginx" else "-f", path):
            wait_for(lambda: accepts(f"127.0.0.1:{port}"))
            yield f"127.0.0.1:{port}"


def _as_kubelet(pods):
    """A kubelet's cAdvisor page, which also has a series for each pod as a whole and for its pause container."""
    now_ms = int(time.time() * 1000)
    for pod, pid in pods.items():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            yield f'kube_pod_info{{namespace="rl",pod="{pod}",pod_ip="127.0.0.{pod[-1]}"}} 1\n'
            memory, cpu_s, start = process.memory_info().rss, sum(process.cpu_times()[:2]), process.create_time()
            for container in ("env", "POD", "") if memory else ():
                labels = f'container="{container}",id="/kubepods/{pid}/{container}",namespace="rl",pod="{pod}"'
                yield f"container_memory_rss{{{labels}}} {memory} {now_ms}\n"
                yield f"container_memory_working_set_bytes{{{labels}}} {memory} {now_ms}\n"
                yield f'container_cpu_usage_seconds_total{{{labels},cpu="total"}} {cpu_s} {now_ms}\n'
                yield f"container_spec_memory_limit_bytes{{{labels}}} {2**31}\n"
                yield f"container_start_time_seconds{{{labels}}} {int(start)}\n"


@contextlib.contextmanager
def prometheus(pods, interval="500ms"):
    """Yields its URL. `pods` has the pid of each pod, and may be changed meanwhile."""

    class Kubelet(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write("".join(_as_kubelet(dict(pods))).encode())

        def log_message(self, *_):
            pass

    def has_two_scrapes():
        with contextlib.suppress(requests.RequestException, ValueError):
            query = {"query": "count_over_time(container_memory_rss[5m]) > 1"}
            return requests.get(f"http://{address}/api/v1/query", query, timeout=5).json()["data"]["result"]

    program, address = find_tool("prometheus"), f"127.0.0.1:{free_port()}"
    with http.server.HTTPServer(("127.0.0.1", 0), Kubelet) as kubelet, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=kubelet.serve_forever, daemon=True).start()
        Path(folder, "conf").write_text(PROMETHEUS.format(port=kubelet.server_port, interval=interval))
        options = (
            f"--config.file={folder}/conf",
            f"--storage.tsdb.path={folder}/db",
            f"--web.listen-address={address}",
        )
        try:
            with started(program, *options):
                wait_for(has_two_scrapes, timeout_s=90)
                yield f"http://{address}"
        finally:
            kubelet.shutdown()
