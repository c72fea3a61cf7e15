"""The real programs, started as the admitted pods say."""

import importlib.util
import json
import os
import re
import sys
from functools import partial
from pathlib import Path

import pytest

from cluster import (
    apply,
    evict,
    helm_install,
    kubectl,
    live_pods,
    name_of,
    report_exit,
    wait_for_pods,
)
from commands import DEPLOY, ROOT, require, run, run_documented, until
from kubelet import Image, Kubelet, python_files
from testbed.hosts import hosts

DATA = "/usr/share/datasets/fashion-mnist"


@pytest.fixture
def kubelet(_sandbox, namespace, image_root, tmp_path):
    dockerfile = (DEPLOY / "image/Dockerfile").read_text()
    # One by one, so that a volume can be mounted in any directory.
    files = [path for path in image_root.rglob("*") if path.is_file()]
    shard = Image(
        {f"/{path.relative_to(image_root)}": path for path in files},
        json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile, re.MULTILINE)[1]),
    )
    with hosts(6) as made:
        kubelet = Kubelet({"thresher": shard}, made, tmp_path)
        yield kubelet
        kubelet.close()


@pytest.fixture
def _training_image(kubelet, tmp_path):
    """This machine's Python, laid out as deploy/training/Dockerfile lays out its own."""
    for module in ("torch", "thresher"):
        require(importlib.util.find_spec(module), f"{module} cannot be imported")
    require(Path(DATA).is_dir(), f"there is no {DATA}")
    (tmp_path / "passwd").write_text("trainer:x:65532:65532::/tmp:/bin/sh\n")
    files = {"/app": ROOT / "examples/pytorch", "/etc/passwd": tmp_path / "passwd"}
    # The package in the build directory links to its sources.
    files |= python_files() | {str(ROOT / "python"): ROOT / "python"}
    environment = {
        "PATH": f"{sys.prefix}/bin:{sys.base_prefix}/bin:/usr/local/bin:/usr/bin",
        "PYTHONPATH": str(Path(importlib.util.find_spec("thresher").origin).parents[1]),
        "HOME": "/tmp",
    }
    kubelet.images["thresher-train"] = Image(files, environment=environment, workdir="/app")


@pytest.fixture
def keys(namespace, image_root, tmp_path):
    """The directory of the keys, which are also in the namespace's Secrets."""
    directory = tmp_path / "keys"
    directory.mkdir()
    run_documented("keygen worker", directory)
    return directory


def shows_the_job(pod, port):
    assert pod.process.poll() is None
    return 'job_name="train"' in pod.fetch(port, "/metrics")[1]


@pytest.mark.usefixtures("keys")
def test_probes_fail_when_the_event_loop_is_stuck(kubelet):
    apply("-k", DEPLOY / "base")
    wait_for_pods(4)
    kubelet.sync()
    shard, *_ = kubelet.running("shard")
    until(lambda: shard.probe("readinessProbe") == 200, "the shard to be ready")
    assert shard.probe("livenessProbe") == 200

    os.mkfifo(shard.directory / "fifo")  # The loop blocks when it opens this.
    (shard.directory / "fifo").replace(shard.directory / "keys/allowed.pub")
    until(lambda: shard.probe("livenessProbe") == 503, "the probe to fail", 15)
    assert shard.probe("readinessProbe") == 503


@pytest.mark.usefixtures("_training_image")
def test_a_job_trains_through_a_rotation_of_the_shards_key(kubelet, keys):
    apply("-k", DEPLOY / "overlays/train-cpu")
    wait_for_pods(6)
    kubelet.sync()
    trainers = kubelet.running("train")

    def losses():
        return re.findall(r"loss (\S+)  density 1.00%", trainers[0].log())

    def every_shard_has_the_job():
        assert [pod.process.poll() for pod in trainers] == [None, None]
        return all(shows_the_job(pod, "metrics") for pod in kubelet.running("shard"))

    until(every_shard_has_the_job, "the job to start", 120)
    old = {pod.name for pod in kubelet.running("shard")}
    run_documented("keygen next", keys)
    kubelet.sync()
    run_documented("rollout restart", keys)
    until(lambda: not old & set(map(name_of, live_pods())), "the rollout")
    wait_for_pods(6)
    kubelet.sync()

    until(every_shard_has_the_job, "the job to reach the new shards")
    reports = len(losses())
    until(lambda: len(losses()) > reports, "more steps")
    assert float(losses()[-1]) < 1.5  # Chance is 2.3.


