"""The web UI and the report in a browser, against the real OpenEnv server and with 2,000 users."""

import pytest
import trustme
from browser import browser_page
from harness.web.conftest import Ui
from interop.test_real_servers import real
from running import think, turns


def start(page, ui, users, host=""):
    page.goto(ui.url)
    page.fill("[name=userCount]", str(users))
    page.fill("[name=host]", host)
    page.get_by_role("button", name="Start").click()


def stop_and_open_the_report(browser, ui):
    page = browser.page
    page.get_by_role("button", name="Stop").click()
    page.locator("#status").get_by_text("succeeded and none failed").wait_for()
    assert page.inner_text("#status .badge") == "PASS"
    page.goto(f"{ui.url}/envusers/live")
    page.wait_for_selector("body[data-drawn]")
    lines = dict(page.evaluate("document.querySelector('.plot').data.map(line => [line.name, line.y])"))
    assert (lines["open"][-1], lines.get("server's count", [0])[-1]) == (0, 0)
    page.set_viewport_size({"width": 400, "height": 900})
    browser.open_file(ui.process.out / "report.html")
    assert (browser.overlaps(), browser.console_errors, browser.outside_requests) == ([], [], [])
    return page.inner_text("body"), lines


def test_real_openenv_over_tls_watched_through_an_agent(cli):
    authority, ca_file, key_file = trustme.CA(), cli.folder / "ca.pem", cli.folder / "server.pem"
    authority.cert_pem.write_to_path(ca_file)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key_file)
    server = real("ENVUSERS_OPENENV_PYTHON", "real_openenv_server.py", "notes", "{port}", 16, key_file)
    with server as host, browser_page() as browser:
        agent = cli.command("agent", "--server-port", host.rpartition(":")[2], "--port", 0)
        agent.wait_for_output("listening on")
        watched = ("--monitor-url", agent.output.split()[-1], "--ca-file", ca_file)
        ui = Ui(cli, *watched, "--tool-weights", "add_note=1,list_notes=1", *think(0.3), *turns(3))
        page = browser.page
        start(page, ui, 4, f"https://{host}")
        page.locator("#status").get_by_text(f"Testing https://{host}").wait_for()
        page.get_by_role("tab", name="Server").click()
        page.get_by_role("row").filter(has_text="Memory (RSS)").filter(has_text="MB").wait_for()
        page.get_by_role("tab", name="Episodes").click()
        page.get_by_role("row").filter(has_text="Whole episode").wait_for()
        text, _ = stop_and_open_the_report(browser, ui)
        assert "add_note" in text and "bundled" not in text
        memory = page.locator("figure", has_text="Server memory").locator(".plot").evaluate("plot => plot.data[0].y")
        assert max(memory) == pytest.approx(ui.process.summary["server"]["pss_peak_bytes"] / 1e6, rel=0.05)


def test_2000_users(cli):
    with browser_page() as browser:
        ui, page = Ui(cli, "--think-min", 3, "--think-max", 6, *turns(1)), browser.page
        start(page, ui, 2000)
        page.get_by_role("tab", name="Episodes").click()
        page.get_by_role("row").filter(has_text="Whole episode").wait_for()
        text, lines = stop_and_open_the_report(browser, ui)
    summary = ui.process.summary
    assert max(lines["users"]) == 2000
    assert f"{summary['episodes']['ok']:,} episodes succeeded" in text
    assert f"of the {summary['episodes']['started']:,} episodes is drawn" in text
