"""float16 has little range, so the order of summing and dividing matters."""

import pytest
import torch
from torch import nn

from fsdp_impl import MixedPrecisionPolicy, fully_shard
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
