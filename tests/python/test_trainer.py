"""The callback for Hugging Face's Trainer."""

import collections
import contextlib
import json
import math
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ranks
import thresher.torch
from replicas import in_threads
from trainers import KINDS, Killed, Net, Stream, as_under_torchrun, rows, weights

pytestmark = pytest.mark.slow


def make(directory, options, *, events=None, **settings):
    """`events` are called before thresher's callback, with the step."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from thresher.integrations.transformers import ThresherCallback

    as_under_torchrun()
    watcher = TrainerCallback()
    for name, call in (events or {}).items():
        setattr(watcher, name, lambda args, state, control, call=call, **kw: call(state, kw))
    defaults = {"max_steps": 12, "save_steps": 3, "save_total_limit": 1, "logging_steps": 4}
    defaults |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    arguments = TrainingArguments(
        str(directory), use_cpu=True, learning_rate=0.02, disable_tqdm=True, **defaults | settings
    )
    callbacks = [watcher] + ([] if options is None else [ThresherCallback(**options)])
    return Trainer(
        Net(), arguments, train_dataset=rows(), eval_dataset=rows(8), callbacks=callbacks
    )


def trained(trainer, resume=None):
    dist.barrier()
    trainer.train(resume_from_checkpoint=resume)
    dist.barrier()
    return weights(trainer.model)


def kill_at(step):
    def kill(state, _):
        if state.global_step == step:
            raise Killed

    return kill


def kill_after_saving(trainer, step):
    """Once the Trainer has removed its older checkpoint, and before the callback goes on."""

    def save_and_kill(*arguments):
        save(*arguments)
        kill_at(step)(trainer.state, None)

    save, trainer._save_checkpoint = trainer._save_checkpoint, save_and_kill


def resume_each_kind(rank, path):
    for kind, options in KINDS.items():
        logs = []
        events = {"on_log": lambda _, given, logs=logs: logs.append(dict(given["logs"]))}
        trainer = make(path / kind / "whole", options, events=events)
        unbroken = trained(trainer)
        assert logs[2]["loss"] < logs[0]["loss"]
        assert 0 < logs[2]["thresher/density"] < 0.5
        assert logs[2]["thresher/workers"] == 2
        assert trainer.state.log_history[2]["thresher/sent_bytes"] > 0
        assert trainer.args.max_grad_norm == 1
        assert [each.name for each in (path / kind / "whole").iterdir()] == ["checkpoint-12"]

        early = make(path / kind / "early", options, events={"on_step_end": kill_at(5)})
        late = make(path / kind / "late", options)
        kill_after_saving(late, 9)
        for broken in early, late:
            with pytest.raises(Killed):
                trained(broken)
            with pytest.raises(ValueError, match="make a new Trainer"):
                trained(broken)
            assert trained(make(broken.args.output_dir, options), resume=True) == unbroken, kind
        yield unbroken


def listed(rank, function, *arguments):
    return list(function(rank, *arguments))


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    first, second = ranks.run(listed, 2, resume_each_kind, tmp_path)
    assert first == second
    hook, updates, gradients = first
    assert hook == gradients != updates


def clip_and_train_again(rank, path):
    hook = KINDS["hook"]
    taken = trained(make(path / "a", hook, max_grad_norm=0.5))
    assert taken == trained(make(path / "b", hook | {"max_grad_norm": 0.5}, max_grad_norm=0))
    assert taken != trained(make(path / "c", hook, max_grad_norm=0))

    best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
    for kind, options in KINDS.items():
        trainer = make(path / kind, options, greater_is_better=True, **best)
        worst = trained(trainer)
        assert trainer.state.best_global_step < 12
        assert trained(trainer) != worst
        yield weights(trainer.model)


def test_clipping_is_taken_over_and_a_trainer_can_train_again(tmp_path):
    first, second = ranks.run(listed, 2, clip_and_train_again, tmp_path)
    assert first == second


def stop_early_and_save_unasked(rank, path):
    from transformers import EarlyStoppingCallback

    by_epoch = {"eval_strategy": "epoch", "save_strategy": "best", "max_steps": 40}
    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    trainer = make(path / "early", KINDS["updates"], **by_epoch | best)
    trainer.add_callback(EarlyStoppingCallback())
    trained(trainer)
    assert trainer.state.global_step < 40
    assert (Path(trainer.state.best_model_checkpoint) / f"thresher/rank{rank}-of-2.pt").exists()

    def save(state, _):  # As the Trainer does on SIGTERM.
        if state.global_step == 5:
            trainer._save_checkpoint(trainer.model, trial=None)

    trainer = make(path / "signal", KINDS["hook"], events={"on_step_end": save}, save_strategy="no")
    unbroken = trained(trainer)
    assert trained(make(path / "signal", KINDS["hook"]), resume=True) == unbroken


def test_early_stopping_and_every_kind_of_checkpoint(tmp_path):
    ranks.run(stop_early_and_save_unasked, 2, tmp_path)


def train_alone(rank, path):
    return trained(make(path, KINDS["hook"] | {"check_replicas": False}))


def test_the_options_of_the_hook_serve_one_process_too(tmp_path):
    assert ranks.run(train_alone, 1, tmp_path) != [weights(Net())]


def skips_steps_alone(rank, path, kind):
    def scaled(folder):
        """Accelerate makes a scaler only for a GPU."""

        def overflow(state, given):
            if rank == 1 and state.global_step in (1, 4, 9):
                next(given["model"].parameters()).grad[0, 0] = torch.inf

        def compare(state, _):
            assert trainer.callback_handler.callbacks[2].exchange.step == state.global_step

        events = {"on_substep_end": overflow, "on_step_end": compare}
        options = KINDS[kind] | {"timeout": 20}
        trainer = make(path / folder, options, events=events, max_grad_norm=0, logging_steps=1)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        return trainer

    unbroken = trained(whole := scaled("whole"))
    kill_after_saving(broken := scaled("broken"), 6)
    with pytest.raises(Killed):
        trained(broken)
    resumed = scaled("broken")
    assert trained(resumed, resume=True) == unbroken
    for each in (whole, resumed):
        assert each.accelerator.scaler.get_scale() == 2 ** (13 if rank == 1 else 16)
    return unbroken


@pytest.mark.parametrize("kind", ["updates", "gradients"])
def test_fp16_trains_and_resumes_when_one_rank_skips_steps(tmp_path, kind):
    first, second = ranks.run(skips_steps_alone, 2, tmp_path, kind)
    assert first == second != weights(Net())


def resume_from_others(rank, path):
    hook = KINDS["hook"]
    trained(make(path / "dense", None, max_steps=3))
    assert trained(make(path / "dense", hook), resume=True) != weights(Net())

    trained(make(path / "two", hook, max_steps=6))
    with pytest.raises(ValueError, match="saved with a hook, and these options give a replica"):
        trained(make(path / "two", KINDS["updates"]), resume=True)
    dist.barrier()  # Rank 1 may still be reading what rank 0 is about to remove.
    if rank == 0:
        shutil.rmtree(path / "two/checkpoint-6/thresher")
    with pytest.raises(FileNotFoundError, match=r"thresher's part of .*checkpoint-6 is missing"):
        trained(make(path / "two", hook), resume=True)
    trained(make(path / "replicas", KINDS["updates"], max_steps=6))


def resume_alone(rank, path):
    folder = path / "replicas/checkpoint-6/thresher"
    shutil.move(folder / "rank1-of-2.pt", path)
    with pytest.raises(FileNotFoundError, match=r"lacks rank1-of-2\.pt"):
        trained(make(path / "replicas", KINDS["updates"]), resume=True)
    shutil.move(path / "rank1-of-2.pt", folder)
    trainer = make(path / "replicas", KINDS["updates"])
    trained(trainer, resume=True)
    return trainer.callback_handler.callbacks[-2].exchange.step


def test_checkpoints_of_other_runs(tmp_path):
    ranks.run(resume_from_others, 2, tmp_path)
    assert ranks.run(resume_alone, 1, tmp_path) == [12]


def site(rank, path, number, options):
    def pace(state, _):
        (path / f"step{state.global_step}").touch()
        steps.append(state.global_step)
        if options.get("elastic") and not (path / "joined").exists():
            time.sleep(0.1)
        if number == 1:
            (path / "joined").touch()

    steps = []
    elastic = {"max_steps": 300, "save_strategy": "no"} if options.get("elastic") else {}
    trainer = make(
        path / str(number), options, events={"on_step_end": pace}, data_seed=number, **elastic
    )
    while elastic and number == 1 and not (path / "step5").exists():
        time.sleep(0.1)
    end, log = trained(trainer), trainer.state.log_history
    if elastic:  # A newcomer's mean loss is over the steps that it has taken.
        assert min(each["loss"] for each in log[:-1]) <= log[-1]["train_loss"]
        assert log[0]["loss"] > 0.1 * log[1]["loss"]
    return end, steps[0], trainer.lr_scheduler.get_last_lr()


@pytest.mark.parametrize("elastic", [False, True])
def test_sites_end_with_the_same_weights(tmp_path, elastic):
    def run(number):
        place = {"elastic": True, "job": "test"} if elastic else {"rank": number, "world_size": 2}
        options = {"servers": shard.address, "density": 0.1, **place}
        return ranks.run(site, 1, tmp_path, number, options)[0]

    with thresher.Server(metrics_listen=None) as shard:
        first, second = in_threads(run, 2)
    assert first[0] == second[0] != weights(Net())
    assert (second[1] > 5) == elastic
    assert first[2] == second[2] == [0, 0]


def unequal_site(rank, path, number, options):
    def note(event):
        return lambda state, _: done[event].append(state.global_step)

    def step(state, _):
        time.sleep(0.15 if number else 0.01)

    done = {"on_save": [], "on_evaluate": [], "on_epoch_end": [], "on_step_end": []}
    events = {name: note(name) for name in done} | {"on_step_begin": step}
    settings = {"max_steps": 150, "save_steps": 50, "eval_strategy": "steps", "eval_steps": 60}
    settings |= {"per_device_train_batch_size": 4 - 2 * number, "save_total_limit": None}
    trainer = make(path / str(number), options, events=events, **settings)
    trainer.train_dataset = rows(360)
    labels = []
    trainer.model.register_forward_pre_hook(
        lambda model, _, given: labels.extend(given["labels"].tolist() * model.training),
        with_kwargs=True,
    )
    end = trained(trainer)
    samples = next(
        c for c in trainer.callback_handler.callbacks if hasattr(c, "exchange")
    ).exchange.samples
    return end, done, labels, samples, trainer.lr_scheduler.get_last_lr()


def test_a_slow_site_skips_steps_but_no_save_evaluation_or_end(tmp_path):
    def run(number):
        options = {"servers": shard.address, "elastic": True, "job": "test", "world_size": 2}
        return ranks.run(unequal_site, 1, tmp_path, number, options)[0]

    with thresher.Server(metrics_listen=None) as shard:
        fast, slow = in_threads(run, 2)
    assert fast[0] == slow[0]
    assert len(slow[1]["on_step_end"]) < 75
    for _, done, _, _, rates in (fast, slow):
        assert [step // 50 for step in done["on_save"]] == [1, 2, 3]
        assert [step // 60 for step in done["on_evaluate"]] == [1, 2, 2]
        assert done["on_step_end"][-1] == 150
        assert rates == [0, 0]
    assert len(slow[1]["on_epoch_end"]) == 2  # An epoch of its own has 90 steps.
    assert (fast[3], slow[3]) == (8, 4)
    assert not set(fast[2][:200]) & set(slow[2][:8])


def resume_site(rank, path, number, options):
    def state(name, resume=None, **settings):
        trainer = make(
            path / f"{name}{number}",
            options | {"job": name},
            data_seed=number,
            **settings,
        )
        trained(trainer, resume)
        return [each.tolist() for each in trainer.model.state_dict().values()]

    unbroken = state("run", save_total_limit=None)
    assert state("again", str(path / f"run{number}/checkpoint-9")) == unbroken


def test_sites_resume_with_their_own_buffers(tmp_path):
    def run(number):
        options = {"servers": shard.address, "density": 0.1, "rank": number, "world_size": 2}
        ranks.run(resume_site, 1, tmp_path, number, options)

    with thresher.Server(metrics_listen=None) as shard:
        in_threads(run, 2)


def two_sites(function, *arguments, ranks_each=1):
    """Calls function(rank, site, options, *arguments), and returns each site's first result."""

    def run(site):
        options = {"servers": shard.address, "density": 0.1, "rank": site, "world_size": 2}
        return ranks.run(function, ranks_each, site, options, *arguments)[0]

    with thresher.Server(metrics_listen=None) as shard:
        return in_threads(run, 2)


