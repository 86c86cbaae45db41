"""Headless Chromium, for the tests of pages."""

import contextlib
from urllib.parse import urlsplit

from playwright.sync_api import sync_playwright
from running import find_tool

_FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_OVERLAPS = """() => {
  const texts = ".legendtext, .xtick text, .ytick text, .xtitle, .ytitle, figcaption, .choice label, .note, .badge";
  const shown = [...document.querySelectorAll(texts)].filter((e) => e.checkVisibility({ visibilityProperty: true }));
  const boxes = shown.map((element) => [element.textContent, element.getBoundingClientRect()]);
  const meet = (a, b, from, to) => Math.min(a[to], b[to]) - Math.max(a[from], b[from]) > 2;
  const overlapping = boxes.flatMap(([text, a], i) => boxes.slice(0, i)
    .filter(([, b]) => meet(a, b, "left", "right") && meet(a, b, "top", "bottom")).map(([other]) => [text, other]));
  return document.documentElement.scrollWidth > innerWidth ? [...overlapping, "the page is too wide"] : overlapping;
}"""


class Browser:
    """A Playwright `page`, with the errors it logged and the requests it tried to send beyond loopback."""

    def __init__(self, context):
        self.console_errors = []
        self.outside_requests = []
        context.on("console", lambda message: message.type == "error" and self.console_errors.append(message.text))
        context.on("weberror", lambda event: self.console_errors.append(str(event.error)))
        context.route(_is_outside, self._refuse)
        self.page = context.new_page()

    def _refuse(self, route):
        self.outside_requests.append(route.request.url)
        route.abort()

    def open_file(self, path):
        """Open a page made by `write_page`, and wait until its charts are drawn."""
        self.page.goto(path.resolve().as_uri())
        self.page.wait_for_selector("body[data-drawn]")

    def overlaps(self):
        """Return each pair of labels that cover each other, and a complaint if the page scrolls sideways."""
        return self.page.evaluate(_OVERLAPS)


def _is_outside(url):
    parts = urlsplit(url)
    return parts.scheme not in ("file", "data", "blob") and parts.hostname not in _LOOPBACK


@contextlib.contextmanager
def browser_page():
    """Yields a Browser. Skips the test if Chromium is not installed."""
    # The headless shell is Chromium without its window, and takes a quarter less CPU.
    executable = find_tool("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable, args=_FLAGS)
        try:
            context = chromium.new_context(viewport={"width": 1240, "height": 900})
            context.set_default_timeout(60_000)
            yield Browser(context)
        finally:
            chromium.close()
