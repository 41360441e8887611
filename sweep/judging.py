"""The verdict on one model, as one rank sees it."""

import traceback
from dataclasses import dataclass

import torch
import torch.distributed as dist

from fsdp_impl import FSDPError
from sweep.training import fresh, train_plain, train_sharded

RIGHT = "right"
UNBUILT = "cannot be built"
PLAIN_FAILS = "fails unsharded"
UNREPEATABLE = "is not repeatable"
REFUSED = "refused"
RAISES = "raises"
WRONG = "wrong"


@dataclass(frozen=True)
class Verdict:
    kind: str
    detail: str = ""
    stack: str = ""


def judge(case, shard):
    """In float64 if the plain model runs in it, and else in float32."""
    for dtype in torch.float64, torch.float32:
        failure, reference = _reference(case, dtype)
        if not (failures := _of_all_ranks(failure)):
            break
    else:
        return failures[0]
    try:
        shard(model := fresh(case, dtype))
        found = train_sharded(case, model, dtype)
    except Exception as error:
        return _because(REFUSED if isinstance(error, FSDPError) else RAISES, error)
    if not (difference := _first_difference(found, reference)):
        return Verdict(RIGHT)
    if noise := _first_difference(_reference(case, dtype)[1] or {}, reference):
        return Verdict(UNREPEATABLE, noise)
    return Verdict(WRONG, difference)


def _reference(case, dtype):
    """Why there is none, or what the plain model gives. One that proves nothing is a failure."""
    try:
        replicas = [fresh(case, dtype) for _ in range(dist.get_world_size())]
    except Exception as error:
        return _because(UNBUILT, error), None
    try:
        reference = train_plain(case, replicas, dtype)
    except Exception as error:
        return _because(PLAIN_FAILS, error), None
    gradients = {name: seen.values for name, seen in reference.items() if ": gradient " in name}
    for name, gradient in gradients.items():
        if not gradient.isfinite().all():
            return Verdict(PLAIN_FAILS, f"{name} is not finite"), None
    if not any(map(torch.any, gradients.values())):
        return Verdict(PLAIN_FAILS, "all its gradients are zero"), None
    return None, reference


def _of_all_ranks(failure):
    """So that no rank goes on alone to shard."""
    failures = [None] * dist.get_world_size()
    dist.all_gather_object(failures, failure)
    return list(filter(None, failures))


def _because(kind, error):
    detail = " ".join(f"{type(error).__name__}: {error}".split())
    return Verdict(kind, detail, "".join(traceback.format_exception(error)))


def _first_difference(found, reference):
    if found.keys() != reference.keys():
        return f"{min(found.keys() ^ reference.keys())} is on one side only"
    for name, seen in found.items():
        if difference := _difference(seen, reference[name]):
            return f"{name} {difference}"
    return None


def _difference(seen, whole):
    """Two ranks' gradients have one sum in either order, so there is no rounding to allow for."""
    ours, theirs = seen.values, whole.values
    if seen.dim is not None and seen.shape == whole.shape:
        shards = (*theirs.chunk(dist.get_world_size(), seen.dim), theirs.narrow(seen.dim, 0, 0))
        theirs = shards[dist.get_rank()]
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"is {ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
    if torch.equal(ours, theirs):
        return None
    distance = (ours.double() - theirs.double()).abs().max()
    return f"differs by {distance:.1e}, in values up to {theirs.double().abs().max():.1e}"