def everything(model):
    return [each.tolist() for each in model.state_dict().values()]


def reads_data(rank, site, options, path):
    seen = {}
    for kind in (
        "shuffled",
        "grouped",
        "streamed",
        "streamed by workers",
        "own stream",
        "undivided",
    ):
        settings = {"max_steps": 3, "save_strategy": "no"}
        settings |= {"dataloader_num_workers": int("workers" in kind)}
        own = options | {"job": kind, "divide_data": kind != "undivided"}
        trainer = make(path / f"{kind}{site}", own, **settings)
        if kind == "grouped":
            trainer._get_train_sampler = lambda *_: grouped_by_length()
        elif "stream" in kind:
            trainer.train_dataset = Stream()
            trainer.train_dataset.first = 32 * site * ("own" in kind)
        labels = seen[kind] = []
        trainer.model.register_forward_pre_hook(
            lambda _, __, given, labels=labels: labels.extend(given["labels"].tolist()),
            with_kwargs=True,
        )
        trained(trainer)
    return seen


def grouped_by_length():
    from transformers.trainer_pt_utils import LengthGroupedSampler

    return LengthGroupedSampler(4, lengths=list(range(1, 65)))


def test_sites_read_different_data_with_no_setting(tmp_path):
    first, second = two_sites(reads_data, tmp_path)
    assert first.pop("undivided") == second["undivided"]
    assert second["own stream"] == [float(each["labels"]) for each in rows()[32:56]]
    for kind, labels in first.items():
        assert len({*labels, *second[kind]}) == 2 * 3 * 2 * 4, kind


