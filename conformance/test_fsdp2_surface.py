"""Everything that the installed FSDP2 offers works, or is a documented hint."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

import fsdp_impl
from fsdp_impl import FSDPError, FSDPModule
from support.engine import assert_same_gradients, backward_both, batch, sharded_twins

MIGRATING = (Path(__file__).parents[1] / "docs" / "migrating.md").read_text()


def documented(heading):
    section = MIGRATING.split(f"### {heading}\n")[1].split("\n#")[0]
    first_cells = re.findall(r"^(?:\| |- )([^|\n]*)", section, re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(first_cells)))


WORK, HINTS = map(documented, ("Works", "No effect"))
METHODS = {name for name in vars(fsdp.FSDPModule) if not name.startswith("_")}


@pytest.mark.cpu_only
def test_nothing_is_unaccounted_for():
    arguments = set(inspect.signature(fsdp.fully_shard).parameters) - {"module"}
    fields = {field.name for field in dataclasses.fields(fsdp.MixedPrecisionPolicy)}
    assert (METHODS | arguments | fields) - (WORK | HINTS) == set()
    assert arguments - set(inspect.signature(fsdp_impl.fully_shard).parameters) == set()
    assert METHODS - set(vars(FSDPModule)) == set()
    for name in METHODS & WORK:
        theirs, ours = (inspect.signature(getattr(c, name)) for c in (fsdp.FSDPModule, FSDPModule))
        assert list(ours.parameters) == list(theirs.parameters), name


def test_hints_change_nothing(ranks):
    def body():
        model, plain = sharded_twins()
        assert isinstance(model, fsdp.FSDPModule) and isinstance(model.blocks[0], FSDPModule)
        for name in METHODS & HINTS:
            getattr(model, name)(False)
        backward_both(model, plain)
        assert_same_gradients(model, plain)

    ranks(2, body)


def test_unshard_and_reshard(ranks):
    def body():
        model, plain = sharded_twins()
        block = model.blocks[0]
        block.unshard()
        assert torch.equal(block.up.weight, plain.blocks[0].up.weight)
        block.reshard()
        assert isinstance(block.up.weight, DTensor)

        model.unshard(async_op=True).wait()
        for each in (model, plain):
            (each.head.weight.sum() + each(batch(0)).sum()).backward()
        assert isinstance(model.head.weight, DTensor)
        assert_same_gradients(model, plain)

        block.unshard()
        with torch.no_grad():
            block.up.weight.zero_()
        with pytest.raises(FSDPError, match=r"blocks\.0\.up\.weight was written to after unshard"):
            block.reshard()

    ranks(2, body)


def test_the_engine_never_enters_torchs_runtime(ranks):
    def body():
        import sys

        files = set()
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        backward_both(*sharded_twins())
        sys.setprofile(None)
        assert any("fsdp_impl" in file for file in files)
        assert [file for file in files if "torch/distributed/fsdp" in file] == []

    ranks(2, body)
