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
_COUNTING = {"num", "number", "no", "nr", "n", "idx", "index", "count"}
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
    if wanted is not None:
        return _matching(names, wanted)
    for known in _LOSSES:
        if found := [name for name in names if plain(name) == known]:
            return found
    likely = [
        name
        for name in names
        if "loss" in plain(name) and _NOT_TRAINING.isdisjoint(plain(name).split())
    ]
    return likely or _matching(names, "value")  # what TensorBoard and MLflow export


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
    """The spellings of the step's name: none, if the log has no steps."""
    found = step_candidates(names, wanted)
    if not found and wanted is not None:
        raise UsageError(f"no step column {wanted!r} among {listed(names)}")
    if not found and (unclear := [name for name in names if "step" in plain(name).split()[-1:]]):
        return [name for name in unclear if {"loss", "per"}.isdisjoint(plain(name).split())][:1]
    return found


def listed(names: Iterable[str]) -> str:
    quoted = [repr(name[:60]) for name in names if name]
    return ", ".join(quoted[:12] + ["..."] * (len(quoted) > 12)) or "no names"


def _matching(names: Collection[str], wanted: str) -> list[str]:
    if wanted in names:
        return [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return [name for name in names if plain(name) == plain(wanted) != ""]
