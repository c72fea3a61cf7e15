"""`thresher up`, its URLs, and the numbers that workers log."""

import json
import math
import re
import stat
import subprocess
import urllib.error

import numpy as np
import pytest
import torch

import ranks
import thresher
from hubs import eventually, start_hub
from testbed.processes import BIN

ROOT = BIN.parents[1]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with start_hub(tmp_path_factory.mktemp("up"), "--metrics-listen=127.0.0.1:0") as started:
        yield started


def secret_of(url):
    return url.removeprefix("thresher://")[2:40]


def exchange(**options):
    with thresher.Client(tensors={"g": 4}, density=1, timeout=20, **options) as client:
        return client.all_reduce(np.ones(4, np.float32)).selected


def test_a_hub_keeps_its_url_and_its_directory_to_itself(tmp_path):
    with start_hub(tmp_path) as hub:
        first = hub.printed
        again = hub.run("up", f"--dir={hub.directory}", "--listen=127.0.0.2:0")
        assert again.returncode == 1
        assert "another thresher is using it" in again.stderr
        hub.process.terminate()
        assert hub.process.wait() == 0
        hub.start()
        assert (hub.url, hub.printed["follow_url"]) == (first["url"], first["follow_url"])
        hub.kill()
        hub.flags = ["--advertise=Hub.invalid:9"]
        hub.start()
        assert hub.url == first["url"].partition("@")[0] + "@hub.invalid:9"
    for path in (hub.directory, *hub.directory.glob("*.key")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


@pytest.mark.parametrize(
    "pasted",
    [
        "{}",
        " {}\r\n",
        '"{}"',
        "'{}'",
        "\N{LEFT DOUBLE QUOTATION MARK}{}\N{RIGHT DOUBLE QUOTATION MARK}",
        "\N{ZERO WIDTH NO-BREAK SPACE}{}\N{NO-BREAK SPACE}",
        "<{}/>",
        "export THRESHER_URL={}\n",
        "THRESHER_URL='{}'",
    ],
    ids=repr,
)
def test_a_url_is_taken_as_it_was_pasted(hub, pasted, monkeypatch):
    wrapped = f"{hub.url[:60]}\n  {hub.url[60:]}"
    assert exchange(url=pasted.format(wrapped)) == 4
    monkeypatch.setenv("THRESHER_URL", pasted.format(hub.url))
    assert exchange() == 4


def test_every_command_takes_the_url(hub):
    assert hub.ask("status")["release"] == thresher.__version__
    assert hub.ask("doctor")["ok"]
    assert hub.ask("bench", "--sizes=1000", "--densities=1", "--steps=2")
    assert hub.run("url").stdout == f"export THRESHER_URL={hub.url}\n"
    assert hub.run("status", "--url", hub.url, url="nonsense").returncode == 0


def test_what_is_given_overrides_the_environment(hub, monkeypatch):
    def join(**options):
        thresher.Replica(np.ones(4, np.float32), timeout=20, **options).close()

    monkeypatch.setenv("THRESHER_URL", hub.url)
    with thresher.Server(metrics_listen=None) as plain:
        join(servers=plain.address)
        assert hub.run("status", "--servers", plain.address).stdout.startswith(plain.address)
        monkeypatch.setenv("THRESHER_SERVERS", plain.address)
        join(url=hub.url)
        with pytest.raises(ValueError, match="only one of url and servers"):
            join()
        assert "only one of url and servers" in hub.run("status").stderr


def test_no_error_repeats_the_secret(hub):
    url = hub.url
    texts = []
    for options in (
        {"url": url[:-30]},
        {"url": url[:20] + url[21:]},
        {"url": url.replace("thresher://", "")},
        {"url": url + url},
        {"url": url + "x"},
        {"url": url.encode()},
        {"servers": url},
        {"url": url, "job": url},
        {"servers": "127.0.0.1:1", "key": url, "server_keys": url},
        {"url": url, "method": url},
    ):
        with pytest.raises((ValueError, TypeError)) as raised:
            exchange(**options)
        texts.append(str(raised.value))
    assert "cut short or mistyped" in texts[0]
    assert "give that as url" in texts[6]
    for arguments in (("status", url), ("status", "--servers", url), ("pull", url, "--out=x")):
        done = hub.run(*arguments)
        assert done.returncode == 2
        texts.append(done.stdout + done.stderr)
    texts += [hub.run("status", "--help").stdout, hub.log()]
    texts += [ranks.fetch(hub.printed["page"] + name) for name in ("", "jobs.json")]
    texts.append(ranks.fetch(f"http://{hub.printed['metrics_address']}/metrics"))
    assert [text for text in texts if secret_of(url) in text] == []


def test_the_second_url_can_neither_train_nor_forget(hub):
    url = hub.printed["follow_url"]
    with pytest.raises(thresher.Error, match="can only follow and pull") as raised:
        thresher.Replica(np.ones(4, np.float32), url=url, job="taken", elastic=True, timeout=20)
    assert raised.value.cause == "key_refused"
    assert hub.job("taken") == {}
    assert "can only follow and pull" in hub.run("forget", "any", url=url).stderr


def test_the_page_answers_only_to_the_name_of_loopback(hub):
    assert "<html" in ranks.fetch(hub.printed["page"], Host="localhost:1")
    with pytest.raises(urllib.error.HTTPError, match="403"):
        ranks.fetch(hub.printed["page"] + "jobs.json", Host="elsewhere.invalid")


@pytest.mark.parametrize("elastic", [False, True])
def test_logged_numbers_reach_status_the_metrics_and_the_page(hub, elastic):
    name, values = f"logs-{elastic}", np.ones(100, np.float32)
    replica = thresher.Replica(values, url=hub.url, job=name, elastic=elastic)

    def on_page():
        jobs = json.loads(ranks.fetch(hub.printed["page"] + "jobs.json"))["jobs"]
        return next((each for each in jobs if each["name"] == name), {})

    def logs():
        replica.after_step()
        replica.after_step()
        replica.log(loss=torch.tensor(0.25, requires_grad=True), **{'a "b"\n': math.nan})
        return any(point["logged"] for point in on_page().get("history", []))

    eventually(logs)
    assert hub.job(name)["logged"] == {"loss": 0.25, 'a "b"?': None}
    assert "loss 0.25" in hub.run("status").stdout
    metrics = ranks.fetch(f"http://{hub.printed['metrics_address']}/metrics").splitlines()
    [line] = (each for each in metrics if name in each and 'name="loss"' in each)
    assert line.startswith("thresher_job_logged{")
    assert line.endswith(" 0.25")

    with pytest.raises(TypeError, match="loss is a str"):
        replica.log(loss="low")
    with pytest.raises(ValueError, match="at most 16 names"):
        replica.log(**{f"n{number}": 1 for number in range(15)})
    replica.finish()
    eventually(lambda: on_page()["state"] == "finished")


@pytest.mark.slow
def test_the_demo_resumes_a_job_and_compares_with_dense_training():
    command = [ROOT / "scripts/demo", "--bin", BIN, "--steps", "300", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert 100 <= int(re.search(r"the hub holds step (\d+)", done.stderr)[1]) < 300
    runs = json.loads(done.stdout.splitlines()[-1])
    assert min(runs[name]["accuracy"] for name in ("pulled", "dense", "sparse")) > 0.7


@pytest.mark.slow
def test_a_run_survives_kills_of_the_hub_and_all_workers():
    flags = ["--kills=6", "--steps=1200"]
    said = ranks.launch("-m", "bench.faults.outlive", *flags, variables={"PYTHONPATH": str(ROOT)})
    disturbed, undisturbed = map(float, re.findall(r"test loss ([\d.]+)", said))
    assert disturbed < 1.1 * undisturbed
