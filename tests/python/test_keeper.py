"""A job that outlives its workers and its hub."""

import contextlib
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import ranks
import thresher
from hubs import PROGRAM, Trainer, Varied, eventually, kept_step, pulled, start_hub
from models import assert_same_bits
from replicas import Mlp, adamw, attach, train, weights

pytestmark = pytest.mark.slow
JOB = {"job": "test", "elastic": True}


@pytest.fixture
def hub(tmp_path):
    with start_hub(tmp_path) as started:
        yield started


def train_and_vanish(hub, model, **options):
    """Returns the step that the keeper is left with."""
    worker = Trainer(model, url=hub.url, **JOB, **options).attached()
    eventually(lambda: kept_step(hub, "test") > 20)
    worker.end("close").ended()
    eventually(lambda: hub.job("test")["state"] == "stopped")
    return kept_step(hub, "test")


@pytest.mark.parametrize("options", [{}, {"every": 2}, {"send": "gradients"}], ids=str)
def test_a_job_resumes_without_its_workers_and_ends_once(hub, options):
    step = train_and_vanish(hub, Varied(0), **options)
    kept, _ = pulled(hub, "test")
    hub.kill()
    url = hub.url
    hub.start()
    assert hub.url == url

    workers = [Trainer(Varied(1), url=url, **JOB, **options).attached()]
    assert workers[0].first_step == workers[0].first_epoch == step
    assert_same_bits(workers[0].first_weights, kept)
    workers.append(Trainer(Varied(2), url=url, **JOB, **options).attached())
    last = workers[0].replica.step + 150
    for each in workers:
        each.until = last
    first, second = (each.ended() for each in [each.end() for each in workers])
    assert_same_bits(first, second)

    hub.kill()  # At once, since finish() has said that the model is safe.
    hub.start()
    final, done = pulled(hub, "test", url=hub.printed["follow_url"])
    assert_same_bits(final, first)
    assert f"final weights of job 'test', of step {last}" in done.stdout
    Varied(3).load_state_dict(final)

    late = Varied(4)
    optimizer = adamw(late)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    replica = attach(late, optimizer, url=url, state={"scheduler": scheduler}, **JOB, **options)
    assert (replica.step, replica.finished) == (last, True)
    assert_same_bits(weights(late), first)
    with pytest.raises(thresher.Error, match=f"finished at step {last}") as raised:
        train(late, optimizer, 0, 1)
    assert raised.value.cause == "job_finished"
    replica.close()
    assert_same_bits(pulled(hub, "test")[0], first)

    assert hub.run("forget", "test").returncode == 0
    assert not list(hub.directory.glob("*.job"))
    anew = Trainer(Varied(5), url=url, **JOB, **options).attached()
    assert anew.first_step == 0
    anew.end("close").ended()


def test_a_late_worker_sets_its_checkpoint_aside_and_finishes_at_once(hub):
    model = Mlp()
    with attach(model, optimizer := adamw(model), url=hub.url, **JOB) as replica:
        train(model, optimizer, 0, 10)
        checkpoint = weights(model), replica.state_dict()
        train(model, optimizer, 0, 10)
        replica.finish()
    late = Mlp(1)
    with attach(late, adamw(late), url=hub.url, **JOB) as replica:
        late.load_state_dict(checkpoint[0])
        replica.load_state_dict(checkpoint[1])
        replica.sync()
        replica.finish()
        assert replica.step == 20
    assert_same_bits(weights(late), weights(model))


def test_a_kept_job_resumes_with_other_options_but_not_with_another_model(hub):
    step = train_and_vanish(hub, Mlp())
    kept, _ = pulled(hub, "test")
    with pytest.raises(thresher.Error, match=f"keeper holds step {step} of another model") as error:
        Trainer(Varied(), url=hub.url, **JOB).attached()
    assert error.value.cause == "mismatch"
    refused = hub.run("forget", "test")
    assert refused.returncode == 1
    assert "--unfinished" in refused.stderr

    other = Trainer(Mlp(1), url=hub.url, density=0.3, grain=16, every=3, **JOB).attached()
    assert other.first_step == step
    assert_same_bits(other.first_weights, kept)
    assert hub.run("forget", "test", "--unfinished").returncode == 1  # It has a worker.
    eventually(lambda: kept_step(hub, "test") > step + 20)
    other.end("close").ended()
    eventually(lambda: hub.run("forget", "test", "--unfinished").returncode == 0)
    assert hub.job("test") == {}