def scores_and_stops(rank, site, options, path):
    from safetensors.torch import load_file
    from transformers import EarlyStoppingCallback

    def run(name, *, validation=None, events=None, **settings):
        every = {"eval_strategy": "steps", "eval_steps": 3, "save_total_limit": None}
        trainer = make(
            path / f"{name}{site}", options | {"job": name}, events=events, **every | settings
        )
        trainer.eval_dataset = validation or trainer.eval_dataset
        if settings.get("load_best_model_at_end"):
            trainer.add_callback(EarlyStoppingCallback(2))
        trained(trainer)
        return trainer

    whole = run("whole")
    scores = [each["eval_loss"] for each in whole.state.log_history if "eval_loss" in each]
    saved = [load_file(path / f"whole{site}/checkpoint-{n}/model.safetensors") for n in (6, 12)]
    torch.testing.assert_close(saved[1], whole.model.state_dict(), rtol=0, atol=0)

    # Training makes the score on the second site's own data worse.
    own = [row | {"labels": (1 - 2 * site) * row["labels"]} for row in rows(8)]
    early = run("early", validation=own, max_steps=90, load_best_model_at_end=True)
    assert early.state.global_step < 60

    def spoil(state, given):
        given["model"].layers[0].bias.data += site

    def reset(state, given):
        given["model"].layers[2].bias.data.fill_(50)

    changed = run("changed", events={"on_train_end": spoil, "on_evaluate": reset}, eval_steps=9)
    assert changed.model.layers[2].bias > 40
    ends = [(everything(each.model), each.state.global_step) for each in (whole, early, changed)]
    return scores, [each.tolist() for each in saved[0].values()], ends


