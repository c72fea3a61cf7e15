"""The callback for Lightning."""

import shutil
import time

import pytest
import torch
import torch.distributed as dist

import ranks
import thresher.torch
from replicas import in_threads
from test_trainer import everything, noting_logs, running_hub, two_sites
from trainers import KINDS, Killed, Net, Stream, as_under_torchrun, rows, weights

pytestmark = pytest.mark.slow


def fit(
    directory,
    options,
    *,
    resume=None,
    kill_at=None,
    others=(),
    pattern="{step}",
    data=None,
    **settings,
):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    from thresher.integrations.lightning import ThresherCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()
            self.backbone = self.net.layers[0]
            self.seen, self.losses, self.scores = [], [], []

        def training_step(self, batch):
            if self.global_step == kill_at:
                raise Killed
            self.log("own", float(self.global_rank))
            self.seen += batch["labels"].tolist()
            self.losses.append((loss := self.net(**batch)["loss"]).item())
            return loss

        def validation_step(self, batch):
            self.scores.append(float(self.net(**batch)["loss"]))
            self.log("val_loss", self.scores[-1])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(
                (p for p in self.parameters() if p.requires_grad), lr=0.02
            )
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2)]

    as_under_torchrun()
    callbacks = [ModelCheckpoint(directory, pattern, save_last=True), *others]
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy="ddp",
        callbacks=callbacks + ([] if options is None else [ThresherCallback(**options)]),
        logger=CSVLogger(directory, "logs", 0),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 3, "gradient_clip_val": 1.0, **settings},
    )
    # An epoch has 5 steps. With max_steps, Lightning resumes on other batches, also by itself.
    sampler = torch.utils.data.DistributedSampler(rows(40), shuffle=False)
    loader = torch.utils.data.DataLoader(rows(40), 4, sampler=sampler)
    dist.barrier()
    validation = torch.utils.data.DataLoader(rows(8), 8) if data is not None else None
    trainer.fit(Module(), loader if data is None else data, validation, ckpt_path=resume)
    dist.barrier()
    return trainer


def resume_each_kind(rank, path):
    ends = []
    for kind, options in KINDS.items():
        trainer = fit(path / kind, options)
        ends.append(weights(trainer.lightning_module))
        assert trainer.gradient_clip_val == 1
        assert "thresher/sent_bytes" in (path / kind / "logs/version_0/metrics.csv").read_text()
        saved = {str(each.relative_to(path / kind)) for each in (path / kind).glob("*/*/*.pt")}
        names = ("last", "step=15")
        assert saved == {f"{n}.ckpt.thresher/step15/rank{r}-of-2.pt" for n in names for r in (0, 1)}

        broken = path / f"broken-{kind}"
        with pytest.raises(Killed):
            fit(broken, options, kill_at=8)
        resumed = fit(broken, options, resume=broken / "last.ckpt")
        assert weights(resumed.lightning_module) == ends[-1], kind
    return ends


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    first, second = ranks.run(resume_each_kind, 2, tmp_path)
    assert first == second
    hook, updates, gradients = first
    assert hook == gradients != updates


def skips_steps_alone(rank, path):
    from lightning.pytorch.callbacks import LambdaCallback
    from lightning.pytorch.plugins import MixedPrecision

    def overflow(trainer, module):
        if rank == 1 and trainer.global_step in (1, 4, 12):
            next(module.parameters()).grad[0, 0] = torch.inf

    def end(folder, kind, **settings):
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        trainer = fit(
            path / kind / folder,
            KINDS[kind] | {"timeout": 20},
            others=[LambdaCallback(on_after_backward=overflow)],
            plugins=[MixedPrecision("16-mixed", "cpu", scaler)],
            **settings,
        )
        assert scaler.get_scale() == (8 if rank == 1 else 64)
        return weights(trainer.lightning_module)

    ends = []
    for kind in ("updates", "gradients"):
        ends.append(end("whole", kind))
        with pytest.raises(Killed):
            end("broken", kind, kill_at=8)
        assert end("broken", kind, resume=path / kind / "broken/last.ckpt") == ends[-1]
    return ends


def test_fp16_trains_and_resumes_when_one_rank_skips_steps(tmp_path):
    first, second = ranks.run(skips_steps_alone, 2, tmp_path)
    assert first == second
    assert weights(Net()) not in first