def test_a_checkpoint_of_another_run_does_not_replace_a_kept_job(hub):
    model = Mlp()
    with attach(model, optimizer := adamw(model), url=hub.url, **JOB) as replica:
        train(model, optimizer, 0, 30)
        replica.sync()
        foreign = replica.state_dict()
        eventually(lambda: train(model, optimizer, 0, 1) or kept_step(hub, "test"))
    eventually(lambda: hub.run("forget", "test", "--unfinished").returncode == 0)
    step = train_and_vanish(hub, Mlp())
    state = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer := adamw(model), 0.9999)}
    with (
        attach(model, optimizer, url=hub.url, state=state, **JOB) as replica,
        pytest.raises(thresher.Error, match="another run"),
    ):
        replica.load_state_dict(foreign)
    assert kept_step(hub, "test") == step


def test_a_fixed_job_of_the_same_name_leaves_a_kept_one_alone(hub):
    step = train_and_vanish(hub, Mlp())
    kept, _ = pulled(hub, "test")
    fixed = Trainer(Mlp(1), url=hub.url, job="test", rank=0, world_size=1).attached()
    eventually(lambda: fixed.replica.step > 200)
    assert "of step" in pulled(hub, "test")[1].stdout
    fixed.end().ended()
    assert [each.suffix for each in hub.directory.glob("*.job*")] == [".job"]
    resumed = Trainer(Mlp(2), url=hub.url, **JOB).attached()
    assert resumed.first_step == step
    assert_same_bits(resumed.first_weights, kept)
    resumed.end("close").ended()


class WithTeacher(Mlp):
    """More of its frozen weights change in each step than one snapshot has room for."""

    def __init__(self, seed):
        super().__init__(seed)
        parts = (torch.full((9_000_000 + number,), float(seed)) for number in range(4))
        self.teacher = torch.nn.ParameterList(parts).requires_grad_(False)

    def forward(self, inputs):
        for each in self.teacher:
            each.data[0] += 1
        return super().forward(inputs)


def test_a_job_with_a_large_teacher_resumes(hub):
    worker = Trainer(WithTeacher(1), url=hub.url, **JOB).attached()
    eventually(lambda: kept_step(hub, "test"))
    first, _ = pulled(hub, "test")
    eventually(lambda: pulled(hub, "test")[0]["teacher.3"][0] > first["teacher.3"][0], 120)
    worker.end("close").ended()
    resumed = Trainer(WithTeacher(2), url=hub.url, **JOB).attached()
    assert [each[1] for each in resumed.model.teacher] == [1] * 4
    final = resumed.end().ended()
    assert_same_bits(pulled(hub, "test")[0], final)


def test_a_damaged_file_is_never_taken_for_no_job(hub):
    train_and_vanish(hub, Mlp())
    hub.kill()
    [path] = hub.directory.glob("*.job")
    damaged = bytearray(path.read_bytes())
    damaged[3000] ^= 1
    path.write_bytes(damaged)
    hub.start()
    refused = hub.run("pull", "test", "--out", str(hub.directory / "model"), "--timeout=30")
    assert "checksum" in refused.stderr
    with pytest.raises(thresher.Error, match=f"cannot read .*{path.name}.*checksum"):
        Trainer(Mlp(), url=hub.url, **JOB).attached()
    assert path.read_bytes() == damaged


def test_a_newcomer_gets_the_model_from_the_keeper(hub):
    def join():
        values = np.random.default_rng().random(2_000_000, np.float32)
        return thresher.Replica(values, url=hub.url, compression=10_000, **JOB), values

    with contextlib.ExitStack() as cleanup, ThreadPoolExecutor(1) as pool:
        member, values = join()
        cleanup.enter_context(member)

        def steps_until(condition):
            while not condition():
                values[::1000] += 1e-3
                member.after_step()

        steps_until(pool.submit(eventually, lambda: kept_step(hub, "test")).done)
        before, joining = member.sent_bytes, pool.submit(join)
        steps_until(joining.done)
        newcomer = cleanup.enter_context(joining.result()[0])
        assert newcomer.received_bytes > values.nbytes
        assert member.sent_bytes - before < values.nbytes / 4