@pytest.mark.parametrize("ranks_each", [1, 2])
def test_sites_score_and_save_one_model_stop_together_and_end_equal(tmp_path, ranks_each):
    first, second = two_sites(scores_and_stops, tmp_path, ranks_each=ranks_each)
    assert first == second


def stops_alone_and_resumes(rank, site, options, path):
    def stop(state, _):
        if site == 0 and state.global_step == 6:
            trainer.control.should_training_stop = True

    trainer = make(path / str(site), options, events={"on_step_end": stop}, max_steps=30)
    trained(trainer)
    resumed = make(path / str(site), options | {"job": "again"}, max_steps=30)
    return trainer.state.global_step, trained(resumed, resume=True)


def test_sites_resume_after_one_has_stopped_them(tmp_path):
    first, second = two_sites(stops_alone_and_resumes, tmp_path)
    assert first == second
    assert 6 < first[0] < 12


def resumes_without_a_copy(rank, site, options, path):
    def begin(*_):
        traffic.append(trainer.callback_handler.callbacks[-2].exchange.received_bytes)

    traffic = []
    for resume in (False, True):
        own = options | {"job": str(resume)}
        settings = {"max_steps": 6 + resume, "save_total_limit": None}
        trainer = make(path / str(site), own, events={"on_step_begin": begin}, **settings)
        trainer.model.unused = torch.nn.Parameter(torch.full((10**5,), float(site)))
        traffic.clear()
        trained(trainer, resume and str(path / f"{site}/checkpoint-3"))
    return traffic[0]


