"""`stream_weights` yields what `save_pretrained` would write, and leaves the training alone."""

import copy
import functools
import tempfile
import weakref
from itertools import islice
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from fsdp_impl import CPUOffloadPolicy, FSDPError, auto_shard, fully_shard, stream_weights
from fsdp_impl.comm.wire import Wire
from support.checks import Checks
from support.engine import Block, Stack, make_mesh, shard_blocks, sharded_twins, train_both, twins
from support.huggingface_models import build, with_lora
from support.state import assert_same, net, shard, shards

checks = Checks()


def saved(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, is_main_process=True)
        return {k: v for f in Path(folder).glob("*.safetensors") for k, v in load_file(f).items()}


def streamed(model, **options):
    pairs = list(stream_weights(model, **options))
    assert len(pairs) == len(dict(pairs)) and all(t.is_contiguous() for _, t in pairs)
    assert {t.device.type for _, t in pairs} == {torch.get_default_device().type}
    return dict(pairs)


@functools.cache
def wire_log():
    """The bytes of each gather that this rank launches from now on."""
    log, exchange, all_gather = [], Wire.exchange, Wire.all_gather

    def counted_exchange(wire, sends, receives):
        log.append(sum(t.nbytes for _, t in receives) * wire.size // (wire.size - 1))
        return exchange(wire, sends, receives)

    def counted_all_gather(wire, wholes):
        log.append(sum(t.nbytes for t in wholes))
        return all_gather(wire, wholes)

    Wire.exchange, Wire.all_gather = counted_exchange, counted_all_gather
    return log


def layers(mesh, count=8, width=48):
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))
    return fully_shard(model, mesh=mesh), 4 * width * width


@checks
def awkward_tensors_come_whole_whatever_the_batches(mesh):
    expected = net().state_dict()
    del expected["head.weight"]  # tied
    by_column = {"shard_placement_fn": lambda param: Shard(param.ndim - 1)}
    for options in ({}, by_column, {"offload_policy": CPUOffloadPolicy()}):
        model = shard(net(), mesh, **options)
        model.calls += dist.get_rank()
        for max_bytes in (1, 2000, 1 << 30):
            assert_same(streamed(model, max_bytes=max_bytes), expected)
        halved = {n: t.half() if t.is_floating_point() else t for n, t in expected.items()}
        assert_same(streamed(model, dtype=torch.float16), halved)
    assert_same(streamed(net()), expected)


@checks
def large_tensors_arrive_in_place(mesh):
    for dim in (0, 1):
        model, plain = twins(lambda: nn.Linear(401, 401))
        fully_shard(model, mesh=mesh, shard_placement_fn=lambda p, dim=dim: Shard(dim % p.ndim))
        assert_same(streamed(model), plain.state_dict())


@checks
def the_training_goes_on_undisturbed(mesh):
    model, plain = sharded_twins(mesh)
    for _ in range(2):
        train_both(model, plain, steps=1)
        for _, tensor in stream_weights(model, max_bytes=3000):
            tensor.zero_()
    train_both(model, plain, steps=1)


@checks
def tensors_are_cast_before_they_travel_and_the_next_batch_is_on_its_way(mesh):
    (model, size), log = layers(mesh), wire_log()
    log.clear()
    launched = [len(log) for _ in stream_weights(model, dtype=torch.bfloat16, max_bytes=4 * size)]
    assert log == [size] * 4
    assert launched == [2, 2, 3, 3, 4, 4, 4, 4]
    log.clear()
    assert [len(log) for _ in stream_weights(model, max_bytes=size)] == list(range(1, 9))


@checks
def what_has_been_yielded_is_let_go(mesh):
    seen = []
    for _, tensor in stream_weights(layers(mesh)[0]):
        assert not any(storage() for storage in seen)
        seen.append(weakref.ref(tensor.untyped_storage()))
    assert len(seen) == 8


@checks
def ranks_stop_wherever_they_like(mesh):
    (model, _), log, rank = layers(mesh), wire_log(), dist.get_rank()
    expected = streamed(model)
    for counts in ((8, 0, 3, 1), (0, 0, 8, 0), (1, 2, 2, 0), (0, 0, 0, 0)):
        log.clear()
        found = dict(islice(stream_weights(model, max_bytes=1), counts[rank]))
        assert_same(found, dict(islice(expected.items(), counts[rank])))
        assert len(log) == max(counts)
        dist.barrier()
    with pytest.raises(ZeroDivisionError):
        for number, _ in enumerate(stream_weights(model, max_bytes=40000)):
            assert 1 / (number - 2 * rank)
    dist.barrier()


