"""On tensors at rest, the operators of torch's own test catalogue give one process's results."""

import logging
import random
import re
import warnings
from collections import defaultdict
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils._pytree import tree_leaves, tree_map_only

from fsdp_impl import fully_shard
from fsdp_impl._torch.engine import as_dtensor
from fsdp_impl.harness.ranks import report
from fsdp_impl.resting.tensor import put_to_rest

pytestmark = pytest.mark.cpu_only

WORLD, SAMPLES = 3, 6  # three ranks cut most samples unevenly, and leave some shards empty
# DTensor gives these a wrong result, or raises on some ranks only.
FOUND = """
    cov item linalg.matrix_norm nn.functional.binary_cross_entropy nn.functional.conv1d
    nn.functional.cosine_embedding_loss nn.functional.mse_loss nn.functional.one_hot
    nn.functional.rrelu nanquantile new_ones norm.inf quantile squeeze_copy"""
LEFT_OUT = re.compile(
    "empty|jiterator|sparse|resize|as_strided|^_|^torch.ops"  # no values, or about memory itself
    "|^short$"  # gloo cannot send it
    "|^bfloat16$|^half$|lowrank"  # results that are rounded, or not unique
    "|pool|interpolate|upsample|grid_sample|attention"  # slow; some pooling fails (docs/testing.md)
)


def on_rows(tensor, mesh, dim):
    if not tensor.ndim:
        return as_dtensor(tensor, mesh, [Replicate()], ())
    dim, rows = dim % tensor.ndim, -(-tensor.size(dim) // WORLD)
    own = tensor.movedim(dim, 0)[dist.get_rank() * rows :][:rows].movedim(0, dim)
    return as_dtensor(own.contiguous().clone(), mesh, [Shard(dim)], tensor.shape)


def in_terms(tensor, mesh):
    """They add up to `tensor` exactly."""
    if not tensor.is_floating_point():
        return as_dtensor(tensor, mesh, [Replicate()], tensor.shape)
    return as_dtensor(tensor * (1, 1, -1)[dist.get_rank()], mesh, [Partial()], tensor.shape)


FORMS = {
    "rows": lambda tensor, mesh: on_rows(tensor, mesh, 0),
    "columns": lambda tensor, mesh: on_rows(tensor, mesh, -1),
    "terms": in_terms,
}


def samples_of(op):
    """The same on every rank."""
    supported = op.supported_dtypes("cpu")
    if not (dtype := next((t for t in (torch.float64, torch.int64) if t in supported), None)):
        return []
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    found = [(s.input, s.args, s.kwargs) for s in op.sample_inputs("cpu", dtype)]
    found = [each for each in found if tensors_in(each[0]) and all(map(is_usual, tensors_in(each)))]
    return found[:: max(1, len(found) // SAMPLES)]


def tensors_in(value):
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def is_usual(tensor):
    return tensor.numel() and tensor.layout == torch.strided


def outcome(function, sample, shard, differentiates):
    """The results, the first operand after the call, and the operands' gradients."""

    def operand(tensor, is_first=False):
        made = tensor.detach().clone(memory_format=torch.contiguous_format)
        made = shard(made) if is_first or made.is_floating_point() else made
        return made.requires_grad_(differentiates and made.is_floating_point())

    first = tree_map_only(Tensor, lambda tensor: operand(tensor, is_first=True), sample[0])
    args, kwargs = tree_map_only(Tensor, operand, sample[1:])
    torch.manual_seed(1)
    results = [whole(each) for each in tree_leaves(function(first, *args, **kwargs))]
    if tracked := [each for each in tensors_in(results) if each.requires_grad]:
        sum(each.sin().sum().real for each in tracked).backward()
    gradients = [each.grad for each in tensors_in((first, args, kwargs)) if differentiates]
    return [*results, *map(whole, tensors_in(first)), *map(whole, gradients)]


def whole(value):
    """A shard's gradient is dense, also where one process's is sparse."""
    if isinstance(value, DTensor):
        return value.full_tensor()
    return value.to_dense() if isinstance(value, Tensor) else value


def verdicts_on(op, mesh):
    """A case is refused if every rank raises."""
    calls = [(op.op, False), (op.inplace_variant, False), (op.op, op.supports_autograd)]
    for sample, (function, differentiates) in product(samples_of(op), dict.fromkeys(calls)):
        try:
            expected = outcome(function, sample, lambda tensor: tensor, differentiates)
        except Exception:
            continue  # one process refuses it too
        for form, cut in FORMS.items():
            if differentiates and cut is in_terms:
                continue  # no parameter is such a sum
            shapes = tree_map_only(Tensor, lambda tensor: list(tensor.shape), sample)
            case = f"{op.full_name}{'' if function is op.op else '_'} on {form} of {shapes}"
            report(case := case + ", with gradients" * differentiates)
            fault, is_done = None, False
            try:
                found = outcome(
                    function, sample, lambda t, cut=cut: put_to_rest(cut(t, mesh)), differentiates
                )
                is_done = True
                torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6, equal_nan=True)
            except Exception as error:
                fault = is_done, f"{case}: {error!r:.200}"
            dist.all_gather_object(faults := [None] * WORLD, fault)
            if not any(faults):
                yield "right", case
            else:
                is_refused = all(each and not each[0] for each in faults)
                yield "refused" if is_refused else "wrong", next(filter(None, faults))[1]


def cases_by_verdict(is_chosen):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    mesh, cases = fully_shard(nn.Linear(1, 1)).weight.device_mesh, defaultdict(list)
    for op in filter(lambda op: is_chosen(op.full_name), op_db):
        for verdict, case in verdicts_on(op, mesh):
            cases[verdict].append(case)
    return cases


def test_operators_that_dtensor_gets_wrong(ranks):
    cases = ranks(WORLD, cases_by_verdict, FOUND.split().__contains__)[0]
    assert cases["wrong"] == []
    assert [case for case in cases["refused"] if ", with gradients" not in case] == []
    assert {case.split()[0] for case in cases["right"]} >= set(FOUND.split())


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_all_operators(ranks):
    """DTensor lacks rules for some backwards, and says so."""
    cases = ranks(WORLD, cases_by_verdict, lambda name: not LEFT_OUT.search(name))[0]
    assert not cases["wrong"], "\n".join(cases["wrong"])
    assert len(cases["refused"]) < 0.05 * len(cases["right"])
