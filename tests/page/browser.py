"""A headless Chromium that can reach only loopback."""

import contextlib
import json
import re
import shutil
import time

from selenium import webdriver

FLAGS = (
    "--headless",
    "--no-sandbox",  # The sandbox refuses to run as root.
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--hide-scrollbars",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextlib.contextmanager
def chromium():
    """Yields the driver. Given both programs' paths, Selenium downloads nothing."""
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in FLAGS:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


def wait_for(what, condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return result


class Page:
    """Each reading is one script, since the page may redraw between two."""

    def __init__(self, driver):
        self.driver = driver
        self.url = None

    def open(self, url):
        self.url = url.rstrip("/") + "/"
        self.driver.get(self.url)
        wait_for("the first answer", lambda: self.text("#release"))

    def emulate(self, width, height, scheme="light", scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": width < 600}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def each(self, selector, expression):
        """The JavaScript expression's value for each visible element `e` that matches."""
        script = "[...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return self.driver.execute_script(f"return {script}.map(e => {expression})", selector)

    def text(self, selector):
        return "\n".join(self.each(selector, "e.textContent"))

    def wait_for_text(self, selector, text):
        try:
            wait_for(repr(text), lambda: text in self.text(selector))
        except AssertionError as error:
            raise AssertionError(f"{error}; {selector} has {self.text(selector)!r}") from None

    def rows(self, section):
        return self.each(f"{section} tbody tr", "[...e.cells].map(cell => cell.textContent)")

    def values(self):
        """The number above each chart, by its title."""
        return dict(self.each("figcaption", "[0, 1].map(i => e.children[i].textContent)"))

    def curve(self, title):
        """A chart's unbroken pieces, each a list of (x, y) from 0 to 100. The top has a y of 0."""
        paths = self.each("figure", "[e.firstChild.firstChild.textContent, e.innerHTML]")
        path = re.search(r'<path d="([^"]*)"', dict(paths)[title])
        return [
            [(float(x), float(y)) for x, y in re.findall(r"([\d.]+)[ V]([\d.]+)", piece)]
            for piece in (path[1].split("M")[1:] if path else [])
        ]

    def console(self):
        """The messages since the last call."""
        return [each["message"] for each in self.driver.get_log("browser")]

    def requests(self):
        """The URLs that the page has asked for since the last call, whether or not it got them."""
        log = self.driver.get_log("performance")
        events = (json.loads(each["message"])["message"] for each in log)
        sent = (each["params"] for each in events if each["method"] == "Network.requestWillBeSent")
        return {each["request"]["url"] for each in sent if each["documentURL"] == self.url}
