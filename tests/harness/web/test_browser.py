import csv
import io
import re

from browser import browser_page
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families
from running import think, turns
from servers import serve

MARKUP = '<a href="#x">"b"\\</a><img src=x onerror=alert(1)>'
FORMULA = "=1+1"

LOCUSTFILE = f"""
    from envusers import EnvFailure, OpenEnvUser, task

    class Agent(OpenEnvUser):
        @task
        def act(self):
            self.env.act()
            self.env.call_tool({MARKUP!r})
            self.env.call_tool({FORMULA!r})
            if self.episode.index == 0:
                raise EnvFailure("server_error", {MARKUP!r})
            if self.episode.index == 1:
                raise ValueError({FORMULA!r})
"""


def row(page, text):
    return page.get_by_role("row").filter(has_text=text).first


def follow(page, link):
    with page.context.expect_page() as opened:
        page.get_by_role("link", name=link).click()
    opened.value.wait_for_selector("body[data-drawn]")
    return opened.value


def test_a_run_from_the_browser(cli, open_ui):
    with serve() as server, browser_page() as browser:
        ui = open_ui(cli.write("odd_names.py", LOCUSTFILE), *think(0.1), *turns(5), base="/load")
        page = browser.page
        page.goto(ui.url + "/")
        page.get_by_text("Custom parameters").click()
        page.fill("[name=maxTurns]", "many")
        page.press("[name=maxTurns]", "Enter")
        expect(page.get_by_role("alert").filter(has_text="\"Max Turns\" 'many'")).to_be_in_viewport(timeout=60_000)
        page.fill("[name=maxTurns]", "5")
        page.fill("[name=userCount]", "2")
        page.fill("[name=host]", f"127.0.0.1:{server.port}")
        page.get_by_role("button", name="Start").click(delay=100)

        banner = page.locator("#status")
        banner.get_by_text(f"Testing {server.url}").wait_for()
        assert banner.bounding_box()["y"] > page.get_by_role("button", name="Stop").bounding_box()["y"]
        page.get_by_role("cell", name="episode (ms)").wait_for()
        assert "(MB)" not in page.locator("table").inner_text()
        page.get_by_role("tab", name="Episodes").click()
        for text in ("Verdict so far", "tool_call", f": {MARKUP}", f"'{FORMULA}"):
            row(page, text).wait_for()
        page.get_by_role("tab", name="Server").click()
        row(page, re.compile(r"Memory \(RSS\)[\d.]+ MB")).wait_for()
        assert ui.try_start(3, think_max=1)
        page.locator("#refusal").get_by_text('stop it to change "Think Max"').wait_for()
        page.get_by_role("button", name="Edit").click()
        page.fill("[name=userCount]", "5")
        page.get_by_role("button", name="Update").click()
        ui.process.wait_for_row(lambda row: row["users"] == 5)

        page.get_by_role("tab", name="Episodes").click()
        page.get_by_role("button", name="Stop").click()
        page.get_by_role("button", name="New").wait_for()
        summary = ui.process.summary
        assert f"{summary['episodes']['started']} started" in row(page, "Outcomes").inner_text()
        assert "0 under way" in row(page, "Outcomes").inner_text()
        assert "so far" not in row(page, "Verdict").inner_text()
        assert not page.locator("table img, table a").count()

        banner.get_by_text(f"2 of {summary['episodes']['started']} episodes failed").wait_for()
        assert banner.locator(".badge").inner_text().startswith("FAIL with 1 warning")
        assert MARKUP in banner.inner_text() and "Warning (mostly_refused)" in banner.inner_text()

        live = follow(page, "Live charts")
        assert live.locator(".badge").text_content().startswith("FAIL") and summary["verdict"] == "fail"
        assert MARKUP in live.locator("header").text_content()
        assert not live.get_by_text("Not measured").count()
        assert not live.locator("img, svg a").count()
        assert follow(page, "Latest report").locator(".badge").text_content().startswith("FAIL")
        assert_downloads_hold_only_text(ui)

        page.get_by_role("button", name="New").click()
        page.fill("[name=host]", "")
        page.get_by_role("button", name="Start").click()
        page.locator("#root header").get_by_text("the bundled demo server at http://127.0.0.1").wait_for()
        assert (browser.console_errors, browser.outside_requests) == ([], [])


def assert_downloads_hold_only_text(ui):
    for path in ("/stats/requests/csv", "/stats/failures/csv", "/exceptions/csv"):
        cells = [cell for line in csv.reader(io.StringIO(ui.get(path).text)) for cell in line]
        assert not [cell for cell in cells if cell.startswith("=")]
    assert f"'{FORMULA}" in cells
    families = text_string_to_metric_families(ui.get("/metrics").text)
    tools = {sample.labels.get("tool") for family in families for sample in family.samples}
    assert {MARKUP, f"'{FORMULA}"} <= tools
