"""Which of a log's columns or tags is the training loss, and which is the step."""

import re
from collections.abc import Collection, Iterable

from fsdp_impl.harness.errors import UsageError

# Each in order of preference. Trainer's "train_loss" beside "loss" is the whole run's average.
_LOSSES = ("loss", "train loss", "training loss", "loss train", "train loss step")
_STEPS = (
    *("global step", "train global step", "trainer global step", "step", "steps", "train step"),
    *("training step", "iteration", "iterations", "iter", "it", "update", "batch"),
)
_COUNTING = {"num", "number", "no", "nr", "n", "idx", "index", "count", "id", "done", "completed"}
_NO_COUNTER = {
    *("loss", "per", "total", "max", "remaining", "warmup", "accum", "accumulation", "skipped"),
    *("nan", "logging", "save", "eval", "ms", "s", "sec", "seconds", "tokens", "samples"),
}
_HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "test", "dev"}
_NOT_TRAINING = {*_HELD_OUT, "min", "max", "scale"}
# Columns that say what a row is about, in a log that several series share.
_SPLITS = ("split", "phase", "mode", "stage", "subset", "set")
_SERIES = ("rank", "global rank", "local rank", "metric", "tag", "key", "name")


def plain(name: str) -> str:
    """A name in lower-case words, without a unit: "Train/Loss (nats)" is "train loss"."""
    name = re.sub(r"(?<=\w)\s*[(\[][^()\[\]]*[)\]]\s*$", "", name)
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))


def loss_candidates(names: Collection[str], wanted: str | None) -> list[str]:
    metrics = {name: plain(_without_run(name, names)) for name in names}
    if wanted is not None:
        return _matching(names, wanted) or [n for n in names if metrics[n] == plain(wanted) != ""]
    for known in _LOSSES:
        if found := [name for name in names if plain(name) == known]:
            return found
    likely = [
        name
        for name, metric in metrics.items()
        if "loss" in metric and _NOT_TRAINING.isdisjoint(metric.split())
    ]
    return likely or _matching(names, "value")  # what TensorBoard and MLflow export


def _without_run(name: str, names: Collection[str]) -> str:
    """W&B exports "RUN - METRIC", often beside "RUN - METRIC__MIN". A run may have any name."""
    run, _, metric = name.rpartition(" - ")
    exported = f"{name}__MIN" in names or metric.endswith(("__MIN", "__MAX"))
    return metric if exported or ("loss" in plain(metric) and plain(run) not in _HELD_OUT) else name


def step_candidates(names: Collection[str], wanted: str | None) -> list[str]:
    if wanted is not None:
        return _matching(names, wanted)
    for known in _STEPS:
        if found := _matching(names, known):
            return found
    for known in _STEPS:  # such as GLOBALSTEP, iter_num and num_updates
        for name in names:
            words = [w.removesuffix("s") or w for w in plain(name).split() if w not in _COUNTING]
            if "".join(words) == known.replace(" ", "").removesuffix("s"):
                return _matching(names, name)
    return []


def split_columns(names: Iterable[str]) -> list[str]:
    return [name for name in names if plain(name) in _SPLITS]


def series_columns(names: Iterable[str]) -> list[str]:
    return [name for name in names if plain(name) in _SERIES]


def is_held_out(label: object) -> bool:
    return isinstance(label, str) and label.strip().casefold() in _HELD_OUT


def choose_loss(names: Collection[str], wanted: str | None) -> list[str]:
    """The spellings of the loss's name."""
    found = loss_candidates(names, wanted)
    if not found:
        lack = "nothing is named like a training loss" if wanted is None else f"no {wanted!r}"
        raise UsageError(f"{lack} among {listed(names)}; name one as FILE:NAME or with --metric")
    if len({name.strip().casefold() for name in found}) > 1:
        raise UsageError(
            f"the loss may be any of {listed(found)}; name one as FILE:NAME or with --metric"
        )
    return found


def choose_step(names: Collection[str], wanted: str | None) -> list[str]:
    """The spellings of the step's name: none, if the log has no steps.

    `wanted` may be meant for the other run, so a log without it may still have a usual name.
    """
    if found := step_candidates(names, wanted) or step_candidates(names, None):
        return found
    found = [name for name in names if _counts_steps(name)]
    if not found and wanted is not None:
        raise UsageError(f"no step column {wanted!r} among {listed(names)}")
    if len({name.strip().casefold() for name in found}) > 1:
        raise UsageError(f"the step may be any of {listed(found)}; name one with --step-column")
    return found


def _counts_steps(name: str) -> bool:
    """Such as current_steps, cur_iter and steps_done, but not total_steps or step_time."""
    *before, last = ["", *(word for word in plain(name).split() if word not in _COUNTING)]
    return last.removesuffix("s") in ("step", "iter", "iteration") and _NO_COUNTER.isdisjoint(
        before
    )


def listed(names: Iterable[str]) -> str:
    quoted = [repr(name[:60]) for name in names if name]
    return ", ".join(quoted[:12] + ["..."] * (len(quoted) > 12)) or "no names"


def _matching(names: Collection[str], wanted: str) -> list[str]:
    if wanted in names:
        return [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return [name for name in names if plain(name) == plain(wanted) != ""]
