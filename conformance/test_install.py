"""`install()` makes torch's names ours, whoever holds them, but not the harness's baseline."""

import logging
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
        assert lines == ["INFO" if torch.distributed.get_rank() else "WARNING"]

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
