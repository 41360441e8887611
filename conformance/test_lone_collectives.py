"""An operation on a shard that needs other ranks raises on all if only some make it."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.tensor import Replicate

from fsdp_impl import FSDPError, stream_weights
from fsdp_impl.protocol import long_waits
from fsdp_impl.resting import collectives
from support.checks import Checks
from support.engine import Stack, backward_both, batch, on_mesh, sharded_twins, train_both

check = Checks()

COMMUNICATING = [
    lambda w: w.grad.isnan().any().logical_not(),
    lambda w: w.full_tensor(),
    lambda w: w.detach().full_tensor(),
    lambda w: w.grad.redistribute(placements=[Replicate()]),
    lambda w: w.detach()[1],
    lambda w: w.std(),
    lambda w: w.detach()[[0, 2]],
    lambda w: w @ w.T,
    lambda w: w.grad.abs().sum().sqrt(),
    lambda w: w.data[1].zero_(),
    lambda w: torch.nn.utils.clip_grad_norm_([w], 1e9),
]


def after_a_backward(mesh):
    model, plain = sharded_twins(mesh, lambda: Stack(depth=1))
    weights = [each.blocks[0].up.weight for each in (model, plain)]
    backward_both(model, plain)
    return model, plain, *weights


@check
def one_rank_alone_is_refused_and_training_goes_on(mesh):
    model, plain, weight, _ = after_a_backward(mesh)
    for operation in COMMUNICATING:
        with pytest.raises(FSDPError, match=r"(?s)test_lone_collectives\.py:\d+.*on every rank"):
            operation(weight) if dist.get_rank() == 0 else model(batch(0))
    train_both(model, plain, 1)


@check
def so_is_a_penalty_between_a_forward_and_its_backward(mesh):
    model, _, weight, _ = after_a_backward(mesh)
    for penalty in (torch.std, torch.norm, lambda w: w.abs().sum(), lambda w: w.sum().exp()):
        loss = model(batch(0)).sum()
        with pytest.raises(FSDPError, match=r"(?s)test_lone_collectives\.py:\d+.*on every rank"):
            (loss + penalty(weight) if dist.get_rank() == 0 else loss).backward()


@check
def ranks_meet_once_for_a_whole_state_dict_if_all_take_one(mesh):
    model, plain, _, _ = after_a_backward(mesh)
    whole = partial(get_model_state_dict, model, options=StateDictOptions(full_state_dict=True))
    with mock.patch.object(collectives, "compare", wraps=collectives.compare) as compare:
        together = whole()
    assert compare.call_count == 1
    if dist.get_rank() == 0:
        mixed = whole()
    else:
        mixed = {name: value.full_tensor() for name, value in model.state_dict().items()}
    for name, value in plain.state_dict().items():
        assert torch.equal(together[name], value) and torch.equal(mixed[name], value)
    with pytest.raises(FSDPError, match=r"(?s)test_lone_collectives\.py:\d+.*on every rank"):
        whole() if dist.get_rank() == 0 else model(batch(0))
    train_both(model, plain, 1)


@check
def what_needs_no_other_rank_is_still_free(mesh):
    model, plain, weight, _ = after_a_backward(mesh)
    if dist.get_rank() == 0:
        assert (weight.grad * 2).abs().sum().to_local() == 2 * weight.grad.to_local().abs().sum()
    train_both(model, plain, 1)


@check
def all_may_gather_in_a_loop_over_a_stream_or_on_another_thread(mesh):
    model, plain, weight, expected = after_a_backward(mesh)
    names = []
    for name, _ in stream_weights(model, max_bytes=1):
        names.append(name)
        assert torch.equal(weight.detach().full_tensor(), expected)
    assert names == list(plain.state_dict())
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(weight.detach().full_tensor).result(), expected)


@check
def a_weight_that_is_not_a_number_can_be_logged(mesh):
    model, _, _, _ = after_a_backward(mesh)
    shard = model.first.weight
    shard.data[0, 0] = torch.nan
    with torch.no_grad():
        model(batch(0))
    if dist.get_rank() == 0:
        assert f"{shard.norm():.1f}" == "nan"


test_check = check.on((2,), slow=[(3,)])


@pytest.mark.cpu_only  # on a device the host does not wait
def test_one_replica_may_gather_alone_and_a_rank_that_waits_in_it_names_the_line(ranks):
    def body(mesh):
        _, _, weight, expected = after_a_backward(mesh)
        store = dist.distributed_c10d._get_default_store()

        class Announce(logging.Handler):
            def emit(self, record):
                store.set("warning", record.getMessage())

        if dist.get_rank() == 0:
            logging.getLogger("fsdp_impl").addHandler(Announce())
        elif dist.get_rank() == 1:
            assert b"test_lone_collectives.py" in store.get("warning")
        if dist.get_rank() < 2:
            with mock.patch.object(long_waits, "_WARN_SECONDS", 60 * dist.get_rank()):
                assert torch.equal(weight.detach().full_tensor().cpu(), expected.cpu())
        dist.barrier()

    on_mesh(ranks, (2, 2), body)
