"""A switched script is told what was sharded, or that nothing was."""

import logging
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

import fsdp_impl
from support import wires
from support.engine import Stack, batch, make_mesh, sgd, shard_blocks

pytestmark = pytest.mark.cpu_only


def shown_from_now():
    """A list that gets each line which Python's logging shows by default."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("fsdp_impl").addHandler(handler)
    return lines


def train(model):
    optimizer = sgd(model.parameters())
    for _ in range(2):
        model(batch(0, torch.float32)).sum().backward()
        optimizer.step()


def test_the_first_rank_says_once_what_was_sharded(ranks):
    def body():
        wires.use(host_of=lambda rank: rank // 2)
        lines = shown_from_now()
        train(shard_blocks(Stack(depth=1)))
        assert lines == [], "a script that imports the engine knows what it has sharded"
        fsdp_impl.install()
        lines.clear()
        model = Stack()
        model.first.requires_grad_(False)
        train(shard_blocks(model, make_mesh((2, 2))))
        train(shard_blocks(Stack(depth=2)))
        return lines

    assert ranks(4, body) == [
        [
            "fsdp_impl runs Stack: 577 parameters (521 trained) in 4 units, as 2 replicas of 2 "
            "shards, on 4 cpu ranks and 2 hosts.",
            "fsdp_impl runs Stack: 406 parameters in 3 units, as 4 shards, on 4 cpu ranks and 2 "
            "hosts.",
        ],
        *[[]] * 3,
    ]


def test_a_job_that_logs_at_info_gets_each_line_once(ranks):
    def body():
        lines = shown_from_now()
        logging.getLogger("fsdp_impl").setLevel(logging.INFO)
        train(shard_blocks(Stack(depth=1)))
        fsdp_impl.install()
        train(shard_blocks(Stack(depth=2)))
        return sum("fsdp_impl" in line for line in lines)

    assert ranks(2, body) == [3, 0]


def fsdp1(model):
    return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"))


def deepspeed(model):
    return type("DeepSpeedEngine", (nn.Sequential,), {})(model)


@pytest.mark.parametrize(
    "wrap, framework, uses, setting",
    [
        (lambda model: model, "__main__", "No model is sharded", "fully_shard(model)"),
        (nn.parallel.DistributedDataParallel, "lightning.pytorch", "DDP", "ModelParallelStrategy"),
        (fsdp1, "accelerate.optimizer", "FSDP1", "fsdp_version: 2"),
        (deepspeed, "transformers.trainer", "DeepSpeed", "--fsdp"),
        (fsdp.fully_shard, "__main__", "before install()", "Call it first"),
    ],
    ids=["nothing", "ddp", "fsdp1", "deepspeed", "too late"],
)
def test_a_script_with_nothing_switched_is_told_once(ranks, wrap, framework, uses, setting):
    def body():
        model = wrap(Stack())
        fsdp_impl.install()
        lines = shown_from_now()
        types.FunctionType(train.__code__, train.__globals__ | {"__name__": framework})(model)
        assert len(lines) == (dist.get_rank() == 0)
        return lines

    [line], _ = ranks(2, body)
    assert "nothing runs on fsdp_impl" in line and uses in line and setting in line
