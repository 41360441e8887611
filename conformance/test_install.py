"""`install()` makes torch's names ours, whoever holds them, but not the harness's baseline."""

import importlib
import logging
import os
import pkgutil
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import fsdp_impl
from fsdp_impl.harness.adapters import Fsdp2Adapter
from fsdp_impl.harness.engines import FSDP2, Setup
from fsdp_impl.harness.jobs.job import Job
from support import wires
from support.engine import Stack, batch

pytestmark = pytest.mark.cpu_only


class Scaler(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def scale(self, x):
        return x @ self.weight


def engine_of(module):
    assert isinstance(module, fsdp.FSDPModule)
    return "ours" if isinstance(module, fsdp_impl.FSDPModule) else "torch's"


def test_every_reference_leads_here_and_one_line_says_so(ranks):
    def body():
        from torch.distributed.fsdp import fully_shard as alias

        def with_a_default(module, shard=alias):
            return shard(module)

        earlier = [alias, partial(alias, reshard_after_forward=True), with_a_default]
        assert [engine_of(shard(Scaler())) for shard in earlier] == ["torch's"] * 3

        lines, logger = [], logging.getLogger("fsdp_impl")
        logger.setLevel(logging.INFO)
        logger.addFilter(lambda record: lines.append(record.levelname))
        fsdp_impl.install()
        fsdp_impl.install()
        assert lines == ([] if torch.distributed.get_rank() else ["WARNING"])

        from torch.distributed._composable.fsdp import fully_shard as composable
        from torch.distributed.fsdp._fully_shard import fully_shard as private

        later = [fsdp.fully_shard, composable, private, partial(composable, grad_reduction="sum")]
        assert [engine_of(shard(Scaler())) for shard in earlier + later] == ["ours"] * 7
        assert engine_of(fsdp.fully_shard(module=Scaler())) == "ours"

    ranks(2, body)


def test_the_helpers_serve_the_modules_of_either_engine(ranks):
    def body():
        from torch.distributed.fsdp import register_fsdp_forward_method, share_comm_ctx

        def two_models():
            torch.manual_seed(0)
            return [fsdp.fully_shard(Scaler()) for _ in range(2)]

        theirs = two_models()
        fsdp_impl.install()
        ours = two_models()
        torch.manual_seed(0)
        plain = Scaler()
        for models in (theirs, ours):
            share_comm_ctx(models)
            register_fsdp_forward_method(models[0], "scale")
            assert torch.equal(models[0].scale(torch.eye(4)), plain.weight)
        assert theirs[0]._get_fsdp_state()._comm_ctx is theirs[1]._get_fsdp_state()._comm_ctx
        register_fsdp_forward_method(plain, "scale")
        assert "scale" not in vars(plain)

    ranks(2, body)


def test_the_harness_keeps_torchs_own_fsdp2(ranks):
    def body():
        fsdp_impl.install()
        Fsdp2Adapter().fully_shard(model := Scaler())
        assert engine_of(model) == "torch's"

        model = nn.Sequential(Scaler(), nn.BatchNorm1d(4), Scaler())
        job = Job(model=lambda: model, batch=lambda *_: None, loss=lambda *_: None)
        FSDP2(job, model, Setup(init_device_mesh("cpu", (2,)), torch.bfloat16))
        assert [engine_of(model), engine_of(model[1])] == ["torch's"] * 2

    ranks(2, body)


def gathered_by_a_second_microbatch(first_block=None, root=None):
    """The bytes, for a model that is given `keep_gathered` at those two units."""
    model = Stack()
    for unit in [*model.blocks, model]:
        given = {model.blocks[0]: first_block, model: root}.get(unit)
        fsdp.fully_shard(unit, reshard_after_forward=True, keep_gathered=given)
    model(batch(0, torch.float32)).sum().backward()
    with wires.recording() as log:
        model(batch(1, torch.float32)).sum().backward()
    return sum(sum(sizes) for primitive, sizes in log if primitive == "all_gather")


def test_keep_gathered_holds_for_every_model_that_is_given_none(ranks, monkeypatch):
    def body():
        fsdp_impl.install()
        usual = gathered_by_a_second_microbatch()
        assert usual > 0

        fsdp_impl.install(keep_gathered=1 << 30)
        fsdp_impl.install()  # as a library might
        assert gathered_by_a_second_microbatch() == 0
        assert gathered_by_a_second_microbatch(root=0) == usual
        assert gathered_by_a_second_microbatch(first_block=0) == usual

        fsdp_impl.install(keep_gathered=0)
        assert gathered_by_a_second_microbatch() == usual
        assert gathered_by_a_second_microbatch(root=1 << 30) == 0

    monkeypatch.setenv("FSDP_IMPL_TRANSPORT", "collective")
    ranks(2, body)


def test_a_bad_keep_gathered_switches_nothing_and_unequal_ones_are_found(ranks):
    def body():
        for bad in ("8GiB", -1, 0.5, True):
            with pytest.raises(fsdp_impl.FSDPError, match="keep_gathered must be a number"):
                fsdp_impl.install(keep_gathered=bad)
        assert engine_of(fsdp.fully_shard(Scaler())) == "torch's"

        fsdp_impl.install(keep_gathered=[0, "auto"][torch.distributed.get_rank()])
        with pytest.raises(fsdp_impl.FSDPError, match="keep_gathered is auto"):
            fsdp.fully_shard(Scaler())

    ranks(2, body)


def test_verls_plugin_switches_a_worker_only_if_its_driver_has_installed(ranks):
    def in_the_driver():
        fsdp_impl.install(keep_gathered=1 << 30)
        fsdp_impl.install(report_every=5)
        hook = pkgutil.resolve_name(os.environ["RAY_RUNTIME_ENV_HOOK"])
        assert hook({"pip": [], "env_vars": {"A": "b"}})["env_vars"]["A"] == "b"
        return hook(None)["env_vars"]

    def in_a_worker(variables):
        os.environ.update(variables)
        importlib.import_module("fsdp_impl.integrations._verl")
        engine = engine_of(fsdp.fully_shard(Scaler()))
        return engine == "ours" and gathered_by_a_second_microbatch() == 0

    assert ranks(2, in_a_worker, {}) == [False, False]
    [variables] = ranks(1, in_the_driver)
    assert ranks(2, in_a_worker, variables | {"FSDP_IMPL_TRANSPORT": "collective"}) == [True, True]