def test_a_resume_does_not_copy_the_model(tmp_path):
    assert max(two_sites(resumes_without_a_copy, tmp_path)) < 5000


class Hub(NamedTuple):
    options: dict  # Of a callback that trains there.
    page: str

    def job(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.page.rstrip('/')}/jobs.json", timeout=30) as response:
            jobs = json.load(response)["jobs"]
        return jobs[0] if jobs else {}  # A job is listed within a second of its start.

    def kept(self):
        return self.job().get("kept") or {"step": 0, "finished": False}

    def wait_for(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, self.job()
            time.sleep(0.1)

    def check_last_means(self, logged):
        """At its end a job shows, for each name, the mean of the values of its last moments."""
        self.wait_for(lambda: self.kept()["finished"])
        for name, values in logged.items():
            means = [statistics.mean(values[first:]) for first in range(len(values))]
            self.wait_for(lambda n=name, m=means: self.last_mean(n) in m)

    def last_mean(self, name):
        return pytest.approx(self.job()["logged"].get(name, math.nan), rel=1e-5)

    def die_once_kept(self, step):
        """Call it in each step."""
        time.sleep(0.05)
        if self.kept()["step"] >= step:
            os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def running_hub(path):
    command = [sys.executable, "-m", "thresher", "up", "--json", "--dir", path / "hub"]
    listen = ["--listen", "127.0.0.1:0", "--page-listen", "127.0.0.1:0"]
    with subprocess.Popen([*command, *listen], stdout=subprocess.PIPE) as process:
        try:
            printed = json.loads(process.stdout.readline())
            yield Hub({"url": printed["url"], "elastic": True, "job": "test"}, printed["page"])
        finally:
            process.kill()


@contextlib.contextmanager
def noting_logs():
    """Yields the values that replicas are given to log, by name."""
    noted, log = collections.defaultdict(list), thresher.torch.Replica.log

    def note(replica, **numbers):
        log(replica, **numbers)
        for name, value in numbers.items():
            noted[name].append(value)

    with mock.patch.object(thresher.torch.Replica, "log", note):
        yield noted


def logs_losses(rank, path, hub):
    every = {"eval_strategy": "steps", "eval_steps": 6, "logging_steps": 1, "save_strategy": "no"}
    trainer = make(path, hub.options, **every)
    trainer.label_names = ["labels"]
    trainer.eval_dataset = {"a": rows(8), "too long" * 8: rows(8)}
    with noting_logs() as noted:
        trained(trainer)
    history = trainer.state.log_history
    own = {name: [each[name] for each in history if name in each] for name in noted}
    return dict(noted), own


def test_the_losses_reach_the_hub(tmp_path):
    with running_hub(tmp_path) as hub:
        [(noted, own)] = ranks.run(logs_losses, 1, tmp_path, hub)
        assert {name: len(each) for name, each in noted.items()} == {"loss": 12, "eval_a_loss": 2}
        assert noted == {name: pytest.approx(each) for name, each in own.items()}
        hub.check_last_means(own)


def test_losses_wait_for_a_busy_device_and_none_is_lost(monkeypatch):
    from thresher.integrations import _losses

    arrival = mock.Mock(**{"query.return_value": False})
    monkeypatch.setattr(_losses, "_to_host", lambda value: (value, arrival))
    report = mock.Mock()
    losses = _losses.Losses(report)
    for loss in (8.0, 4.0, 2.0):
        losses.add(torch.tensor(loss))
        losses.end_step()
    assert not report.called
    assert not arrival.synchronize.called
    arrival.synchronize.side_effect = lambda: arrival.query.configure_mock(return_value=True)
    losses.flush()
    assert report.mock_calls == [mock.call(loss=8), mock.call(loss=3)]

    losses.add_scores({f"eval_{number}_loss": 1 for number in range(20)})
    assert report.call_count == 2 + 7


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_logging_a_loss_does_not_wait_for_the_gpu():
    from thresher.integrations._losses import Losses

    report, loss = mock.Mock(), torch.full((), 3.0, device="cuda")
    losses = Losses(report)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(10):
            losses.add(loss)
            losses.end_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    losses.flush()
    assert {call.kwargs["loss"] for call in report.mock_calls} == {3}


def ends_and_comes_late(rank, path, hub, last_step):
    def stop(state, _):
        trainer.control.should_training_stop |= state.global_step == last_step

    def spoil(_, given):
        given["model"].layers[0].bias.data += 1

    trainer = make(path / "first", hub.options, events={"on_step_end": stop}, save_total_limit=None)
    trained(trainer)
    hub.wait_for(lambda: hub.kept()["finished"])
    for resume in (None, str(path / "first/checkpoint-3")):
        events = {"on_step_begin": lambda *_: pytest.fail("it trains"), "on_train_end": spoil}
        late = make(path / "late", hub.options, events=events)
        trained(late, resume)
        assert everything(late.model) == everything(trainer.model), resume
        assert late.state.global_step == last_step


@pytest.mark.parametrize(("last_step", "site_size"), [(12, 1), (7, 2)])
def test_a_trainer_that_starts_after_the_end_gets_the_final_model(tmp_path, last_step, site_size):
    with running_hub(tmp_path) as hub:
        ranks.run(ends_and_comes_late, site_size, tmp_path, hub, last_step)


def trains_on_a_schedule(rank, path, hub, dies):
    def note(state, given):
        rates[state.global_step] = given["optimizer"].param_groups[0]["lr"]
        starts.append(weights(given["model"]))
        if dies:
            hub.die_once_kept(10)

    rates, starts = {}, []
    settings = {"max_steps": 300, "save_strategy": "no", "logging_strategy": "no"}
    trainer = make(path, hub.options, events={"on_step_begin": note}, **settings)
    trained(trainer)
    return rates, starts[0], trainer.state.global_step


def test_a_trainer_resumes_from_the_keeper_on_its_schedule(tmp_path):
    with running_hub(tmp_path) as hub:
        with pytest.raises(RuntimeError, match=r"ended with \[-9\]"):
            ranks.run(trains_on_a_schedule, 1, tmp_path, hub, True)
        hub.wait_for(lambda: hub.job()["state"] == "stopped")
        kept = hub.kept()["step"]
        [(rates, start, end)] = ranks.run(trains_on_a_schedule, 1, tmp_path, hub, False)
    assert min(rates) >= kept >= 10
    assert start != weights(Net())
    assert rates == pytest.approx(
        {step: 0.02 * (1 - step / 300) for step in range(min(rates), 300)}
    )
    assert end == 300


def reads_as_newcomer(rank, path, kind):
    """The labels of a first worker's batches, and of one that joins at step 3."""

    def labels_of(joined_at):
        options = {"servers": shard.address, "elastic": True, "job": f"at {joined_at}"}
        settings = {"max_steps": 8, "save_strategy": "no"}
        trainer = make(path, options, dataloader_num_workers=int("workers" in kind), **settings)
        if kind == "grouped":
            trainer._get_train_sampler = lambda *_: grouped_by_length()
        else:
            trainer.train_dataset = Stream()
        labels = []
        trainer.model.register_forward_pre_hook(
            lambda _, __, given: labels.extend(given["labels"].tolist()), with_kwargs=True
        )

        def attach_late(*arguments, **given):
            replica = attach(*arguments, **given)
            for _ in range(joined_at):
                arguments[1][0].step()
            return replica

        with mock.patch("thresher.torch.attach", attach_late):
            trained(trainer)
        return labels

    attach = thresher.torch.attach
    with thresher.Server(metrics_listen=None) as shard:
        return labels_of(0), labels_of(3)


@pytest.mark.parametrize("kind", ["grouped", "streamed", "streamed by workers"])
def test_a_site_that_comes_later_does_not_repeat_the_first_batches(tmp_path, kind):
    [(whole, later)] = ranks.run(reads_as_newcomer, 1, tmp_path, kind)
    assert len(whole) == 8 * 2 * 4
    assert later == whole[3 * 2 * 4 :]


def peak_bytes(call):
    """How far the resident memory rises above its level at the call."""

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def saves_in_parts(rank, path):
    from thresher.integrations import _files, _run

    model = torch.nn.ParameterList(torch.ones(500_000) for _ in range(40))
    run = _run.Run(model, [torch.optim.SGD(model.parameters())], [], None, {})
    return peak_bytes(lambda: _files.write(path, run.saved())), peak_bytes(run.end)


def test_neither_a_checkpoint_nor_the_end_copies_the_state(tmp_path):
    [peaks] = ranks.run(saves_in_parts, 1, tmp_path)
    assert max(peaks) < 2 * 20_000_000  # The state takes 20 bytes a parameter.


@pytest.mark.parametrize("version", [1, 2])
def test_a_ranks_files_of_each_version_open(tmp_path, version):
    from thresher.integrations import _files

    for sample in (Path(__file__).parents[1] / "data").glob(f"trainer_rank_v{version}.*"):
        shutil.copy(sample, tmp_path / f"rank0-of-1{sample.suffix}")
    own, everyone = _files.read(tmp_path)
    assert (own["kind"], own["state"]["step"], len(everyone)) == ("replica", 6, 1)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    with thresher.torch.attach(model, optimizer, density=0.1) as replica:
        replica.load_state_dicts([own["state"]])
        assert replica.step == 6
    assert own["buffers"]["layers.1.num_batches_tracked"] == 12
    assert own["optimizers"][0]["state"][0]["step"] == 6

    if version == 2:
        (tmp_path / "rank0-of-1.npz").write_bytes(b"cut")
        with pytest.raises(ValueError, match=r"npz is damaged"):
            dict(_files.read(tmp_path)[0]["state"]["shared"])
    torch.save({"version": 3}, tmp_path / "rank0-of-1.pt")
    with pytest.raises(ValueError, match="has version 3"):
        _files.read(tmp_path)
    (tmp_path / "rank0-of-1.pt").write_bytes(b"cut")
    with pytest.raises(ValueError, match="is damaged"):
        _files.read(tmp_path)