def clip_and_resume_from_others(rank, path):
    import lightning

    def end(name, options, **settings):
        return weights(fit(path / name, options, **settings).lightning_module)

    hook = KINDS["hook"]
    unbroken = end("a", hook)
    assert unbroken == end("b", hook | {"max_grad_norm": 1.0}, gradient_clip_val=None)
    assert unbroken != end("c", hook, gradient_clip_val=None)
    with pytest.raises(ValueError, match="clipping by value"):
        end("d", hook, gradient_clip_algorithm="value")

    end("dense", None, max_epochs=1)
    assert end("dense", hook, resume=path / "dense/last.ckpt") != unbroken

    end("named", hook, pattern="{step}-{own:.0f}", max_epochs=2)
    names = {each.name for each in (path / "named").glob("*.thresher")}
    assert names == {"last.ckpt.thresher", "step=10-own=0.ckpt.thresher"}
    assert end("f", hook, resume=path / "named/step=10-own=0.ckpt") == unbroken

    if rank == 0:
        shutil.copy(path / "a/last.ckpt", path / "alone.ckpt")
    with pytest.raises(FileNotFoundError, match=r"not in .*alone\.ckpt\.thresher"):
        end("e", hook, resume=path / "alone.ckpt", max_epochs=4)

    class Thresher(lightning.Callback):
        """The first release's example."""

        state_key = "Thresher"  # As for a class that is not within a function.

        def on_train_start(self, trainer, module):
            self.hook = thresher.torch.register(
                trainer.strategy.model, optimizer=trainer.optimizers, max_grad_norm=1.0, **hook
            )

        def state_dict(self):
            states = [None] * 2
            dist.all_gather_object(states, self.hook.state_dict())
            return {"ranks": states}

    end("old", None, others=[Thresher()], max_epochs=1, gradient_clip_val=None)
    assert end("old", hook, resume=path / "old/last.ckpt") == unbroken


def test_clipping_is_taken_over_and_other_checkpoints_load(tmp_path):
    ranks.run(clip_and_resume_from_others, 2, tmp_path)


def save_remotely(rank, path):
    import fsspec

    trainer = fit("memory://runs", KINDS["hook"], max_epochs=1, default_root_dir=path)
    with fsspec.open("memory://runs/last.ckpt") as file:
        assert torch.load(file)["thresher"]["portable"]["step"] == 10
    trainer = fit("memory://runs", KINDS["hook"], resume="memory://runs/last.ckpt", max_epochs=2)
    return trainer.callbacks[0].exchange.stats.step + 1


def test_a_remote_checkpoint_holds_the_portable_state(tmp_path):
    assert ranks.run(save_remotely, 1, tmp_path) == [20]


def site(rank, path, options):
    return weights(fit(path, options, max_steps=15).lightning_module)


@pytest.mark.parametrize("elastic", [False, True])
def test_sites_end_with_the_same_weights(tmp_path, elastic):
    def run(number):
        place = {"elastic": True, "job": "test"} if elastic else {"rank": number}
        options = {"servers": shard.address, "density": 0.1, "world_size": 2, **place}
        return ranks.run(site, 1, tmp_path / str(number), options)[0]

    with thresher.Server(metrics_listen=None) as shard:
        first, second = in_threads(run, 2)
    assert first == second != weights(Net())


def unequal_site(rank, path, number, options):
    from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

    others = [
        ModelCheckpoint(path / "steps", "{step}", every_n_train_steps=40, save_top_k=-1),
        LambdaCallback(on_train_batch_start=lambda *_: time.sleep(0.15 if number else 0.01)),
    ]
    data = torch.utils.data.DataLoader(rows(400), 4, shuffle=True)
    settings = {"max_steps": 150, "val_check_interval": 50, "num_sanity_val_steps": 0}
    trainer = fit(path, options, others=others, data=data, **settings)
    saved = sorted(each.name for each in (path / "steps").glob("*.ckpt"))
    module = trainer.lightning_module
    return weights(module), module.seen, len(module.scores), saved, trainer.global_step


