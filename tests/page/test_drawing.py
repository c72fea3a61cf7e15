"""The page's files on made-up jobs, for what a short real run does not come to."""

import functools
import http.server
import json
import math
import threading
from pathlib import Path

import pytest
from selenium.webdriver import ActionChains

from browser import wait_for

FILES = Path(__file__).parents[2] / "hub" / "page"
NOW = 1_800_000_000
MARKUP = "<b>x</b><script>alert(1)</script>"


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/jobs.json":
            return super().do_GET()
        self.send_response(200)
        self.end_headers()
        answer = {"release": "0.0", "now": NOW, "jobs": self.server.jobs}
        return self.wfile.write(json.dumps(answer).encode())

    def end_headers(self):
        self.send_header("Content-Security-Policy", "default-src 'self'")
        super().end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    handler = functools.partial(Handler, directory=FILES)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture
def show(server, page):
    def show(*jobs):
        server.jobs = jobs
        page.open(f"http://127.0.0.1:{server.server_port}")

    return show


def job(losses=(3, 2, 1), seconds=2, **changes):
    """Each point is 10 steps after the last."""
    figures = {"workers": 1, "density": 0.25, "bytes_per_second": 999_900}
    history = [
        {"time": NOW + seconds * (n - len(losses)), "step": 10 * n, "logged": {"loss": loss}}
        | figures
        for n, loss in enumerate(losses, 1)
    ]
    return {
        "name": "demo",
        "run": "",
        "state": "running",
        "step": 10 * len(losses),
        "workers": 1,
        "density": 0.25,
        "received_bytes": 1000,
        "sent_bytes": 1000,
        "logged": history[-1]["logged"] if history else {},
        "ranks": [{"host": "a", "share": 1, "steps_per_second": None, "megabits": None}],
        "elastic": None,
        "kept": None,
        "history": history,
        "events": [],
    } | changes


def ticks(page):
    """The labels of the first logged number's values, each with its place from the top."""
    selector = ".logged figure:first-child text[text-anchor=end]"
    return dict(page.each(selector, "[e.textContent, parseFloat(e.getAttribute('y'))]"))


def test_curves_agree_with_their_axes_and_their_figures(page, show):
    show(job())
    assert page.curve("loss") == [[(0, 0), (50, 50), (100, 100)]]
    assert ticks(page) == {"3": 0, "2.5": 25, "2": 50, "1.5": 75, "1": 100}
    figures = {"Steps a second": "5", "Workers": "1", "Density": "25%", "Traffic": "1 MB/s"}
    assert page.values() == {"loss": "1", **figures}
    assert page.rows(".members") == [["0", "a", "100%", "–", "–"]]  # noqa: RUF001

    show(job([100, 10, 1]))
    assert page.curve("loss") == [[(0, 0), (50, 50), (100, 100)]]
    assert ticks(page)["10"] == 50
    assert "on a log scale" in page.text(".logged figcaption")


def test_a_loss_that_is_not_finite_breaks_the_curve(page, show):
    show(job([3, None, 2, 1, None]))
    assert page.curve("loss") == [[(0, 0)], [(50, 50), (75, 100)]]
    assert page.each(".logged .broken", "e.getAttribute('cx')") == ["25%", "100%"]
    assert page.values()["loss"] == "not finite"


@pytest.mark.parametrize(
    "losses", [[], [1], [None], [0, 0], [-5, -5], [-1, 1], [1e-38, 3e38], [1, 1 + 1e-12]], ids=str
)
def test_odd_histories_are_drawn(page, show, losses):
    show(job(losses))
    assert "Workers" in page.values()
    assert "NaN" not in page.driver.page_source
    assert len(ticks(page)) < 10
    if losses:
        points = [point for piece in page.curve("loss") for point in piece]
        assert len(points) == len(losses) - losses.count(None)
        assert all(0 <= place <= 100 for point in points for place in point)


def test_a_resume_breaks_the_curves_and_gives_no_false_rate(page, show):
    resumed = job(range(10, 4, -1))
    for point in resumed["history"][3:]:
        point["time"] += 90
        point["step"] -= 20
    show(resumed)
    places = [[x for x, _ in piece] for piece in page.curve("loss")]
    assert places == [[0, 2, 4], [96, 98, 100]]
    assert len({y for piece in page.curve("Steps a second") for _, y in piece}) == 1
    page.driver.find_element("xpath", "//label[. = 'By step']").click()
    places = [[round(x) for x, _ in piece] for piece in page.curve("loss")]
    assert places == [[0, 33, 67], [33, 67, 100]]


