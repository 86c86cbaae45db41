"""The functions in a real IPython kernel."""

import json

import pytest
from jupyter_client.manager import KernelManager
from servers import serve, wait_for


class Notebook:
    def __init__(self, manager):
        self.manager, self.client = manager, manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, code, on_text=lambda text: None):
        """Run a cell, and return the contents of its messages by their type."""
        messages = {}

        def keep(message):
            messages[message["msg_type"]] = message["content"]
            if message["msg_type"] == "stream":
                on_text(message["content"]["text"])

        self.client.execute_interactive(code, output_hook=keep, timeout=90, stop_on_error=False)
        return messages


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager = KernelManager()
    manager.start_kernel(cwd=str(tmp_path))
    try:
        notebook = Notebook(manager)
        yield notebook
        notebook.client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)


def test_a_kernel_imports_user_classes_shows_results_and_survives_an_interrupt(notebook, tmp_path):
    cell = "import envusers, socket\nfrom envusers import task, OpenEnvUser\nsocket.socket.__module__"
    assert notebook.run(cell)["execute_result"]["data"]["text/plain"] == "'socket'"
    cell = "from locust import run_single_user\nfrom envusers.locustfiles.episodes import Agent\nrun_single_user(Agent)"
    assert "call envusers.run(FILE)" in notebook.run(cell)["error"]["evalue"]

    with serve() as server:
        interrupted = []

        def interrupt_once_it_plays(text):
            if "endless" in text and not interrupted:
                interrupted.append(wait_for(lambda: server.stats()["total_sessions"] == 2))
                notebook.manager.interrupt_kernel()

        cell = f"envusers.run(host={server.url!r}, users=2, run_time='10m', out='endless', max_lag_ms=0)"
        assert notebook.run(cell, interrupt_once_it_plays)["error"]["ename"] == "KeyboardInterrupt"
        wait_for(lambda: server.stats()["total_sessions"] == 0)
    assert json.loads((tmp_path / "endless/summary.json").read_text())["episodes"]["started"] == 2
    shown = notebook.run("import sys; sys.last_value.result")["execute_result"]["data"]["text/html"]
    assert "<td>2 incomplete</td>" in shown and "<td>connect</td><td>2</td>" in shown
