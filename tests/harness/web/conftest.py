import pytest
import requests
from running import free_port
from servers import wait_for


class Ui:
    """`envusers run --web` on a free port, driven as its own page drives it."""

    def __init__(self, cli, *arguments, base="", env=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}{base}"
        self.http = requests.Session()
        self.http.trust_env = False
        base_path = ("--web-base-path", base) if base else ()
        self.process = cli.start(*arguments, "--web", "--web-port", self.port, *base_path, env=env)
        wait_for(self._answers, timeout_s=60)

    def _answers(self):
        assert self.process.process.poll() is None
        try:
            return self.get("/worker-count") is not None
        except requests.ConnectionError:
            return False

    def get(self, path, **options):
        return self.http.get(self.url + path, timeout=60, **options)

    def post(self, path, **options):
        return self.http.post(self.url + path, timeout=60, **options)

    def try_start(self, users, files=None, **fields):
        """The reason for a refusal, or None."""
        answer = self.post("/swarm", data={"user_count": users, "spawn_rate": 100, **fields}, files=files).json()
        return None if answer["success"] else answer["message"]

    def start(self, users, **fields):
        assert self.try_start(users, **fields) is None

    def stop(self):
        self.post("/stop").raise_for_status()
        self.wait_until_stopped()

    def wait_until_stopped(self):
        wait_for(lambda: self.get("/stats/requests").json()["state"] == "stopped", timeout_s=60)

    def status(self):
        return self.get("/envusers/status").json()["status"]

    def tab(self, key):
        """The tab's rows by their figure."""
        tabs = self.get("/stats/requests").json()["extended_stats"]
        return {row["figure"]: row for tab in tabs if tab["key"] == key for row in tab["data"]}


@pytest.fixture
def open_ui(cli):
    return lambda *arguments, **options: Ui(cli, *arguments, **options)