def test_pointing_at_a_chart_shows_that_moment(page, show):
    show(job())
    plot = page.driver.find_element("css selector", ".plot")
    ActionChains(page.driver, duration=0).move_to_element(plot).perform()
    assert page.text(".logged figcaption") == "loss2at step 20"
    title = page.driver.find_element("css selector", "h1")
    ActionChains(page.driver, duration=0).move_to_element(title).perform()
    assert page.text(".logged figcaption") == "loss1"


def test_live_jobs_come_first_and_a_poll_keeps_what_the_reader_has_done(server, page, show):
    def ended(name, time):
        end = {"time": time, "step": 30, "kind": "finished", "member": 0, "cause": ""}
        return job(name=name, state="finished", events=[end])

    jobs = [ended("old", NOW - 9), ended("new", NOW - 1), job(name="b"), job(name="a")]
    show(*jobs)
    assert page.each("h2", "e.textContent") == ["a", "b", "new", "old"]
    assert page.each("details", "e.open") == [True, True, True, False]
    page.driver.find_element("css selector", "summary").click()
    page.driver.execute_script(
        "getSelection().selectAllChildren(document.querySelector('main h2'))"
    )
    server.jobs = [*jobs[:3], job([3, 2, 1, 0.5], name="a")]
    wait_for("a poll", lambda: page.text(".brief").startswith("step 40, loss 0.5"))
    assert page.each("details", "e.open") == [False, True, True, False]
    assert page.driver.execute_script("return String(getSelection())") == "a"


def test_every_text_from_outside_stays_text(page, show):
    elastic = {"members": [4], "min_workers": 2, "joining": 0, "joins": 1, "drops": {}}
    stop = {"time": NOW, "step": 30, "kind": "stopped", "member": 0, "cause": MARKUP}
    show(
        job(
            state="waiting",
            elastic=elastic | {"waiting_for": MARKUP},
            ranks=[{"host": MARKUP, "share": 1, "steps_per_second": 2.5, "megabits": 10}],
        ),
        job(
            name="$(reboot)",
            run="7",
            state="stopped",
            ranks=[],
            events=[stop],
            kept={"step": 20, "finished": False, "size_bytes": 2500, "error": MARKUP},
        ),
    )
    waiting, stopped = page.each(".story", "e.textContent")
    assert waiting == f"The job is waiting for {MARKUP}."
    assert stopped.endswith(f"A worker was dropped: {MARKUP}.")
    assert page.rows(".members") == [["4", MARKUP, "100%", "2.5", "10 Mbit/s"]]
    assert page.text(".kept.bad") == f"The keeper cannot store this job: {MARKUP}"
    assert "The keeper holds step 20, in 2.5 kB." in page.text(".kept")
    assert page.text(".kept code") == "thresher pull JOB --run 7 --out model.safetensors"
    assert page.driver.find_elements("css selector", "main b, main script") == []


def test_a_fixed_job_names_the_ranks_that_it_waits_for(page, show):
    show(job([], state="waiting", not_joined=[1, 3], late=[], disconnected=[]))
    assert page.text(".story") == "The job is waiting for ranks that have not joined: 1, 3."
    show(stuck := job(late=[2]))
    assert page.text(".story") == ""
    for point in stuck["history"]:
        point["step"] = 30
    show(stuck)
    assert page.text(".story") == "The job is waiting for ranks that are late: 2."


def test_a_long_run_with_long_names_fits_a_phone_in_light_and_dark(page, show):
    long = job([2 + math.sin(n) for n in range(512)], 3000, name="n" * 128, run="r" * 128)
    long["logged"] = {"l" * 64: 1.5}
    long["ranks"][0] |= {"host": "h" * 64, "steps_per_second": 12.5, "megabits": 1234}
    backgrounds = []
    for scheme in ("light", "dark"):
        page.emulate(360, 700, scheme)
        show(long)
        assert page.each("html", "e.scrollWidth") == [360]
        assert len(page.curve("loss")[0]) == 512
        backgrounds += page.each("body", "+getComputedStyle(e).backgroundColor.match(/\\d+/)[0]")
    assert backgrounds[0] > 200 > 50 > backgrounds[1]
