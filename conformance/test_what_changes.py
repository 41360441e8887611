"""What sharding changes in torch, and how much of this package a step runs."""

import gc
import inspect
import re
import subprocess
import sys
from collections import Counter, OrderedDict
from functools import partial, partialmethod
from pathlib import Path
from types import FunctionType

import pytest
import torch
from torch import nn

import fsdp_impl

pytestmark = pytest.mark.cpu_only

MIGRATING = Path(__file__).parents[1] / "docs" / "migrating.md"


def attributes_of_torch():
    """Each function and class of torch's modules, and what those classes hold, by name."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torch" and inspect.ismodule(module):
            for key, value in list(vars(module).items()):
                found[f"{name}.{key}"] = value
                if inspect.isclass(value) and value.__module__ == name:
                    found.update({f"{name}.{key}.{k}": v for k, v in vars(value).items()})
    return found


def is_ours(value, depth=3):
    """Whether it is this package's code, or holds some."""
    kind = type(value)  # some of torch's objects answer every attribute, or raise
    if kind in (property, partial, partialmethod):
        return is_ours(value.fget if kind is property else value.func)
    if kind is staticmethod:
        return is_ours(value.__func__)
    inside = []
    if kind is FunctionType:
        if "/fsdp_impl/" in value.__code__.co_filename:
            return True
        inside = [c.cell_contents for c in value.__closure__ or () if ": empty>" not in repr(c)]
        inside += (value.__kwdefaults__ or {}).values()
    elif kind in (list, dict, OrderedDict):
        inside = list(value if kind is list else value.values())
    if depth and any(is_ours(each, depth - 1) for each in inside if callable(each)):
        return True
    return str((value if issubclass(kind, type) else kind).__module__).startswith("fsdp_impl")


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight * weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def print_changes():
    def changed():
        """torch imports some under longer names too."""
        found = attributes_of_torch().items()
        pairs = [(id(value), name.rpartition(".")[2]) for name, value in found if is_ours(value)]
        return list(dict(sorted(pairs, key=lambda pair: -len(pair[1]))).values())

    import torch.distributed.pipelining

    assert changed() == [], "importing must change nothing"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    fsdp_impl.install()
    model = fsdp_impl.fully_shard(nn.Linear(2, 2))
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    Square.apply(model.weight)
    print(*changed())


def test_the_migration_guide_lists_every_change_to_torch():
    code = f"import {__name__} as test; test.print_changes()"
    run = subprocess.run(
        [sys.executable, "-c", code], cwd=MIGRATING.parents[1], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    section = MIGRATING.read_text().partition("### What changes in torch")[2].partition("\n#")[0]
    names = (row.split("|")[1] for row in section.splitlines() if row.startswith("| `"))
    listed = {name.rpartition(".")[2] for cell in names for name in re.findall("`(.+?)`", cell)}
    if not hasattr(torch.autograd.function.BackwardCFunction, "apply_boxed"):
        listed.remove("apply_boxed")
    assert set(run.stdout.split()) == listed


def calls_in_a_steady_step(model):
    """How often each of this package's files is entered."""
    optimizer, calls = torch.optim.AdamW(model.parameters()), Counter()
    package = str(Path(fsdp_impl.__file__).parent)

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            calls[frame.f_code.co_filename.removeprefix(package)] += 1

    for step in range(3):
        sys.setprofile(count if step == 2 else None)
        loss = model(torch.ones(2, 8)).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    sys.setprofile(None)
    return calls


def test_a_step_enters_few_files_and_a_plain_models_makes_few_calls(ranks):
    def body():
        sharded, plain = (nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2))
        for module in (*sharded, sharded):
            fsdp_impl.fully_shard(module)
        gc.collect()  # the replaced parameters, which are watched while they live
        return calls_in_a_steady_step(sharded), calls_in_a_steady_step(plain)

    for of_sharded, of_plain in ranks(2, body):
        assert 0 < len(of_sharded) <= 38, sorted(of_sharded)
        assert 0 < of_plain.total() <= 8, of_plain
