"""Half precision has little range and few digits, so where gradients are rounded matters."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_impl import MixedPrecisionPolicy, clip_grad_norm_, data_parallel, fully_shard
from support.engine import each_path, on_mesh, whole

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("shape", [(2,), (4,), (2, 2), (2, 1)], ids=str)
def test_a_mean_that_fits_is_not_lost_to_a_sum_that_does_not(ranks, shape):
    gradient = [40000.0, -65504.0, 2.0**-14, 1.0, 2.0**-20]

    def body(mesh):
        for _ in each_path():
            for stored, policy in (torch.float32, torch.float16), (torch.float16, None):
                for sync in True, False:
                    model = nn.Linear(5, 16, dtype=stored)
                    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(policy))
                    model.set_requires_gradient_sync(sync)
                    model(torch.tensor([gradient], dtype=stored)).float().sum().backward()
                    model.set_requires_gradient_sync(True)
                    model.finalize_backward()
                    assert whole(model.weight.grad).tolist() == [gradient] * 16

    on_mesh(ranks, shape, body)


@pytest.mark.parametrize("shape", [(2,), (2, 2)], ids=str)
def test_a_grad_dtype_keeps_the_digits_that_the_stored_dtype_would_lose(ranks, shape):
    def widen(model):
        model.weight.grad_dtype = torch.float32
        return model

    def body(mesh):
        def shard(model):
            return fully_shard(model, mesh=mesh)

        def after_a_forward(model):
            shard(model)(torch.ones(1, 3, dtype=torch.bfloat16))
            return widen(model)

        orders = {
            "before sharding": lambda model: shard(widen(model)),
            "after sharding": lambda model: widen(shard(model)),
            "before a conversion": lambda model: shard(widen(model.half())).bfloat16(),
            "after a forward": after_a_forward,
        }
        terms = [[2.0**-9 if rank else 1.0, 2.0**-10] for rank in range(mesh.size())]
        mean = sum(map(sum, terms)) / mesh.size()
        for _ in each_path():
            for order, prepare in orders.items():
                for sync in True, False:
                    model = prepare(nn.Linear(3, 40, dtype=torch.bfloat16))
                    for term, syncs in zip(terms[dist.get_rank()], (sync, True), strict=True):
                        model.set_requires_gradient_sync(syncs)
                        model(torch.full((1, 3), term, dtype=torch.bfloat16)).sum().backward()
                    assert whole(model.weight.grad).tolist() == [[mean] * 3] * 40, order
                    assert model.bias.grad.dtype == torch.bfloat16
        before = whole(model.weight).clone()
        norm = clip_grad_norm_(model.parameters(), 100.0)
        assert norm.item() == pytest.approx((120 * mean**2 + 40 * 2**2) ** 0.5, rel=2**-8)
        torch.optim.SGD(model.parameters(), lr=1).step()
        assert torch.equal(whole(model.weight), before.sub_(whole(model.weight.grad)))

    on_mesh(ranks, shape, body)


def test_data_parallel_accumulates_in_a_grad_dtype(ranks):
    def body(mesh):
        model = nn.Linear(3, 4, bias=False, dtype=torch.bfloat16)
        model.weight.grad_dtype = torch.float32
        data_parallel(model, mesh)
        for term in 1.0, 2.0**-10:
            model(torch.full((1, 3), term, dtype=torch.bfloat16)).sum().backward()
        [param] = model.parameters()
        assert whole(param.grad).unique().tolist() == [2 + 2.0**-9]

    on_mesh(ranks, (2,), body)