@pytest.mark.usefixtures("_training_image", "keys")
def test_elastic_workers_are_scaled_up_and_leave_cleanly(kubelet):
    helm_install("--set=shards=1", "--set=workers.enabled=true", "--set=workers.replicas=1")
    wait_for_pods(2)
    kubelet.sync()
    [shard], [first] = kubelet.running("shard"), kubelet.running("train")
    until(lambda: "workers 1" in first.log(), "the first worker to train", 120)
    helm_install("--reset-then-reuse-values", "--set=workers.replicas=2")
    wait_for_pods(3)
    kubelet.sync()
    [second] = [pod for pod in kubelet.running("train") if pod is not first]
    until(lambda: "workers 2" in second.log(), "the second to train too", 120)
    assert int(re.search(r"member 1 begins at step (\d+)", second.log())[1]) >= 50

    first.terminate()
    assert first.process.wait(30) == 143
    until(lambda: "workers 1" in second.log(), "the second to go on alone")
    drops = re.findall(
        r'_drops_total{cause="(\w+)".*} [1-9]', shard.fetch("metrics", "/metrics")[1]
    )
    assert drops == ["left"]


@pytest.mark.usefixtures("_training_image")
def test_an_elastic_job_outlives_all_of_its_pods_and_completes(kubelet, keys, tmp_path):
    def start_pods():
        wait_for_pods(3)
        kubelet.sync()
        (worker,) = kubelet.running("train")
        until(lambda: "begins" in worker.log() or worker.process.poll(), "a worker", 120)
        began = re.search(r"begins at step (\d+)", worker.log())
        assert began, worker.log()
        return worker, int(began[1])

    def train_to_the_end(worker):
        assert worker.process.wait(240) == 0
        report_exit(worker.manifest, 0)
        kubectl("wait", "--for=condition=Complete", "jobs", "--all")
        del kubelet.pods[worker.name]
        return float(re.search(r"accuracy (\S+)", worker.log())[1])

    workers = "workers.enabled=true,workers.replicas=1,workers.args={--steps=2000}"
    helm_install("--set=shards=2", f"--set={workers}")
    worker, step = start_pods()
    assert step == 0
    until(lambda: "step 600 " in worker.log(), "600 steps", 120)
    for pod in live_pods():
        evict(pod)
    kubelet.sync()
    report_exit(worker.manifest, worker.process.returncode)

    worker, step = start_pods()
    assert 200 < step < 2000  # The keeper lacks the steps that were under way.
    accuracy = train_to_the_end(worker)
    assert accuracy > 0.8

    # Other arguments make a new Job, which finds nothing left to do.
    helm_install("--reuse-values", "--set=workers.args={--steps=2000,--batch-size=8}")
    worker, step = start_pods()
    assert step == 2000
    assert train_to_the_end(worker) == accuracy

    shards = kubelet.running("shard")
    servers = ",".join(f"{pod.host.address}:7470" for pod in shards)
    pull = ["thresher", "pull", "train", "--out", tmp_path / "model", "--servers", servers]
    pull += ["--key=worker.key", "--server-keys=shard.pub", "--json"]
    pulled = json.loads(run(*shards[0].host.prefix, *pull, cwd=keys))
    assert (pulled["step"], pulled["finished"]) == (2000, True)


@pytest.mark.usefixtures("_training_image")
def test_a_job_trains_with_embedded_shards(kubelet):
    apply("-k", DEPLOY / "overlays/train-embedded")
    wait_for_pods(2)
    kubelet.sync(training_args=["--steps=200"])
    trainers = kubelet.running("train")

    for pod in trainers:
        until(partial(shows_the_job, pod, "shard-metrics"), f"the metrics of {pod.name}", 120)
    assert [pod.process.wait(120) for pod in trainers] == [0, 0]
    assert float(re.search(r"accuracy (\S+)", trainers[0].log())[1]) > 0.6
