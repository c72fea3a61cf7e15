"""The page of a real hub, with real workers."""

import json
import re
import socket
import sys
from pathlib import Path

import pytest

import processes
from browser import wait_for

WORKER = Path(__file__).with_name("worker.py")
MARKUP = '<img src=x onerror="alert(1)"><b>&amp;'


@pytest.fixture
def hub(tmp_path):
    with processes.Hub(tmp_path) as hub:
        hub.start()
        yield hub


def start(hub, seconds=0.02, logged=None, **options):
    arguments = ({"job": "demo"} | options, seconds, logged or {})
    return hub.worker(sys.executable, WORKER, *map(json.dumps, arguments))


def step_shown(page):
    return int(re.match(r"step ([\d,]+)", page.text(".brief"))[1].replace(",", ""))


def test_a_job_from_its_first_worker_to_its_end(hub, page):
    page.open(hub.page)
    assert "export THRESHER_URL=" in page.text("#empty")

    fast = start(hub, logged={"accuracy": 0.25}, world_size=2)
    page.wait_for_text(".story", "The job is waiting for 1 more worker")
    assert (page.text("h2"), page.text(".state")) == ("demo", "waiting")

    slow = start(hub, 0.08, logged={"accuracy": 0.75}, world_size=2)
    page.wait_for_text(".state", "running")
    wait_for("five points", lambda: sum(map(len, page.curve("Steps a second"))) >= 5)
    values, members = page.values(), page.rows(".members")
    assert values["Workers"] == "2"
    assert 0.25 < float(values["accuracy"]) < 0.5  # The faster worker logs more values.
    assert float(values["loss"]) == pytest.approx(1 + 100 / (100 + step_shown(page)), abs=0.1)
    assert 15 < float(values["Steps a second"]) < 60
    assert 0 < float(values["Density"].removesuffix("%")) <= 30
    assert re.fullmatch(r"[\d.]+ [kM]B/s", values["Traffic"])
    [loss] = page.curve("loss")
    assert loss[0][1] < loss[-1][1]
    assert [row[:2] for row in members] == [[number, socket.gethostname()] for number in "01"]
    of_slow, of_fast = sorted(members, key=lambda row: float(row[3]))
    assert float(of_fast[3]) > 2 * float(of_slow[3])
    assert int(of_fast[2].removesuffix("%")) > 60
    assert all(row[4].endswith(" Mbit/s") for row in members)

    slow.kill()
    drop = f"Member {of_slow[0]} was dropped: its connection closed"
    page.wait_for_text(".events", drop)
    page.wait_for_text(".events", "Drops: 1 (disconnected 1).")
    wait_for("one member", lambda: [row[0] for row in page.rows(".members")] == of_fast[:1])

    fast.stdin.close()
    assert fast.wait(30) == 0
    page.wait_for_text(".kept", "The keeper holds the final model")
    [job] = hub.jobs()
    assert page.text(".state") == "finished"
    assert f"The job finished at step {job['step']:,}" in page.text(".story")
    assert f"of step {job['step']:,}" in page.text(".kept")
    assert page.text(".kept code") == "thresher pull demo --out model.safetensors"
    assert (page.values()["Workers"], page.rows(".members")) == ("0", [])
    # The last member's leaving is listed only if the hub notes it together with the end.
    assert [row[2] for row in page.rows(".events") if row[2] != f"Member {of_fast[0]} left"] == [
        "The job finished",
        drop,
        "Member 1 joined",
        "Member 0 joined",
    ]


def test_a_job_outlives_its_workers_and_the_hub(hub, page, tmp_path):
    worker = start(hub)
    page.open(hub.page)
    page.wait_for_text(".brief", "loss")
    wait_for("three points", lambda: sum(map(len, page.curve("loss"))) >= 3)
    wait_for("a step on disk", lambda: hub.jobs()[0]["kept"]["step"] > 0)
    worker.kill()
    page.wait_for_text(".state", "stopped")
    page.wait_for_text(".kept", "A worker that starts now resumes from it.")
    step, curve = step_shown(page), page.curve("loss")
    assert f"The job stopped at step {step:,}" in page.text(".story")

    # The hub saves its history every few seconds.
    stop = hub.jobs()[0]["events"][-1]["time"]
    wait_for("a save", lambda: any(f.stat().st_mtime > stop for f in tmp_path.glob("*.history")))
    assert page.console() == []
    hub.kill()
    page.wait_for_text("#silence", "The hub does not answer.")
    assert page.curve("loss") == curve
    hub.start()
    wait_for("an answer", lambda: not page.text("#silence"))
    # The error's name depends on how far a poll had got at the kill.
    unanswered = f"{page.url}jobs.json - Failed to load resource: net::ERR_"
    assert {each[: len(unanswered)] for each in page.console()} == {unanswered}
    assert (page.text(".state"), page.curve("loss")) == ("stopped", curve)

    start(hub)
    wait_for("more steps", lambda: step_shown(page) > step and len(page.curve("loss")) == 2)
    before, after = page.curve("loss")
    assert before[-1][0] < after[0][0]
    assert len(page.each(".logged .pause", "1")) == 1


def test_a_keeper_that_has_no_room_says_so(hub, page):
    hub.kill()
    hub.start("--keep-bytes", 1000)
    start(hub)
    page.open(hub.page)
    page.wait_for_text(".kept.bad", "raise --keep-bytes")
    assert page.each(".state", "e.textContent") == ["running", "not being kept"]
    assert "The keeper holds" not in page.text(".kept")


def test_names_stay_text_and_no_secret_is_shown(hub, page):
    start(hub, job=MARKUP, run=f"run {MARKUP}", logged={MARKUP: 7, "__proto__": 8})
    page.open(hub.page)
    page.wait_for_text("figcaption", MARKUP)
    assert (page.text("h2"), page.text(".run bdi")) == (MARKUP, f"run {MARKUP}")
    assert (page.values()[MARKUP], page.values()["__proto__"]) == ("7", "8")
    assert page.driver.find_elements("css selector", "img, b") == []

    files = map(hub.get, ("", "page.js", "page.css", "jobs.json"))
    everything = page.driver.page_source + "".join(files)
    for url in (hub.url, hub.follow_url):
        keys = url.partition("://")[2].rpartition("@")[0]
        assert len(keys) >= 32
        assert not any(keys[first : first + 12] in everything for first in range(len(keys) - 11))
