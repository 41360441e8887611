"""Nothing piles up, and nothing waits for the garbage collector."""

import gc
import weakref

import torch
import torch.distributed as dist

from fsdp_impl import clip_grad_norm_
from support import wires
from support.engine import LIKE_A_LARGE_MODEL, ShardwiseSGD, batch, sharded_twins


def census():
    objects = gc.get_objects()
    return sum(type(each) is torch.Tensor for each in objects), len(objects)


def test_memory_is_flat_over_300_steps(ranks):
    def body():
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        model, _ = sharded_twins()
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        if torch.__version__ < "2.13":  # its own optimizers leak a few objects a step on DTensors
            optimizer = ShardwiseSGD(model.parameters())
        storages = weakref.WeakSet()  # these may be held from C++, out of the census's sight
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_hook(
                    lambda m, _, out: storages.update(t.untyped_storage() for t in (m.weight, out))
                )
        gc.freeze()
        gc.disable()
        counts = {}
        for step in range(301):
            if step % 3 == 0:
                model(batch(step))  # its backward never comes
            if step % 5 == 0:
                with torch.no_grad():
                    model(batch(step))
            model(batch(step), [(step + dist.get_rank()) % 3, 1]).square().mean().backward()
            clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            assert len(storages) == 0
            if step in (60, 300):
                tensors, _ = census()
                gc.collect()
                counts[step] = tensors, census()[1]
        assert counts[300][0] <= counts[60][0]
        assert counts[300][1] - counts[60][1] < 240  # less than one object a step

    ranks(2, body, timeout=300)


def test_a_deleted_model_is_freed(ranks):
    def body():
        model, _ = sharded_twins()
        model(batch(0)).sum().backward()
        model(batch(0))
        shard = weakref.ref(next(model.first.parameters())._local_tensor)
        del model
        gc.collect()
        assert shard() is None

    ranks(2, body)
