import csv
import io
import re

from browser import browser_page
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families
from running import ROOT, think, turns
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


def assert_a_mistake_is_in_view(page):
    page.get_by_text("Custom parameters").click()
    page.fill("[name=maxTurns]", "many")
    page.press("[name=maxTurns]", "Enter")
    expect(page.get_by_role("alert").filter(has_text="\"Max Turns\" 'many'")).to_be_in_viewport(timeout=60_000)
    page.fill("[name=maxTurns]", "5")


def press(page, *buttons):
    for name in buttons:
        page.get_by_role("button", name=name, exact=True).click()


def test_a_typed_host_is_detected_a_log_is_uploaded_and_the_form_keeps_up(open_ui):
    with serve("--env", "mcp") as server, browser_page() as browser:
        ui, page, stale = open_ui(*think(0.02)), browser.page, browser.page.context.new_page()
        for tab in (stale, page):
            tab.goto(ui.url)
        banner = page.locator("#status")
        page.fill("[name=host]", server.url)
        press(page, "Advanced options")
        page.fill("[name=runTime]", "5m")
        press(page, "Start")
        banner.get_by_text("PASS so far").wait_for()
        assert "speaks MCP" in banner.inner_text()

        stale.fill("[name=userCount]", "9")
        press(stale, "Start")
        stale.get_by_role("alert").get_by_text("another page has started a run").wait_for()
        stale.close()
        press(page, "Edit", "Update", "Stop", "New")
        assert (ui.process.summary["verdict"], ui.process.summary["sessions"]["peak"]) == ("pass", 1)
        expect(page.locator("[name=runTime]")).to_have_value("300s")

        assert_a_mistake_is_in_view(page)
        page.fill("[name=host]", "")
        page.get_by_label("Rollout log", exact=True).set_input_files(ROOT / "examples" / "rollouts.jsonl")
        press(page, "Start")
        banner.get_by_text(re.compile(r"Replay of rollouts.jsonl: 0 of \d+ episodes? got another reward")).wait_for()
        assert "Testing the bundled demo server" in banner.inner_text()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        press(page, "Stop", "New")
        expect(page.locator("[name=host]")).to_have_value("")
        assert (browser.console_errors, browser.outside_requests) == ([], [])


def test_a_run_from_the_browser(cli, open_ui):
    with serve() as server, browser_page() as browser:
        ui = open_ui(cli.write("odd_names.py", LOCUSTFILE), *think(0.1), *turns(5), base="/load")
        page = browser.page
        page.goto(ui.url + "/")
        assert_a_mistake_is_in_view(page)
        page.fill("[name=userCount]", "2")
        page.fill("[name=host]", f"127.0.0.1:{server.port}")
        page.get_by_role("button", name="Start").click(delay=100)

        banner = page.locator("#status")
        banner.get_by_text(f"Testing {server.url}").wait_for()
        assert banner.bounding_box()["y"] > page.get_by_role("button", name="Stop").bounding_box()["y"]
        page.get_by_role("cell", name="episode (ms)").wait_for()
        assert "(MB)" not in page.locator("table").inner_text()
        page.get_by_role("tab", name="Episodes").click()
        for text in ("Verdict so far", "tool_call", f"{MARKUP} (server_error)", f"'{FORMULA}"):
            row(page, text).wait_for()
        page.get_by_role("tab", name="Server").click()
        row(page, re.compile(r"Memory \(RSS\)[\d.]+ MB")).wait_for()
        page.get_by_role("button", name="Edit").click()
        page.get_by_text("Custom parameters").click()
        page.fill("[name=thinkMax]", "1")
        page.get_by_role("button", name="Update").click()
        page.locator("#refusal").get_by_text('stop it to change "Think Max"').wait_for()
        # A dialog that is opened again while it still fades out keeps its values.
        page.locator("[name=thinkMax]").wait_for(state="detached")
        page.get_by_role("button", name="Edit").click()
        page.fill("[name=userCount]", "5")
        page.get_by_role("button", name="Update").click()
        ui.process.wait_for_row(lambda row: row["users"] == 5)
        expect(page.locator("#refusal")).to_be_hidden()

        page.get_by_role("tab", name="Episodes").click()
        page.get_by_role("button", name="Stop").click()
        page.get_by_role("button", name="New").wait_for()
        summary = ui.process.summary
        assert f"{summary['episodes']['incomplete']} incomplete" in row(page, "2 failed").inner_text()
        assert "so far" not in row(page, "Verdict").inner_text()
        assert not page.locator("table img, table a").count()

        banner.get_by_text(f"2 of {summary['episodes']['started']} episodes failed", exact=True).wait_for()
        assert banner.locator(".badge").inner_text().startswith("FAIL with 1 warning")
        assert MARKUP in banner.inner_text() and "Warning (mostly_refused)" in banner.inner_text()

        live = follow(page, "Live charts")
        assert live.locator(".badge").text_content().startswith("FAIL") and summary["verdict"] == "fail"
        assert MARKUP in live.locator("header").text_content()
        assert not live.get_by_text("Not measured").count()
        assert not live.locator("img, svg a").count()
        assert follow(page, "Latest report").locator(".badge").text_content().startswith("FAIL")
        assert_downloads_hold_only_text(ui)
        assert (browser.console_errors, browser.outside_requests) == ([], [])


def assert_downloads_hold_only_text(ui):
    for path in ("/stats/requests/csv", "/stats/failures/csv", "/exceptions/csv"):
        cells = [cell for line in csv.reader(io.StringIO(ui.get(path).text)) for cell in line]
        assert not [cell for cell in cells if cell.startswith("=")]
    assert f"'{FORMULA}" in cells
    families = text_string_to_metric_families(ui.get("/metrics").text)
    tools = {sample.labels.get("tool") for family in families for sample in family.samples}
    assert {MARKUP, f"'{FORMULA}"} <= tools
