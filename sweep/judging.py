"""The verdict on one model, as one rank sees it."""

import traceback
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from fsdp_impl import FSDPError
from sweep.training import fresh, train_plain, train_sharded

RIGHT = "right"
UNBUILT = "cannot be built tiny"
PLAIN_FAILS = "the plain model fails"
REFUSED = "refused"
RAISES = "raises"
WRONG = "wrong"


@dataclass(frozen=True)
class Verdict:
    kind: str
    detail: str = ""
    stack: str = ""


def judge(case, shard):
    """In float64 if the plain model runs in it."""
    for dtype in torch.float64, torch.float32:
        failure, reference = _reference(case, dtype)
        if not any(_of_all_ranks(failure)):
            break
    else:
        return next(filter(None, _of_all_ranks(failure)))
    try:
        model = fresh(case, dtype)
        shard(model)
        found = train_sharded(case, model, dtype)
    except Exception as error:
        return _because(REFUSED if isinstance(error, FSDPError) else RAISES, error)
    if found.keys() != reference.keys():
        return Verdict(WRONG, f"only one side has {min(found.keys() ^ reference.keys())}")
    for name, piece in found.items():
        if difference := _difference(piece, reference[name]):
            return Verdict(WRONG, f"{name} {difference}")
    return Verdict(RIGHT, str(dtype))


def _reference(case, dtype):
    try:
        replicas = [fresh(case, dtype) for _ in range(dist.get_world_size())]
    except Exception as error:
        return _because(UNBUILT, error), None
    try:
        reference = train_plain(case, replicas, dtype)
    except Exception as error:
        return _because(PLAIN_FAILS, error), None
    for name, piece in reference.items():
        if ("gradient" in name or "loss" in name) and not piece.local.isfinite().all():
            return Verdict(PLAIN_FAILS, f"{name} is not finite"), None
    if not any("gradient" in name and piece.local.any() for name, piece in reference.items()):
        return Verdict(PLAIN_FAILS, "it has no gradient"), None
    return None, reference


def _of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _because(kind, error):
    detail = " ".join(f"{type(error).__name__}: {error}".split())
    return Verdict(kind, detail, "".join(traceback.format_exception(error)))


def _difference(piece, whole):
    if isinstance(piece, str):
        return f"is {piece}"
    if (piece.shape, piece.local.dtype) != (whole.shape, whole.local.dtype):
        return f"is {piece.local.dtype}{piece.shape}, not {whole.local.dtype}{whole.shape}"
    ours = piece.local.to_dense().double().numpy()
    theirs = piece.cut_from(whole.local.to_dense().double().numpy(), dist.get_rank())
    if np.array_equal(ours, theirs, equal_nan=True):
        return None
    return f"differs by {np.abs(ours - theirs).max():.1e} in {np.abs(theirs).max():.1e} {piece.local.dtype}"
