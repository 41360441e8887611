"""How far a check has got, and how long the rest will take."""

import time
from collections.abc import Callable

from fsdp_impl.harness.checking.recording import Recording
from fsdp_impl.harness.training.trainer import TrainingStep

# Work is counted in microbatches. These are about what the rest is worth.
_BUILDING, _UPDATE, _GRADIENTS_ALONE, _RESUMING = 4, 4, 2, 10


def work_of(run: Recording, step: TrainingStep) -> int:
    """What it takes to record and judge a step, with all that comes before it."""
    work = len(step.indices(run.config.world)) + (
        _GRADIENTS_ALONE if run.gradients_only else _UPDATE
    )
    return work + _BUILDING * (step.number == 1) + _RESUMING * run.resumes_before(step)


class Progress:
    """Tells what is being done, with the time that is left at the pace so far."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell, self._left, self._done = tell, 0, 0
        self._started = self._advanced = time.monotonic()

    def advance(self, work: int) -> None:
        """Count work as done."""
        self._left, self._done = self._left - work, self._done + work
        self._advanced = time.monotonic()

    def expect(self, work: int) -> None:
        """Say how much work is left."""
        self._left = work

    def tell(self, topic: str, doing: str) -> None:
        """Say what is being done."""
        if self._done and self._left > 0:
            seconds = (self._advanced - self._started) * self._left / self._done
            seconds -= time.monotonic() - self._advanced
            doing = f"{doing} (about {_duration(seconds)} left)"
        self._tell(f"{topic}: {doing}")


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(5, 5 * round(seconds / 5))} s"
    return f"{seconds / 60:.0f} min"
