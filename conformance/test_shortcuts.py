"""Calls at rest that skip DTensor give what DTensor gives."""

from functools import partial
from itertools import product
from math import inf
from unittest.mock import patch

import pytest
import torch
from torch import Tensor
from torch.distributed import fsdp

import fsdp_impl
from fsdp_impl.resting import tensor
from support.engine import Stack, batch, meshes, on_mesh


def everyday_calls(engine, mesh):
    torch.manual_seed(0)
    model = engine.fully_shard(Stack(), mesh=mesh)
    params = list(model.parameters())
    with torch.no_grad():
        for param in params:
            param.grad = param.detach() * 3
        averages = [param.data.clone() for param in params]
        torch._foreach_lerp_(averages, [param.grad for param in params], 0.25)
        for average, param in zip(averages, params, strict=True):
            average.data.mul_(0.5).add_(param.data.sign(), alpha=0.125)
    model.load_state_dict(dict(zip(model.state_dict(), averages, strict=True)))
    return model, averages


@meshes
def test_they_take_no_other_way_and_equal_fsdp2s(ranks, shape):
    def body(mesh):
        with patch.object(tensor, "route", side_effect=AssertionError("it took the long way")):
            ours, _ = everyday_calls(fsdp_impl, mesh)
        theirs, _ = everyday_calls(fsdp, mesh)
        with patch.object(tensor, "route", wraps=tensor.route) as route:
            norms = [torch.nn.utils.clip_grad_norm_(m.parameters(), 0.5) for m in (ours, theirs)]
        assert route.call_count < 6
        assert norms[0].full_tensor() == norms[1].full_tensor() > 0.5
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            for pair in (one, other), (one.grad, other.grad):
                assert pair[0].placements == pair[1].placements
                assert torch.equal(*(each.to_local() for each in pair))

    on_mesh(ranks, shape, body)


ALWAYS_SHORT = [
    Tensor.float,
    Tensor.double,
    Tensor.contiguous,
    Tensor.sum,
    torch.zeros_like,
    partial(torch.full_like, fill_value=3, dtype=torch.int32),
    lambda t: torch.empty_like(t, device="cpu").copy_(t),
    lambda t: t.to(torch.bfloat16).half().to("cpu", copy=True),
    lambda t: torch._foreach_add(torch._foreach_mul([t, t], 2), [t, t])[1],
]
MAY_COMMUNICATE = [
    *(Tensor.norm, Tensor.mean, Tensor.max, Tensor.amin, Tensor.any, Tensor.all),
    *(partial(torch.linalg.vector_norm, ord=order) for order in (0, 1, 2.0, 3, inf)),
    *(partial(Tensor.sum, dim=dim, keepdim=True) for dim in (0, -1)),
    *(partial(Tensor.mean, dim=dim, dtype=torch.float32) for dim in (0, -1)),
    lambda t: t.max(0).values,
    lambda t: torch._foreach_pow(2.0, [t])[0],
]


@meshes
def test_casts_and_reductions_are_those_of_the_long_way(ranks, shape):
    @torch.no_grad()
    def body(mesh):
        model, _ = everyday_calls(fsdp_impl, mesh)
        params = model.first.weight, model.head.weight  # some ranks have no head
        for call, param in product((*ALWAYS_SHORT, *MAY_COMMUNICATE), params):
            with patch.object(tensor, "allows_shortcuts", return_value=False):
                expected = call(param)
            with patch.object(tensor, "route", wraps=tensor.route) as route:
                first, again = call(param), call(param)
            assert not (route.called and call in ALWAYS_SHORT)
            for found in first, again:
                assert (found is param) == (expected is param)
                assert found._spec == expected._spec
                torch.testing.assert_close(
                    found.to_local(), expected.to_local(), rtol=0, atol=0, equal_nan=True
                )

    on_mesh(ranks, shape, body)


def test_versions_and_errors_are_as_in_one_process(ranks):
    def body():
        model = fsdp_impl.fully_shard(Stack())
        param = next(model.parameters())
        before = param._version
        param.data.mul_(2)
        assert param._version == before
        param.detach().mul_(2)
        assert param._version > before
        assert not param.detach().requires_grad and (param.detach() > 0).dtype is torch.bool
        with pytest.raises(RuntimeError, match="requires grad"):
            param.mul_(2)
        model(batch(0, torch.float32)).sum().backward()
        param.grad.fill_(torch.inf)
        with pytest.raises(RuntimeError, match="non-finite"):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)

    ranks(2, body)
