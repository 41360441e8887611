"""Inputs are cast at the root only, by default; and the rest of `MixedPrecision`."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

from fsdp_impl import MixedPrecision, MixedPrecisionPolicy, auto_shard, fully_shard
from support.engine import Stack, batch, sharded_twins, twins, whole

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    values: torch.Tensor
    ids: torch.Tensor


class Spy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))
        self.register_buffer("offset", torch.zeros(3))
        self.register_buffer("count", torch.zeros(3, dtype=torch.int64))

    def forward(self, *args, **kwargs):
        self.saw = args, kwargs, self.weight.dtype
        return self.weight * 2


class Parent(Spy):
    def __init__(self):
        super().__init__()
        self.a, self.b = Spy(), Spy()

    def forward(self, x, order="ab"):
        super().forward(x)
        return sum(getattr(self, name)(torch.ones(3)).float() for name in order)


def dtypes(spy):
    """Of its input and of its weight."""
    return spy.saw[0][0].dtype, spy.saw[2]


def test_only_the_root_casts_unless_a_unit_opts_in(ranks):
    def body():
        model = Parent()
        fully_shard(model.a, mp_policy=MixedPrecision(BF16))
        fully_shard(model.b, mp_policy=MixedPrecision(FP16, cast_forward_inputs=True))
        fully_shard(model, mp_policy=MixedPrecision(BF16))
        for order in ("ab", "ba", "bab"):
            model(torch.ones(3), order).sum().backward()
            seen = [dtypes(each) for each in (model, model.a, model.b)]
            assert seen == [(BF16, BF16), (FP32, BF16), (FP16, FP16)]
        assert whole(model.b.weight.grad).tolist() == [8, 8, 8]

        uncast = fully_shard(Spy(), mp_policy=MixedPrecision(BF16, cast_root_forward_inputs=False))
        uncast(torch.ones(3))
        assert dtypes(uncast) == (FP32, BF16)

    ranks(2, body)


def test_nested_arguments_are_cast_and_integers_never(ranks):
    def body():
        model = fully_shard(Spy(), mp_policy=MixedPrecision(BF16))
        x, ids = torch.ones(3), torch.arange(3)
        given = {"deep": [Pair(x, ids), (x > 0, "text")]}
        model(given, x, record=Record(x, ids))
        (nested, second), keywords, _ = model.saw
        pair, (mask, text) = nested["deep"]
        assert (pair.left.dtype, keywords["record"].values.dtype) == (BF16, BF16)
        assert pair.right is ids and keywords["record"].ids is ids
        assert (mask.dtype, text) == (torch.bool, "text")
        assert second is pair.left
        assert given["deep"][0].left is x

    ranks(1, body)


def test_buffer_and_output_dtypes(ranks):
    def body():
        model = fully_shard(Spy(), mp_policy=MixedPrecision(BF16, None, FP16, FP32))
        assert (model().dtype, model.offset.dtype, model.count.dtype) == (FP32, FP16, torch.int64)
        stack = auto_shard(Stack(), mp_policy=MixedPrecision(BF16, output_dtype=FP32))
        assert stack(batch(0)).dtype == FP32

    ranks(2, body)


@pytest.mark.parametrize("cast", [True, False])
def test_torchs_policy_keeps_torchs_meaning(ranks, cast):
    def body():
        seen = []
        for shard in (fully_shard, fsdp.fully_shard):
            model = Parent()
            policy = MixedPrecisionPolicy(BF16, output_dtype=FP16, cast_forward_inputs=cast)
            for module in (model.a, model):
                shard(module, mp_policy=policy)
            output = model(torch.ones(3))
            seen.append([output.dtype, *map(dtypes, (model, model.a, model.b))])
        assert seen[0] == seen[1]

    ranks(2, body)


def test_bf16_equals_a_bf16_copy_added_up_in_fp32(ranks):
    def body():
        for transport in ("direct", "collective"):
            pytest.MonkeyPatch().setenv("FSDP_IMPL_TRANSPORT", transport)
            policy = MixedPrecision(BF16, FP32)
            model, _ = sharded_twins(dtype=FP32, mp_policy=policy, grad_reduction="sum")
            model(batch(dist.get_rank(), FP32)).sum().backward()
            low = twins(dtype=FP32)[0].to(BF16)
            by_rank = [
                torch.autograd.grad(low(batch(rank, BF16)).sum(), list(low.parameters()))
                for rank in range(2)
            ]
            for param, first, second in zip(model.parameters(), *by_rank, strict=True):
                assert torch.equal(whole(param.grad), first.float() + second.float())

    ranks(2, body)