@checks
def a_stream_that_is_kept_over_a_step_neither_goes_on_nor_communicates(mesh):
    model, plain = sharded_twins(mesh)
    kept, resumed = (stream_weights(model, max_bytes=3000) for _ in range(2))
    others = [stream_weights(model, max_bytes=3000) for _ in range(4)]
    for each in (kept, resumed, *others):
        next(each)
    train_both(model, plain, steps=1)
    with pytest.raises(FSDPError, match="changed while they were being streamed"):
        list(resumed)
    if dist.get_rank() == 1:
        kept.close()
    train_both(model, plain, steps=1)
    kept.close()


@checks
def bad_arguments_raise_on_every_rank_at_the_call(mesh):
    model, odd = layers(mesh)[0], dist.get_rank() == 1
    for options, message in [
        ({"dtype": torch.int8 if odd else None}, "dtype must be one of"),
        ({"max_bytes": 0}, "max_bytes must be"),
        ({"dtype": torch.float16 if odd else None}, "differ from rank 0 in their arguments"),
    ]:
        with pytest.raises(FSDPError, match=message):
            stream_weights(model, **options)


@checks
def transformers_models_have_the_names_of_their_files(mesh):
    for name in ("gpt2", "mixtral", "resnet"):
        assert_same(streamed(auto_shard(build(name), mesh=mesh)), saved_alone(build(name)))


def saved_alone(model):
    """transformers writes on the first rank only."""
    found = [{name: t.clone() for name, t in saved(model).items()}]
    dist.broadcast_object_list(found)
    assert found[0]
    return found[0]


ADAPTED = [
    ("llama", {"modules_to_save": ["norm"], "target_modules": ["q_proj", "embed_tokens"]}),
    ("llama", {"use_dora": True}),
    ("gpt2", {"lora_bias": True, "fan_in_fan_out": True}),
    ("mixtral", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
]


def adapted(name, options):
    model = with_lora(build(name), **options)
    for param in model.parameters():
        param.data.mul_(1 + param.requires_grad)
    return model


@checks
def adapters_are_merged_as_peft_merges_them(mesh):
    for name, options in ADAPTED:
        model = auto_shard(adapted(name, options), mesh=mesh)
        before, expected = shards(model), saved_alone(adapted(name, options).merge_and_unload())
        for _ in range(2):
            assert_same(streamed(model, merge_adapters=True, max_bytes=9000), expected)
        rounded = {name: tensor.bfloat16() for name, tensor in expected.items()}
        assert_same(streamed(model, merge_adapters=True, dtype=torch.bfloat16), rounded)
        assert_same(shards(model), before)
        with model.disable_adapter():
            assert_same(streamed(model, merge_adapters=True), saved_alone(build(name)))


@checks
def adapters_that_are_not_merged_follow_the_base(mesh):
    plain = adapted(*ADAPTED[0])
    plain.add_adapter("unused", copy.deepcopy(plain.peft_config["default"]))
    base = saved_alone(build("llama"))
    expected = base | peft.get_peft_model_state_dict(plain, save_embedding_layers=False)
    found = streamed(auto_shard(copy.deepcopy(plain), mesh=mesh))
    assert_same(found, expected)
    assert set(islice(found, len(base))) == set(base)


@checks
def a_merge_unties_the_head_and_a_prompt_cannot_be_merged(mesh):
    plain = with_lora(build("gpt2"), target_modules=["lm_head"])
    found = streamed(auto_shard(copy.deepcopy(plain), mesh=mesh), merge_adapters=True)
    embedding = build("gpt2").lm_head.weight
    assert_same(found["transformer.wte.weight"], embedding)
    assert_same(found["lm_head.weight"], embedding + plain.lm_head.get_delta_weight("default"))
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = auto_shard(peft.get_peft_model(build("llama"), prompt), mesh=mesh)
    with pytest.raises(FSDPError, match="cannot be merged"):
        stream_weights(model, merge_adapters=True)


test_on_a_mesh = checks.on((3,), slow=[(2, 2)])


def test_each_tensor_goes_by_its_own_mesh_and_placements(ranks):
    def body():
        mesh = make_mesh((2, 2), ("shard", "tp"))
        model, plain = twins(lambda: Stack(depth=2, block=lambda: Block(hidden=10)))
        for block in model.blocks:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["tp"], plan)
        shard_blocks(model, mesh["shard"])
        for name, places in {"a": [Shard(1), Shard(0)], "b": [Replicate(), Shard(0)]}.items():
            plain.register_buffer(name, whole := torch.arange(15.0).view(5, 3))
            model.register_buffer(name, distribute_tensor(whole, mesh, places))
        permuted = DeviceMesh(mesh.device_type, [[3, 1], [2, 0]])
        own = torch.full((2, 3), dist.get_rank())
        model.register_buffer("c", DTensor.from_local(own, permuted, [Shard(1), Shard(0)]))
        plain.register_buffer("c", model.c.full_tensor())
        assert_same(streamed(model), plain.state_dict())

    ranks(4, body)