def test_a_slow_site_skips_steps_but_no_save_validation_or_end(tmp_path):
    def run(number):
        options = {"servers": shard.address, "elastic": True, "job": "test", "world_size": 2}
        return ranks.run(unequal_site, 1, tmp_path / str(number), number, options)[0]

    with thresher.Server(metrics_listen=None) as shard:
        fast, slow = in_threads(run, 2)
    assert fast[0] == slow[0]
    assert len(slow[1]) < len(fast[1]) / 2
    assert not set(fast[1][:200]) & set(slow[1][:8])
    assert fast[2:] == slow[2:] == (3, ["step=120.ckpt", "step=40.ckpt", "step=80.ckpt"], 150)


def counts_epochs(rank, path, number, options):
    from lightning.pytorch.callbacks import LambdaCallback

    wait = LambdaCallback(on_train_batch_start=lambda *_: time.sleep(0.12 if number else 0.01))
    data = torch.utils.data.DataLoader(rows(100), 4, shuffle=True)
    trainer = fit(path, options, others=[wait], data=data, max_steps=110, max_epochs=-1)
    return trainer.lr_scheduler_configs[0].scheduler.last_epoch


def test_a_slow_site_steps_its_scheduler_in_an_epoch_whose_end_it_skips(tmp_path):
    def run(number):
        options = {"servers": shard.address, "elastic": True, "job": "test", "world_size": 2}
        return ranks.run(counts_epochs, 1, tmp_path / str(number), number, options)[0]

    with thresher.Server(metrics_listen=None) as shard:
        assert in_threads(run, 2) == [4, 4]


def reads_data(rank, site, options, path):
    from torch.utils.data import DataLoader, default_collate

    batches = [default_collate(rows()[first : first + 4]) for first in range(0, 64, 4)]
    seen = {}
    for kind, data in {
        "shuffled": DataLoader(rows(), 4, shuffle=True, num_workers=1, persistent_workers=True),
        "streamed": DataLoader(Stream(), 4),
        "of batches": DataLoader(batches, None),
        "no loader": Batches(batches),
    }.items():
        own = options | {"job": kind}
        seen[kind] = fit(path / f"{kind}{site}", own, data=data, max_epochs=1).lightning_module.seen
    return seen


class Batches:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def test_sites_begin_with_different_halves_and_lose_no_data(tmp_path):
    first, second = two_sites(reads_data, tmp_path)
    for kind, labels in first.items():
        assert len({*labels[:32], *second[kind][:32]}) == 64, kind
        assert len(labels) == len(set(labels)) == 64, kind