@pytest.mark.parametrize("limit", ["disk", "flag"])
def test_a_full_disk_keeps_what_it_had_and_the_job_goes_on(tmp_path, limit):
    with contextlib.ExitStack() as cleanup:
        if limit == "disk":
            ranks.need_namespaces()
            (directory := tmp_path / "hub").mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", directory], check=True)
            cleanup.callback(subprocess.run, ["umount", directory], check=True)
        hub = cleanup.enter_context(
            start_hub(tmp_path, f"--keep-bytes={'2MiB' if limit == 'flag' else '1GiB'}")
        )
        worker = Trainer(Mlp(), url=hub.url, **JOB).attached()
        eventually(lambda: kept_step(hub, "test"))
        with contextlib.suppress(OSError):
            (filler := hub.directory / "filler").write_bytes(bytes(2 << 20))
        error = eventually(lambda: hub.job("test")["kept"]["error"])
        assert ("No space left" if limit == "disk" else "--keep-bytes") in error
        step = kept_step(hub, "test")
        eventually(lambda: worker.replica.step > step + 100)
        worker.end("close").ended()

        hub.kill()
        hub.start()
        worker = Trainer(Mlp(1), url=hub.url, **JOB).attached()
        assert worker.first_step == step
        final = worker.end().ended()
        assert_same_bits(pulled(hub, "test")[0], final)  # From the keeper's memory.
        filler.unlink()
        eventually(lambda: hub.job("test")["kept"]["finished"])
        hub.kill()
        hub.start()
        assert_same_bits(pulled(hub, "test")[0], final)


@pytest.mark.parametrize("job", ["a", "b"])  # Their lead shards differ.
def test_one_keeper_serves_several_shards_and_keeps_clients_apart(tmp_path, job):
    (shard_public, shard_secret), *clients = (thresher.generate_keys() for _ in range(3))
    flags = ["--key", shard_secret, "--allowed-keys", " ".join(public for public, _ in clients)]

    def serve(listen, *more):
        command = [*PROGRAM, "serve", "--json", "--listen", listen, *flags, *more]
        shard = cleanup.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        cleanup.callback(shard.kill)
        return shard, json.loads(shard.stdout.readline())["address"]

    def run(client, *arguments):
        access = ["--servers", servers, "--key", clients[client][1], "--server-keys", shard_public]
        return subprocess.run([*PROGRAM, *arguments, *access], capture_output=True, text=True)

    def kept():
        jobs = json.loads(run(0, "status", "--json").stdout.splitlines()[0])["jobs"]
        return jobs and (jobs[0]["kept"] or {}).get("step")

    with contextlib.ExitStack() as cleanup:
        keep = ["--keep", str(tmp_path / "kept")]
        shards = [serve("127.0.0.2:0", *keep), serve("127.0.0.3:0")]
        servers = ",".join(address for _, address in shards)
        url = run(0, "url").stdout
        worker = Trainer(Varied(), url=url, job=job, elastic=True).attached()
        eventually(lambda: (kept() or 0) > 20)
        worker.end("close").ended()
        for shard, _ in shards:
            shard.kill()
            shard.wait()
        shards = [serve(shards[0][1], *keep), serve(shards[1][1])]

        out = str(tmp_path / "model.safetensors")
        assert "does not exist" in run(1, "pull", job, "--out", out).stderr
        assert run(0, "pull", job, "--out", out).returncode == 0
        step = kept()
        worker = Trainer(Varied(1), url=url, job=job, elastic=True).attached()
        assert worker.first_step == step
        final = worker.end().ended()
        late = Trainer(Varied(2), url=url, job=job, elastic=True).attached()
        assert_same_bits(late.end().ended(), final)


def test_a_hub_of_version_1_opens(tmp_path):
    sample = Path(__file__).parents[1] / "data" / "hub_v1"
    shutil.copytree(sample, tmp_path / "hub")
    expected = json.loads((sample / "expected.json").read_text())
    with start_hub(tmp_path, "--advertise=hub.invalid") as hub:
        assert hub.url.partition("@")[0] == expected["keys"]
        hub.url = f"{expected['keys']}@{hub.printed['address']}"
        tensors, _ = pulled(hub, "test")
        assert {
            name: each.double().sum().item() for name, each in tensors.items()
        } == pytest.approx(expected["sums"], rel=1e-12)
        [job] = json.loads(ranks.fetch(hub.printed["page"] + "jobs.json"))["jobs"]
        assert len(job["history"]) == expected["points"]

        worker = Trainer(Varied(1), url=hub.url, **JOB).attached()
        assert worker.first_step == worker.first_epoch == expected["step"]
        assert_same_bits(worker.first_weights, tensors)
        worker.end().ended()
