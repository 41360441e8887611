"""A Trainer that saves a checkpoint when its job is told to end."""

import os
import re
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from fsdp_impl.comm.team import Team


class Preemptible(transformers.Trainer):
    """During `train`, a signal takes effect only once all ranks have saved the same step."""

    _signals: "_HeldSignals | None" = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if getattr(self.args, "enable_jit_checkpoint", False):  # its ranks each pick their own step
            from transformers.trainer_jit_checkpoint import JITCheckpointCallback

            manager = self.pop_callback(JITCheckpointCallback).jit_manager
            signal.signal(signal.SIGTERM, manager._original_sigterm_handler)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._signals = held = _HeldSignals(self._save_if_signalled)
        self.add_callback(held)
        try:
            result = super().train(*args, **kwargs)
        finally:
            self.remove_callback(held)
            self._signals = None
            held.release()
        if held.heard:  # after the last step
            self._obey(held, held.heard)
        return result

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        if self._signals is not None:
            self._signals.saved_step = self.state.global_step

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self._save_if_signalled()

    def _save_if_signalled(self) -> None:
        """Every rank calls this at the same points, since a signal may reach only some."""
        if (held := self._signals) is None or not (number := held.team.largest(held.heard)[0]):
            return
        if held.saved_step != self.state.global_step:
            self._save_checkpoint(self.model, trial=None)
            self.callback_handler.on_save(self.args, self.state, self.control)
        held.heard = 0
        self._obey(held, number)

    def _obey(self, held: "_HeldSignals", number: int) -> None:
        """Returning would let the script take a half-trained model for the finished one."""
        if callable(handler := held.handlers.get(number)):
            handler(number, None)
        if getattr(self.args, "enable_jit_checkpoint", False):
            self.control.should_training_stop = True
        elif not callable(handler):
            raise SystemExit(128 + number)


class _HeldSignals(transformers.TrainerCallback):
    """Notes the signals in place of their `handlers`, until it is released."""

    def __init__(self, check: Callable[[], None]) -> None:
        self.team, self._check, self._pid = Team.world(), check, os.getpid()
        self.heard = self.saved_step = 0
        self.handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            # Slurm jobs often ask for SIGUSR1, but scripts also use it to print their stacks.
            for number in (signal.SIGTERM, *filter(_would_kill, [signal.SIGUSR1])):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self.handlers[number] = signal.signal(number, self._hear)

    def release(self) -> None:
        """Put the handlers back, unless the script has set others since."""
        for number, handler in self.handlers.items():
            if signal.getsignal(number) == self._hear:
                signal.signal(number, handler)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.saved_step = state.global_step

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        """An evaluation may last longer than the job does."""
        self._check()

    def _hear(self, number: int, _: Any) -> None:
        if os.getpid() == self._pid:
            self.heard = number
        else:  # a forked process, such as one of a pool, has inherited this handler
            signal.signal(number, self.handlers[number])
            signal.raise_signal(number)


def _would_kill(number: int) -> bool:
    """Python knows only of its own handlers, and not of one such as faulthandler's. Linux does."""
    status = Path("/proc/self/status")
    caught = re.search(r"SigCgt:\s*(\w+)", status.read_text()) if status.exists() else None
    return caught is not None and not int(caught[1], 16) >> (number - 1) & 1