def has_other_callbacks(rank, site, options, path):
    import lightning
    from lightning.pytorch import callbacks

    class Stop(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop |= site == 1 and trainer.global_step == 7

    ends = []
    for name, others in {
        "plain": [],
        "stop": [Stop()],
        "average": [callbacks.StochasticWeightAveraging(0.01, 1, annealing_epochs=1)],
        "moving average": [callbacks.EMAWeightAveraging()],
        "thaw": [callbacks.BackboneFinetuning(1)],
    }.items():
        data, folder = torch.utils.data.DataLoader(rows(), 4), path / f"{name}{site}"
        trainer = fit(folder, options | {"job": name}, others=others, data=data)
        module = trainer.lightning_module
        last = torch.load(folder / "last.ckpt", weights_only=False)["state_dict"]
        torch.testing.assert_close(last, module.state_dict(), rtol=0, atol=0)
        assert not torch.equal(module.backbone.weight, Net().layers[0].weight)
        assert (trainer.global_step < 16) == (name == "stop")
        scores = module.scores[-1:] if name == "moving average" else module.scores
        ends.append((everything(module), scores, trainer.global_step))

    trainer.save_checkpoint(folder / "after.ckpt")
    others = [callbacks.BackboneFinetuning(1)]
    resumed = fit(
        folder, options, resume=folder / "after.ckpt", others=others, max_epochs=4, data=data
    )
    assert resumed.global_step == 64
    return ends


def test_sites_score_save_stop_and_end_as_one_beside_other_callbacks(tmp_path):
    first, second = two_sites(has_other_callbacks, tmp_path)
    assert first == second


def logs_losses(rank, path, hub):
    data = torch.utils.data.DataLoader(rows(40), 4)
    settings = {"max_steps": 10, "accumulate_grad_batches": 2, "num_sanity_val_steps": 0}
    with noting_logs() as noted:
        module = fit(path, hub.options, data=data, **settings).lightning_module
    return dict(noted), {"loss": module.losses, "val_loss": module.scores}


def test_the_losses_reach_the_hub(tmp_path):
    with running_hub(tmp_path) as hub:
        [(noted, own)] = ranks.run(logs_losses, 1, tmp_path, hub)
        assert {name: len(each) for name, each in noted.items()} == {"loss": 20, "val_loss": 2}
        assert noted == {name: pytest.approx(each) for name, each in own.items()}
        hub.check_last_means(own)


def ends_and_comes_late(rank, path, hub, last_step):
    from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint

    def stop(trainer, *_):
        trainer.should_stop |= trainer.global_step == last_step

    others = [LambdaCallback(on_train_batch_end=stop), EMAWeightAveraging()]
    others.append(ModelCheckpoint(path, "{step}", every_n_train_steps=3, save_top_k=-1))
    final = fit(path / "first", hub.options, others=others, max_steps=12).lightning_module
    hub.wait_for(lambda: hub.kept()["finished"])
    for resume in (None, path / "step=3.ckpt"):
        settings = {"resume": resume, "max_steps": 12, "min_steps": 10}
        late = fit(path / "late", hub.options, others=[EMAWeightAveraging()], **settings)
        assert everything(late.lightning_module) == everything(final), resume
        assert (late.global_step, late.lightning_module.seen) == (last_step, [])
        late.save_checkpoint(path / "final.ckpt")
        saved = torch.load(path / "final.ckpt", weights_only=False)["state_dict"]
        torch.testing.assert_close(saved, final.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("last_step", "site_size"), [(12, 1), (7, 2)])
def test_a_trainer_that_starts_after_the_end_gets_the_final_model(tmp_path, last_step, site_size):
    with running_hub(tmp_path) as hub:
        ranks.run(ends_and_comes_late, site_size, tmp_path, hub, last_step)


def trains_on_a_schedule(rank, path, hub, dies, resume=None):
    from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

    def note(trainer, *_):
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        places[trainer.global_step] = (trainer.current_epoch, rate)
        if dies:
            hub.die_once_kept(50)

    places = {}
    others = [LambdaCallback(on_train_batch_start=note)]
    others.append(ModelCheckpoint(path, "{step}", every_n_train_steps=20, save_top_k=-1))
    data = torch.utils.data.DataLoader(rows(4 * 47), 4)
    settings = {"max_steps": 300, "max_epochs": -1, "resume": resume}
    return places, fit(path / "run", hub.options, others=others, data=data, **settings).global_step


@pytest.mark.parametrize("checkpoint", [None, "step=20.ckpt"])
def test_a_trainer_resumes_from_the_keeper_in_the_right_epoch(tmp_path, checkpoint):
    with running_hub(tmp_path) as hub:
        with pytest.raises(RuntimeError, match=r"ended with \[-9\]"):
            ranks.run(trains_on_a_schedule, 1, tmp_path, hub, True)
        hub.wait_for(lambda: hub.job()["state"] == "stopped")
        kept, resume = hub.kept()["step"], checkpoint and tmp_path / checkpoint
        [(places, end)] = ranks.run(trains_on_a_schedule, 1, tmp_path, hub, False, resume)
    assert min(places) >= kept >= 50
    assert [*places, end] == [*range(min(places), 301)]
    for step, (epoch, rate) in places.items():
        assert epoch == step // 47
        assert rate == pytest.approx(0.02 * 0.1 ** (epoch // 2)), step


def thaws_under_ddp(rank, path):
    from lightning.pytorch.callbacks import BackboneFinetuning

    with pytest.raises(ValueError, match=r'BackboneFinetuning thaws.* send="updates"'):
        fit(path, KINDS["hook"], others=[BackboneFinetuning(1)])
    return weights(fit(path, KINDS["updates"], others=[BackboneFinetuning(1)]).lightning_module)


def test_thawing_is_refused_at_once_with_advice_that_works(tmp_path):
    first, second = ranks.run(thaws_under_ddp, 2, tmp_path)
    assert first == second
