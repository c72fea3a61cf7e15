"""A callback for Lightning."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.swa_utils import AveragedModel

from thresher.integrations import _data, _files, _run
from thresher.torch import Hook, Replica

# The library has two names, and a trainer takes only callbacks from its own.
if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    from pytorch_lightning import Callback, LightningModule, Trainer
    from pytorch_lightning.callbacks import BaseFinetuning, ModelCheckpoint
    from pytorch_lightning.strategies import DeepSpeedStrategy
else:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
    from lightning.pytorch.strategies import DeepSpeedStrategy


class ThresherCallback(Callback):
    """Trains through thresher, and keeps its state beside the trainer's checkpoints.

    Args:
        **options: Those of `thresher.torch.register` or of `thresher.torch.attach`, but for the
            model, the optimizers and the scaler. docs/reference/trainers.md says which of the two
            is used. With `divide_data=False`, a site reads its data in the order that its loader
            gives.
    """

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._run: _run.Run | None = None
        self._resume: Callable[[_run.Run], None] | None = None
        self._resumes = False  # Whether the checkpoint has thresher's state.
        self._loaders: object = None  # The loaders that have been divided among the sites.
        self._batches_behind = 0  # Of skipped steps, that the epoch's progress has yet to count.
        self._removed: list[str] = []  # The checkpoints that rank 0 has removed since it saved.
        self._undo = contextlib.ExitStack()

    @property
    def exchange(self) -> Hook | Replica | None:
        """The hook or the replica, or None before training begins."""
        return self._run.exchange if self._run else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            raise ValueError("DeepSpeed keeps weights where thresher cannot follow them; use FSDP2")
        # Only the strategy learns a checkpoint's path on every rank.
        strategy: Any = trainer.strategy
        if getattr(strategy.save_checkpoint, "func", None) != self._save:
            strategy.save_checkpoint = functools.partial(
                self._save, trainer, strategy.save_checkpoint
            )
            strategy.remove_checkpoint = functools.partial(
                self._remove, trainer, strategy.remove_checkpoint
            )
            # The strategy hears of an exception last, after any callback has saved a checkpoint.
            strategy.on_exception = functools.partial(self._fail, strategy.on_exception)
        self._resume, self._resumes, self._batches_behind = None, False, 0

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        path, note = trainer.ckpt_path, checkpoint.get("thresher")
        # As the callback of the first release's example saved them.
        gathered = checkpoint.get("callbacks", {}).get("Thresher", {}).get("ranks")

        def resume(run: _run.Run) -> None:
            if note is None and gathered:
                run.load(None, [{"kind": "hook", "state": each} for each in gathered])
            elif note is None:
                run.start_fresh(path)
            elif note["version"] > _files.VERSION:
                raise ValueError(f"{path} is from a later thresher, of version {note['version']}")
            elif "ended_at" in note:
                run.load(note, [])
            elif "portable" in note:
                run.exchange.load_state_dict(note["portable"])
            else:
                run.load(*_files.read(_beside(Path(str(path)).resolve()) / note["folder"]))

        self._resume, self._resumes = resume, note is not None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model, options = trainer.strategy.model, dict(self._options)
        assert model is not None
        if (options.get("elastic") or options.get("pace") == "own") and trainer.max_steps < 0:
            raise ValueError("such a job ends by its steps; give the trainer max_steps")
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        if thawing := [each for each in callbacks if isinstance(each, BaseFinetuning)]:
            if trainer.world_size > 1 and _run.ddp_averages(model, options):
                raise ValueError(
                    f"{type(thawing[0]).__name__} thaws layers later, whose gradients DDP does not "
                    'average; pass send="updates", and make each rank a worker of its own'
                )
            if not _run.uses_hook(model, options):
                options.setdefault("will_train", list(pl_module.parameters()))
        if _run.uses_hook(model, options) and trainer.gradient_clip_val:
            if trainer.gradient_clip_algorithm == "value":
                raise ValueError(
                    "clipping by value would discard what the hook has held back; clip by norm, "
                    'or pass send="gradients"'
                )
            options.setdefault("max_grad_norm", trainer.gradient_clip_val)
        if "max_grad_norm" in options:
            self._undo.callback(setattr, trainer, "gradient_clip_val", trainer.gradient_clip_val)
            trainer.gradient_clip_val = None
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if self._run is not None:
            self._run.exchange.close()
        run = self._run = _run.Run(
            model, trainer.optimizers, schedulers, scaler, options, resumes=self._resumes
        )
        self._undo.callback(run.leave)
        # It must act before or after all of the callbacks, whatever their order.
        loop = trainer.fit_loop
        shared = functools.partial(self._with_shared_weights, trainer)
        _run.wrap(loop.epoch_loop.val_loop, "run", shared, self._undo)
        _run.wrap(trainer, "save_checkpoint", shared, self._undo)
        _run.wrap(loop, "on_run_end", functools.partial(self._end, trainer), self._undo)
        run.compare_data([] if loop._combined_loader is None else loop._combined_loader.flattened)
        # WeightAveraging saves its average in place of the model, and ends with it.
        found = (getattr(each, "_average_model", None) for each in callbacks)
        averages = [each for each in found if each is not None]
        if run.replica is not None:
            held = (each.state_dict().values() for each in averages)
            run.replica._rest.others = [*itertools.chain(*held)]
        resume, self._resume, self._resumes = self._resume, None, False
        if resume is not None:
            resume(run)
        run.begin()
        self._divide_data(trainer)
        if run.is_late:
            for each in averages:
                model = each.module if isinstance(each, AveragedModel) else each
                model.load_state_dict(pl_module.state_dict())
            # `should_stop` would not end a run that is short of `min_steps` or `min_epochs`.
            _run.wrap(loop, "on_advance_start", _leave_loop, self._undo)
        elif (behind := self._steps_behind(trainer)) > 0:
            _begin_at(trainer, trainer.global_step // len(trainer.optimizers) + behind, self._undo)
        self._follow_job(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._divide_data(trainer)  # The trainer may have made new loaders.

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *given: Any) -> None:
        assert self._run is not None
        if figures := self._run.figures():
            pl_module.log_dict(figures, on_step=True, on_epoch=False)
        if (losses := self._run.losses) is not None and (loss := _loss_in(given[0])) is not None:
            # Lightning has divided it by the number of batches in a step.
            losses.add(loss * trainer.accumulate_grad_batches)
            losses.end_step()
        behind = self._steps_behind(trainer)
        if behind > 0:
            _save_in_passing(trainer, behind, given)
            self._batches_behind += behind * trainer.accumulate_grad_batches
        if self._batches_behind > 0:
            self._batches_behind -= _skip_batches(trainer, self._batches_behind)
        self._follow_job(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None and (losses := self._run.losses) is not None:
            metrics = trainer.callback_metrics.items()
            losses.add_scores({n: float(v) for n, v in metrics if "val" in n and "loss" in n})

    def _divide_data(self, trainer: Trainer) -> None:
        assert self._run is not None
        loaders, fetcher = trainer.fit_loop._combined_loader, trainer.fit_loop._data_fetcher
        if loaders is None or fetcher is None:
            return
        sizes = [_data.batch_size_of(each) or 0 for each in loaders.flattened]
        self._run.set_samples(all(sizes) * sum(sizes), trainer.accumulate_grad_batches)
        if self._run.divides_data and loaders is not self._loaders:
            self._loaders = loaders
            self._undo.callback(setattr, self, "_loaders", None)
            self._undo.callback(setattr, loaders, "flattened", list(loaders.flattened))
            loaders.flattened = [
                self._run.divided(each, self._undo, is_only=len(sizes) == 1)
                for each in loaders.flattened
            ]
            iter(fetcher)  # The fetcher has begun to read the old loaders, so restart it.

    def _follow_job(self, trainer: Trainer) -> None:
        assert self._run is not None
        trainer.should_stop |= self._run.stop_requested
        _skip_steps(trainer, self._steps_behind(trainer))

    def _steps_behind(self, trainer: Trainer) -> int:
        """A worker's steps jump ahead when it joins, catches up, or is slower than another."""
        assert self._run is not None
        if not self._run.steps_can_jump or (replica := self._run.replica) is None:
            return 0
        return replica.step - trainer.global_step // len(trainer.optimizers)

    def _with_shared_weights(
        self, trainer: Trainer, call: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        assert self._run is not None
        if not trainer.interrupted and (_stops_early(trainer) or _is_at_limit(trainer)):
            _skip_steps(trainer, self._run.wind_down(early=_stops_early(trainer)))
        return self._run.with_shared_weights(call, *args, **kwargs)

    def _end(self, trainer: Trainer, tell_callbacks: Callable[[], None]) -> None:
        assert self._run is not None
        _skip_steps(trainer, self._run.wind_down(early=_stops_early(trainer)))
        tell_callbacks()
        self._run.end()
        self._undo.close()

    def _fail(self, tell_strategy: Callable[[BaseException], None], error: BaseException) -> None:
        """Leaves now. Left to the garbage collector, that could wait for a rank that waits here."""
        self._undo.close()
        tell_strategy(error)

    def _save(
        self,
        trainer: Trainer,
        save: Callable[..., None],
        checkpoint: dict[str, Any],
        filepath: str | Path,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """A checkpoint that is overwritten keeps its own folder until the new one is whole."""
        if self._run is None or "optimizer_states" not in checkpoint:
            return save(checkpoint, filepath, *args, **kwargs)
        note: dict[str, Any] = {"version": _files.VERSION}
        if "://" in str(filepath):
            if "ended_at" in (saved := self._run.saved()):
                checkpoint["thresher"] = note | saved
            else:
                checkpoint["thresher"] = note | {
                    "portable": self._run.exchange.portable.state_dict()
                }
            return save(checkpoint, filepath, *args, **kwargs)
        # A name may hold a rank's own metrics, and then only rank 0's counts.
        path, removed = trainer.strategy.broadcast((str(filepath), self._removed))
        self._removed = []
        folder = _beside(Path(path)) / f"step{trainer.global_step}"
        _files.write(folder, self._run.saved())
        _files.barrier()
        checkpoint["thresher"] = note | {"folder": folder.name}
        save(checkpoint, filepath, *args, **kwargs)
        _files.barrier()
        if trainer.local_rank == 0:
            stale = {_beside(Path(each)) for each in removed} | set(folder.parent.iterdir())
            for each in stale - {folder, folder.parent}:  # Other nodes may have disks of their own.
                shutil.rmtree(each, ignore_errors=True)
        return None

    def _remove(
        self, trainer: Trainer, remove: Callable[[str | Path], None], filepath: str | Path
    ) -> None:
        remove(filepath)
        if trainer.is_global_zero and "://" not in str(filepath):
            shutil.rmtree(_beside(Path(filepath)), ignore_errors=True)
            self._removed.append(str(filepath))


def _loss_in(outputs: object) -> torch.Tensor | None:
    """The loss in what `training_step` has returned, if there is one."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return loss if isinstance(loss, torch.Tensor) else None


def _leave_loop(_: Callable[[], None]) -> None:
    raise StopIteration


def _begin_at(trainer: Trainer, step: int, undo: contextlib.ExitStack) -> None:
    """Puts a newcomer at the job's epoch and batch, so that its epochs end with the others'."""
    if math.isinf(batches := trainer.num_training_batches):
        return
    accumulation = trainer.accumulate_grad_batches
    epoch, steps = divmod(step, math.ceil(batches / accumulation))
    loop = trainer.fit_loop
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each.on_iteration_done()  # It forgets a checkpoint's place, which the job has passed.
    _set_count(loop.epoch_progress.current, epoch)
    _set_count(loop.epoch_progress.total, epoch)

    def reset(start_epoch: Callable[[], None]) -> None:
        start_epoch()
        if trainer.current_epoch == epoch:
            progress = loop.epoch_loop.batch_progress
            _set_count(progress.current, steps * accumulation)
            _set_count(progress.total, epoch * int(batches) + steps * accumulation)

    _run.wrap(loop.epoch_loop, "reset", reset, undo)


def _set_count(tracker: Any, count: int) -> None:
    tracker.ready = tracker.started = tracker.processed = tracker.completed = count


def _is_at_limit(trainer: Trainer) -> bool:
    """Whether the step that has just been taken is the last one."""
    epochs = trainer.max_epochs if trainer.max_epochs is not None else -1
    progress = trainer.fit_loop.epoch_loop.batch_progress
    ends_epoch = progress.is_last_batch or progress.current.ready >= trainer.num_training_batches
    in_last_epoch = 0 <= epochs <= trainer.current_epoch + 1
    return 0 <= trainer.max_steps <= trainer.global_step or (ends_epoch and in_last_epoch)


def _stops_early(trainer: Trainer) -> bool:
    return trainer.should_stop and trainer.fit_loop._can_stop_early


def _skip_steps(trainer: Trainer, count: int) -> None:
    """Moves `global_step` on, which counts the steps of each optimizer, and the loggers' step."""
    if count <= 0:
        return
    loop = trainer.fit_loop.epoch_loop
    loop._batches_that_stepped += count
    automatic = loop.automatic_optimization.optim_progress.optimizer.step
    manual = loop.manual_optimization.optim_step_progress
    progress = automatic if trainer.lightning_module.automatic_optimization else manual
    progress.total.ready += count * len(trainer.optimizers)
    progress.total.completed += count * len(trainer.optimizers)


def _save_in_passing(trainer: Trainer, steps: int, of_batch: tuple[Any, ...]) -> None:
    """Makes the checkpoints that are due within the next steps, which this worker will skip."""
    each_step = len(trainer.optimizers)
    first, due = trainer.global_step, []
    for saver in trainer.checkpoint_callbacks:
        period = (
            math.lcm(saver._every_n_train_steps, each_step)
            if isinstance(saver, ModelCheckpoint)
            else 0
        )
        if (step := _run.multiple_in(first, first + steps * each_step, period)) is not None:
            due.append((step, saver))
    for step, saver in sorted(due, key=lambda pair: pair[0]):
        _skip_steps(trainer, (step - trainer.global_step) // each_step)
        saver.on_train_batch_end(trainer, trainer.lightning_module, *of_batch)


def _skip_batches(trainer: Trainer, count: int) -> int:
    """Moves on in the epoch, but stops at its end or at a validation. Returns how far it got."""
    loop = trainer.fit_loop.epoch_loop
    progress = loop.batch_progress
    count = int(min(count, trainer.num_training_batches - progress.current.ready))
    if isinstance(period := trainer.val_check_batch, int):
        counted = progress.total if trainer.check_val_every_n_epoch is None else progress.current
        due = _run.multiple_in(counted.ready, counted.ready + count + 1, period)
        count = count if due is None else due - counted.ready
    for tracker in (progress.current, progress.total):
        for name in ("ready", "started", "processed", "completed"):
            setattr(tracker, name, getattr(tracker, name) + count)
    if count > 0 and not progress.is_last_batch and loop._num_ready_batches_reached():
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
    return count


def _beside(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.thresher")
