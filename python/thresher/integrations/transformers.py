"""A callback for Hugging Face's Trainer."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from thresher.integrations import _data, _files, _run
from thresher.torch import Hook, Replica

# The Trainer that is training, the checkpoint that it resumes from, and its trial.
_call_of_train: ContextVar[tuple[Trainer, str | None, Any]] = ContextVar("call_of_train")


class ThresherCallback(TrainerCallback):
    """Trains through thresher, and keeps its state in the Trainer's checkpoints.

    Args:
        **options: Those of `thresher.torch.register` or of `thresher.torch.attach`, but for the
            model, the optimizer and the scaler. docs/reference/trainers.md says which of the two is
            used. With `divide_data=False`, a site reads its data in the order that the Trainer
            gives.
    """

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._run: _run.Run | None = None
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # DDP never lets go of a hook.
        self._undo = contextlib.ExitStack()

    @property
    def exchange(self) -> Hook | Replica | None:
        """The hook or the replica, or None before training begins."""
        return self._run.exchange if self._run else None

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        train_dataloader: Any = None,
        **_: Any,
    ) -> None:
        if (call := _call_of_train.get(None)) is None:
            raise TypeError("ThresherCallback works only within transformers.Trainer.train()")
        trainer, checkpoint, trial = call
        if trainer.is_deepspeed_enabled:
            raise ValueError("DeepSpeed keeps weights where thresher cannot follow them; use FSDP2")
        self._undo.close()  # If the last run failed, it has had no end.
        if trainer.model_wrapped in self._hooked:
            raise ValueError("this Trainer's last run failed with thresher; make a new Trainer")
        options = dict(self._options)
        if _run.uses_hook(trainer.model_wrapped, options):
            options.setdefault("max_grad_norm", args.max_grad_norm or None)
        if "max_grad_norm" in options:
            self._undo.callback(setattr, args, "max_grad_norm", args.max_grad_norm)
            args.max_grad_norm = 0
        assert trainer.optimizer is not None
        folders = []
        if checkpoint is not None:
            folders = [Path(checkpoint) / "thresher", _staging(Path(checkpoint).parent, state)]
        resumes = any(each.exists() for each in folders)
        run = self._run = _run.Run(
            trainer.model_wrapped,
            [trainer.optimizer],
            [trainer.lr_scheduler],
            trainer.accelerator.scaler,
            options,
            resumes=resumes,
        )
        self._undo.callback(run.exchange.close)
        if not run.is_site and _run.ddp_of(trainer.model_wrapped) is not None:
            self._hooked.add(trainer.model_wrapped)
        run.set_samples(trainer._train_batch_size, args.gradient_accumulation_steps)
        run.compare_data([train_dataloader])
        if run.divided(train_dataloader, self._undo) is not train_dataloader:
            raise TypeError(
                f"the training data is in a {type(train_dataloader).__name__}, which thresher "
                "cannot divide among the sites; divide it yourself, and pass divide_data=False"
            )
        epoch_steps = _steps_in_epoch(train_dataloader, args, state)
        if not args.ignore_data_skip:
            skipped = state.global_step % epoch_steps * args.gradient_accumulation_steps
            _data.spare_rows(train_dataloader, skipped)
        training = _Training(trainer, run, trial, epoch_steps, self._undo)
        _run.wrap(trainer.callback_handler, "on_train_end", self._end(training), self._undo)
        if resumes:
            run.load(*_files.read(*folders))
        elif checkpoint is not None:
            run.start_fresh(checkpoint)
        elif isinstance(run.exchange, Hook):  # The optimizer may be that of an earlier train().
            run.exchange.start_fresh()
        training.begin()

    def _end(self, training: _Training) -> Callable[..., Any]:
        def end(tell_callbacks: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
            training.wind_down()
            control = tell_callbacks(*arguments, **more)
            training.end()
            trainer = training.trainer
            if trainer.model_wrapped in self._hooked:
                assert trainer.model is not None
                trainer.model_wrapped = trainer.model
            self._undo.close()
            return control

        return end


class _Training:
    """Wraps methods of the Trainer, since it must act before or after all of the callbacks."""

    def __init__(
        self,
        trainer: Trainer,
        run: _run.Run,
        trial: Any,
        epoch_steps: int,
        undo: contextlib.ExitStack,
    ) -> None:
        self.trainer = trainer
        self._run = run
        self._trial = trial
        self._epoch_steps = epoch_steps
        self._directory = Path(trainer._get_output_dir(trial))
        self._preempted = False
        self._was_stopped = False  # By another site.
        self._undo = undo
        for name in ("evaluate", "predict", "save_model"):
            _run.wrap(trainer, name, run.with_shared_weights, undo)
        _run.wrap(trainer.callback_handler, "on_save", run.with_shared_weights, undo)
        _run.wrap(trainer.callback_handler, "on_step_end", self._end_step, undo)
        _run.wrap(trainer, "training_step", self._note_loss, undo)
        _run.wrap(trainer, "log", self._log, undo)
        _run.wrap(trainer, "_maybe_log_save_evaluate", self._after_callbacks, undo)
        _run.wrap(trainer, "_save_checkpoint", self._save, undo)
        _run.wrap(trainer, "_load_best_model", self._load_best_model, undo)

    def begin(self) -> None:
        self._run.begin()
        self.follow_job()
        if self._run.is_late or (self._run.elastic and self.trainer.control.should_training_stop):
            # The Trainer would look at the flag only after a step.
            self.trainer.control.should_training_stop = True
            _run.wrap(self.trainer, "_run_epoch", lambda *_, **__: None, self._undo)

    def follow_job(self) -> None:
        """A worker's steps jump ahead when it joins, catches up, or is slower than another."""
        trainer, replica = self.trainer, self._run.replica
        if self._run.steps_can_jump and replica is not None:
            self._skip_steps(max(0, replica.step - trainer.state.global_step))
        is_over = trainer.state.global_step >= trainer.state.max_steps
        self._was_stopped |= self._run.stop_requested and not trainer.control.should_training_stop
        if self._run.stop_requested or (self._run.steps_can_jump and is_over):
            trainer.control.should_training_stop = True

    def wind_down(self, *, exact: bool = True) -> None:
        state = self.trainer.state
        if self._preempted and self._run.elastic:  # The job goes on without this worker.
            self._run.leave()
        early = self.trainer.control.should_training_stop and state.global_step < state.max_steps
        self._skip_steps(ahead := self._run.wind_down(early=early, exact=exact))
        # Sites that stopped at different steps need a checkpoint from which all can resume.
        stopped_apart, self._was_stopped = ahead > 0 or self._was_stopped, False
        if stopped_apart and self.trainer.args.save_strategy != "no":
            control = self.trainer.control
            scheduled, control.should_save = control.should_save, True
            self.trainer._save_checkpoint(self.trainer.model_wrapped, self._trial)
            control.should_save = scheduled

    def end(self) -> None:
        # Sites with other validation data can each have found another best checkpoint.
        self._run.end(takes_first=self.trainer.args.load_best_model_at_end)

    def _end_step(self, tell_callbacks: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
        """If the step jumps, all that was due in between is done now."""
        args, state, control = self.trainer.args, self.trainer.state, self.trainer.control
        first = state.global_step
        if (losses := self._run.losses) is not None:
            losses.end_step()
        if self._run.steps_can_jump and (replica := self._run.replica) is not None:
            self._skip_steps(max(0, replica.step - first))
            state.epoch = state.global_step / self._epoch_steps

        def has_passed(period: int) -> bool:
            return (
                state.global_step > first
                and _run.multiple_in(first, state.global_step + 1, period) is not None
            )

        control.should_log |= args.logging_strategy == "steps" and has_passed(state.logging_steps)
        control.should_save |= args.save_strategy == "steps" and has_passed(state.save_steps)
        if args.eval_strategy == "steps" and (args.eval_delay or 0) <= state.global_step:
            control.should_evaluate |= has_passed(state.eval_steps)
        # The epoch ends by the job's steps, though this worker has taken fewer.
        control.should_epoch_stop |= self._run.steps_can_jump and (
            has_passed(self._epoch_steps) or first % self._epoch_steps == 0
        )
        return tell_callbacks(*arguments, **more)

    def _skip_steps(self, count: int) -> None:
        """Moves the step on, without the skipped steps counting in the Trainer's mean loss."""
        self.trainer.state.global_step += count
        for name in ("_globalstep_last_logged", "_initial_global_step"):
            setattr(self.trainer, name, getattr(self.trainer, name, 0) + count)

    def _note_loss(self, step: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        loss = step(*args, **kwargs)
        if (losses := self._run.losses) is not None:
            losses.add(loss)
        return loss

    def _log(self, log: Callable[..., None], logs: dict[str, float], *args: Any, **kw: Any) -> None:
        if "loss" in logs:
            logs.update(self._run.figures())
        if (losses := self._run.losses) is not None:
            losses.add_scores({n: v for n, v in logs.items() if re.fullmatch("eval_.*loss", n)})
        log(logs, *args, **kw)

    def _after_callbacks(self, go_on: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """After each step and each epoch."""
        self.follow_job()
        control = self.trainer.control
        if control.should_training_stop and (control.should_evaluate or control.should_save):
            self.wind_down()
        go_on(*args, **kwargs)

    def _load_best_model(self, load: Callable[[], None]) -> None:
        if not self._run.is_late:
            self.wind_down(exact=False)
            load()

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Saves before the Trainer does, which then removes older checkpoints."""
        trainer = self.trainer
        # A save that was not scheduled is for a signal, which not all ranks may have had.
        scheduled = trainer.control.should_save
        self._preempted |= not scheduled and trainer.control.should_training_stop
        if trainer.args.save_only_model:
            return self._run.with_shared_weights(save, *args, **kwargs)
        staging = _staging(self._directory, trainer.state)
        _files.write(staging, self._run.saved())
        if scheduled:
            _files.barrier()
        self._run.with_shared_weights(save, *args, **kwargs)
        _files.move(staging, self._directory / f"checkpoint-{trainer.state.global_step}/thresher")
        with contextlib.suppress(OSError):  # The last rank succeeds.
            staging.rmdir()
        return None


def _steps_in_epoch(loader: Any, args: TrainingArguments, state: TrainerState) -> int:
    if not _data.has_length(loader):
        return max(1, state.max_steps)
    return max(1, math.ceil(len(loader) / args.gradient_accumulation_steps))


def _staging(directory: Path, state: TrainerState) -> Path:
    """Where this rank's files wait until the Trainer has written its checkpoint.

    If they made the checkpoint's folder, the Trainer would take it for a whole checkpoint after a
    kill. The underscore keeps the folder from being pushed to a hub.
    """
    return directory / f"_thresher-{state.global_step}"


def _noting_calls(train: Callable[..., Any]) -> Callable[..., Any]:
    """A callback is given neither its Trainer nor the arguments of `train`, so this notes them."""

    @functools.wraps(train)
    def noted(
        self: Trainer, resume_from_checkpoint: Any = None, trial: Any = None, *more: Any, **kw: Any
    ) -> Any:
        checkpoint = resume_from_checkpoint or None
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        token = _call_of_train.set((self, checkpoint, trial))
        try:
            return train(self, resume_from_checkpoint, trial, *more, **kw)
        finally:
            _call_of_train.reset(token)

    return noted


Trainer.train = _noting_calls(Trainer.train)  # type: ignore[method-assign]
