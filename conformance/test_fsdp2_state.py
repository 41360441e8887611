"""The private names of FSDP2 that libraries use give what they give on FSDP2."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_init import _get_post_forward_mesh_info
from torch.distributed.fsdp._fully_shard._fsdp_state import _get_module_fsdp_state

import fsdp_impl
from examples.int8_all_gather import Int8Gathered
from fsdp_impl.comm.settings import using
from support import wires
from support.checks import Checks
from support.engine import (
    LIKE_A_LARGE_MODEL,
    Stack,
    batch,
    shard_blocks,
    sharded_twins,
    train_both,
    twins,
)

check = Checks()

OF_A_STATE = ["_is_root", "_auto_reshard_after_forward", "_training_state", "_mp_policy", "_device"]
OF_A_GROUP = [
    *("reshard_after_backward", "_reshard_after_forward", "reduce_grads", "all_reduce_grads"),
    *("_training_state", "mesh_info", "post_forward_mesh_info"),
]
OF_A_GROUP += ["mp_policy"] if torch.__version__ < "2.16" else []


def values_of(module):
    if (state := _get_module_fsdp_state(module)) is None:
        return module in _module_state_mapping
    assert state is module._get_fsdp_state() and state._modules == (module,)
    group = state._fsdp_param_group
    groups = [group] * (group is not None)
    assert getattr(state, "_fsdp_param_groups", groups) == groups  # torch 2.11 has none
    of_group = group and {name: getattr(group, name) for name in OF_A_GROUP}
    return {name: getattr(state, name) for name in OF_A_STATE}, of_group


def history(shard, mesh):
    """The values for every module, after each of a script's acts."""
    model, found = Stack(), []
    model.blocks.append(nn.Tanh())
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for block, reshard in zip(model.blocks, (None, True, False, None), strict=True):
        shard(block, mesh=mesh, reshard_after_forward=reshard, mp_policy=policy)
    shard(model, mesh=mesh, mp_policy=policy)

    def look():
        found.append(list(map(values_of, model.modules())))

    def note_phase(*_):
        found.append(model.blocks[1]._get_fsdp_state()._fsdp_param_group._training_state)

    look()
    model.blocks[1].up.register_forward_hook(note_phase)
    model.blocks[1].down.register_full_backward_hook(note_phase)
    model(batch(0, torch.float32)).sum().backward()
    look()
    model.blocks[0].set_reshard_after_backward(False)
    model.blocks[1].set_requires_gradient_sync(False)
    model.blocks[2].set_requires_all_reduce(False)
    look()
    for module, reshard in (model, True), (model.blocks[0], False), (model.blocks[1], False):
        (state := module._get_fsdp_state())._auto_reshard_after_forward = False
        group = state._fsdp_param_group
        group.post_forward_mesh_info = _get_post_forward_mesh_info(reshard, group.mesh_info)
        group.reshard_after_backward = reshard
        group._training_state = TrainingState.IDLE
    look()
    return found


@check
def they_are_fsdp2s(mesh):
    theirs = history(fsdp.fully_shard, mesh)
    assert TrainingState.FORWARD in theirs and TrainingState.PRE_BACKWARD in theirs
    for ours, expected in zip(history(fsdp_impl.fully_shard, mesh), theirs, strict=True):
        assert ours == expected


@check
def a_write_takes_effect(mesh):
    def gathers_in_a_backward():
        for _ in range(2):  # the first goes by the old plan
            loss = model(batch(0)).sum()
            with wires.recording() as log:
                loss.backward()
        return len(log)

    with using(sizes=wires.sizes_of(LIKE_A_LARGE_MODEL)):
        model, plain = sharded_twins(mesh, reshard_after_forward=True)
    before = gathers_in_a_backward()
    model.blocks[0]._get_fsdp_state()._fsdp_param_group.post_forward_mesh_info = None
    assert gathers_in_a_backward() < before
    model.zero_grad()
    train_both(model, plain, mesh=mesh)


class ForOnePass(Int8Gathered):
    """It notes the passes for which it was gathered, as some send other data for each."""

    def fsdp_pre_all_gather(self, mesh, size, stride, module, policy):
        group = module.owner()._get_fsdp_state()._fsdp_param_group
        module.served.append(group._training_state if group._reshard_after_forward else "both")
        return (self.values_,), None

    def fsdp_post_all_gather(self, gathered, metadata, param_dtype, *, out=None):
        return gathered[0], gathered


@check
def an_extension_is_told_of_a_reshard_only_if_one_is_sure(mesh):
    each_pass = [TrainingState.FORWARD, TrainingState.PRE_BACKWARD]
    for options, served in [
        ({"reshard_after_forward": True}, each_pass),
        ({"reshard_after_forward": True, "keep_gathered": 1 << 30}, ["both"]),
        ({}, ["both"]),
    ]:
        model, _ = twins()
        layer = model.blocks[2].up
        layer.weight = nn.Parameter(ForOnePass(layer.weight.detach()))
        layer.owner, layer.served = weakref.ref(model.blocks[2]), []
        shard_blocks(model, mesh, **options)(batch(0)).sum().backward()
        assert layer.served == served


@check
def torchs_registry_holds_copies_and_keeps_nothing_alive(mesh):
    model, _ = sharded_twins(mesh)
    twin = copy.deepcopy(model)
    twin.set_reshard_after_backward(False)
    groups = [_get_module_fsdp_state(each)._fsdp_param_group for each in (model, twin)]
    assert [group.reshard_after_backward for group in groups] == [True, False]
    alive = weakref.ref(model), weakref.ref(twin)
    del model, twin, groups
    gc.collect()
    assert [each() for each in alive] == [None, None]


@check
def shards_have_dtensors_name_and_can_be_pickled(mesh):
    model, _ = sharded_twins(mesh)
    with model.no_sync():
        model(batch(0)).sum().backward()
    weight = model.first.weight
    for tensor in weight, weight.grad, model.state_dict()["first.weight"]:
        assert type(tensor).__name__ == "DTensor"
        assert pickle.loads(pickle.dumps(type(tensor))) is type(tensor)


@check
def what_has_no_counterpart_is_refused(mesh):
    state = sharded_twins(mesh)[0]._get_fsdp_state()
    assert not hasattr(state, "_pre_forward_hook_handle")
    for name, value in ("_training_state", TrainingState.FORWARD), ("mp_policy", None), ("x", 1):
        with pytest.raises(fsdp_impl.FSDPError, match=f"{name} belongs to the runtime of torch"):
            setattr(state._fsdp_param_group, name, value)


test_check = check.on((2,), slow=[(2, 2)])
