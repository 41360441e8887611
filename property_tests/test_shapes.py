"""Any parameter shapes on any mesh, on real processes."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.tensor import Shard

from fsdp_impl import fully_shard
from support.engine import batch, each_path, on_mesh, train_both, twins

MESHES = [(1,), (2,), (3,), (4,), (5,), (2, 2), (3, 1), (1, 3), (3, 2)]
SHAPES = st.lists(st.lists(st.integers(0, 7), max_size=3), min_size=1, max_size=5)


class Bag(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, index):
        return sum((w.sin() * batch(index, shape=w.shape)).sum() for w in self.weights)


@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(st.sampled_from(MESHES), SHAPES, st.integers(0, 2))
def test_gradients_and_weights_equal_one_process(ranks, mesh_shape, shapes, dim):
    def body(mesh):
        for _ in each_path():
            model, plain = twins(lambda: Bag(shapes))
            fully_shard(
                model,
                mesh=mesh,
                reshard_after_forward=True,
                shard_placement_fn=lambda param: Shard(dim % param.ndim),
            )
            train_both(model, plain, steps=1, loss=lambda each, index: each(index))

    on_mesh(ranks, mesh_shape, body)
