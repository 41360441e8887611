"""Optimizers from bitsandbytes, torchao and prodigyopt give one process's bits on shards."""

import warnings
from functools import partial

import bitsandbytes as bnb
import pytest
import torch
import torchao.optim
import transformers as hf
from prodigyopt import Prodigy
from torch.distributed.tensor import DTensor

from fsdp_impl import (
    load_checkpoint,
    load_optim_state_dict,
    optim_state_dict,
    save_checkpoint,
)
from fsdp_impl.integrations.trainer import Trainer
from fsdp_impl.state.optimizer_owners import split_subclasses
from support.engine import (
    Block,
    assert_same_weights,
    backward_both,
    on_mesh,
    sharded_twins,
)
from support.huggingface_models import build
from support.huggingface_training import arguments, assert_same_run, train, trainer_for, whole
from support.optimizers import Model, Training, in_groups
from support.state import assert_same, refusal

pytestmark = pytest.mark.cpu_only

# Its matrices are large enough to be quantised, and three ranks cut them inside a block of codes.
WIDE = partial(Model, block=partial(Block, hidden=1024))


def bnb_with_an_override(model):
    manager = bnb.optim.GlobalOptimManager.get_instance()
    manager.initialize()
    manager.register_module_override(model.blocks[1].up, "weight", {"optim_bits": 32})
    return in_groups(bnb.optim.AdamW8bit)(model)


EIGHT_BIT = {"bitsandbytes": bnb_with_an_override, "torchao": in_groups(torchao.optim.AdamW8bit)}


def codes(training):
    return split_subclasses(training.state())


@pytest.mark.parametrize(
    ("library", "compiles"),
    [
        ("bitsandbytes", False),
        ("torchao", False),
        pytest.param("torchao", True, marks=pytest.mark.slow),
    ],
)
def test_8_bit_adamw_is_one_process_and_resumes_on_another_mesh(ranks, tmp_path, library, compiles):
    make = EIGHT_BIT[library]

    def start():
        torch.compiler.set_stance("default" if compiles else "force_eager")
        warnings.filterwarnings("error", ".*every rank keeps")

    def first(mesh):
        start()
        ours = Training(mesh, make, WIDE).train(range(3))
        found = codes(ours)
        save_checkpoint(tmp_path / "saved", ours.model, ours.optimizers)
        assert_same(found, codes(Training(None, make, WIDE).train(range(3))))
        moments = found[1]["state"]["blocks.1.down.weight"]
        quantised = moments["state1"] if "state1" in moments else moments["exp_avg"]["codes"]
        assert quantised.dtype == torch.uint8
        if library == "bitsandbytes":
            assert found[1]["state"]["blocks.1.up.weight"]["state1"].dtype == torch.float32

    def second(mesh):
        start()
        expected = codes(Training(None, make, WIDE).train(range(5)))
        ours = Training(mesh, make, WIDE)
        load_checkpoint(tmp_path / "saved", ours.model, ours.optimizers)
        state = optim_state_dict(ours.model, ours.train([3]).optimizers)
        ours.optimizers[0].state.clear()
        load_optim_state_dict(ours.model, ours.optimizers, state)
        assert_same(codes(ours.train([4])), expected)

    on_mesh(ranks, (3,), first, timeout=550)
    on_mesh(ranks, (2, 2), second, timeout=550)


def test_quantised_state_loads_as_its_values_where_state_is_sharded(ranks):
    def body(mesh):
        torch.compiler.set_stance("force_eager")
        plain = Training(None, EIGHT_BIT["torchao"], WIDE).train([0])
        state = optim_state_dict(plain.model, plain.optimizers)
        model = Training(mesh, lambda _: [], WIDE).model
        [optimizer] = EIGHT_BIT["torchao"](model)
        load_optim_state_dict(model, optimizer, state)
        moment = optimizer.state[model.blocks[0].up.weight]["exp_avg"]
        assert isinstance(moment, DTensor)
        expected = state["state"]["blocks.0.up.weight"]["exp_avg"].dequantize()
        assert torch.equal(moment.full_tensor(), expected)

    on_mesh(ranks, (2,), body)


def test_prodigy_is_one_process_and_resumes(ranks, tmp_path):
    def make(model):
        return [Prodigy(model.parameters(), d0=1e-3)]

    def body(mesh):
        with pytest.warns(UserWarning, match="Prodigy may couple its parameters"):
            ours, resumed = Training(mesh, make).train(range(3)), Training(mesh, make)
        save_checkpoint(tmp_path / "saved", ours.model, ours.optimizers)
        load_checkpoint(tmp_path / "saved", resumed.model, resumed.optimizers)
        expected = Training(None, make).train(range(6)).state()
        assert expected[1]["param_groups"][0]["d"] > 1e-3
        assert_same(resumed.train(range(3, 6)).state(), expected)
        resumed.optimizers = make(resumed.model)  # as the Trainer leaves it
        load_checkpoint(tmp_path / "saved", resumed.model, resumed.optimizers)
        assert_same(resumed.train(range(3, 6)).state()[0], expected[0], 1e-6)

    on_mesh(ranks, (3,), body)


def test_without_shard_optimizer_prodigy_is_right_and_bitsandbytes_names_it(ranks):
    def body(mesh):
        model, plain = sharded_twins(mesh)
        optimizers = [Prodigy(each.parameters(), d0=1e-3) for each in (model, plain)]
        for step in range(4):
            backward_both(model, plain, step)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_same_weights(model, plain)
        training = Training(mesh, lambda _: [], WIDE)
        training.backward(0)
        assert "shard_optimizer" in refusal(bnb.optim.AdamW8bit(training.model.parameters()).step)

    on_mesh(ranks, (2,), body)


def test_the_trainer_with_8_bit_adamw_is_the_stock_trainer(ranks, tmp_path):
    def body():
        runs = []
        for kind in Trainer, hf.Trainer:
            bnb.optim.GlobalOptimManager.get_instance().initialize()
            model = build("llama", intermediate_size=512)
            trainer = trainer_for(kind, model, arguments(tmp_path, optim="adamw_bnb_8bit"))
            runs.append(train(trainer))
            assert torch.uint8 in {s["state1"].dtype for s in trainer.optimizer.state.values()}
        return runs

    found = ranks(2, body)
    assert_same_run(*(whole([each[which] for each in found]) for which in (0, 1)))
