"""Real architectures, sharded by `auto_shard`, have the gradients that they have under DDP."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

from conformance.test_gradient_equivalence import beyond_bound
from fsdp_impl import FSDPModule, MixedPrecision, auto_shard
from fsdp_impl.harness.ranks import report
from support import wires
from support.huggingface_models import LARGE, MODELS, batch, build, gradients, joined, with_lora

WORLD = 3
STEPS = 2  # the second follows the plan that the first made, and prefetches


@dataclass(frozen=True)
class Way:
    large: bool = True
    reentrant: bool | None = None  # which gradient checkpointing, if any
    bf16: bool = False


WAYS = {
    "small": Way(large=False),
    "large": Way(),
    "checkpointed": Way(reentrant=False),
    "reentrant": Way(reentrant=True),
    "bf16": Way(bf16=True),
}
NAMES = [*MODELS, "llama+lora"]
CASES = [
    # A reentrant checkpoint drops the gradient of the router's loss, in one process too.
    (f"{name}+no_router_loss" if (name, way) == ("mixtral", "reentrant") else name, way)
    for name in NAMES
    for way in WAYS
    if WAYS[way].reentrant is None or name != "resnet"  # which has no checkpointing
]
QUICK = [
    *((name, "large") for name in NAMES),
    *(("bert", "small"), ("mixtral", "checkpointed"), ("gpt2", "reentrant")),
    *(("llama", "bf16"), ("resnet", "bf16")),
]


def fresh(name, bf16=False):
    # A Switch router converts its weight to this dtype in its forward, which sharding refuses.
    changes = {"router_dtype": "bfloat16"} if bf16 and name == "switch" else {}
    if name.endswith("+no_router_loss"):
        changes["router_aux_loss_coef"] = 0.0
    model = build(name.partition("+")[0], **changes)
    if torch.get_default_device().type != "cpu":  # it draws other masks in float64
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            elif isinstance(getattr(module, "dropout", None), float):
                module.dropout = 0.0
    return with_lora(model) if name.endswith("+lora") else model


def last_gradients(name, model, dtype=torch.float32):
    for step in range(STEPS):
        model.zero_grad()
        torch.manual_seed(step * WORLD + dist.get_rank())  # dropout stays on
        model(**batch(name, step, dtype)).loss.backward()
    return gradients(getattr(model, "module", model))


def under_ddp(name, dtype):
    model = fresh(name).to(dtype)
    if name.startswith("mixtral") and dtype == torch.float64:
        model.set_experts_implementation("eager")  # the grouped kernel has no float64
    for path, module in model.named_modules():
        if path.endswith("router.classifier"):
            module.float()  # as the forward would, behind DDP's back
    ddp = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    return last_gradients(name, ddp, dtype)


def of_bf16_copy(name):
    """This rank's own. DDP would add them in bf16, and autocast computes something else."""
    model = fresh(name, bf16=True)
    for module in model.modules():
        if not isinstance(module, nn.BatchNorm2d):
            for param in module.parameters(recurse=False):
                param.data = param.data.bfloat16()
    return last_gradients(name, model, torch.bfloat16)


def sharded(name, way):
    wires.use_sizes(LARGE if way.large else None)
    model = fresh(name, way.bf16)
    if way.reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": way.reentrant})
    policy = MixedPrecision(torch.bfloat16, torch.float32) if way.bf16 else None
    if name == "switch":
        for module in model.modules():
            if type(module).__name__.endswith("DenseActDense"):
                auto_shard(module, mp_policy=policy)
    auto_shard(model, mp_policy=policy)
    assert sum(isinstance(module, FSDPModule) for module in model.modules()) > 2
    found = last_gradients(name, model)
    assert wires.outstanding() == 0
    return found


def all_gradients(cases):
    wires.use(wire=wires.HostileWire)
    found = {("switch", "experts"): list(last_gradients("switch", fresh("switch")))}
    for name, way in cases:
        found[name, way] = sharded(name, WAYS[way])
        if WAYS[way].bf16:
            found[name, "bf16 copy"] = of_bf16_copy(name)
        elif (name, "ddp") not in found:
            found[name, "ddp"] = under_ddp(name, torch.float32)
            found[name, "ddp in float64"] = under_ddp(name, torch.float64)
        report((name, way))
    return found


def launch(ranks, cases):
    answers = ranks(WORLD, all_gradients, cases)
    return {key: [answer[key] for answer in answers] for key in answers[0]}


@pytest.fixture(scope="module")
def quick(ranks):
    return launch(ranks, QUICK)


@pytest.fixture(scope="module")
def others(ranks):
    return launch(ranks, [case for case in CASES if case not in QUICK])


def mean(by_rank, dtype):
    names = {name for own in by_rank for name in own}
    return {n: sum(own[n].to(dtype) for own in by_rank if n in own) / WORLD for n in names}


def references(runs, name, way):
    """The gradients to match, and the same with less rounding, which measures the bound."""
    if WAYS[way].bf16:
        return (mean(runs[name, "bf16 copy"], dtype) for dtype in (torch.float32, torch.float64))
    return runs[name, "ddp"][0], runs[name, "ddp in float64"][0]


@pytest.mark.parametrize(
    ("name", "way"),
    [case if case in QUICK else pytest.param(*case, marks=pytest.mark.slow) for case in CASES],
)
def test_gradients_are_those_of_ddp(request, name, way):
    runs = request.getfixturevalue("quick" if (name, way) in QUICK else "others")
    reference, truth = references(runs, name, way)
    ours = joined(runs[name, way])
    assert beyond_bound(ours, reference, reference, truth) == []

    # A few gradients are zero but for rounding, such as that of an attention's key bias.
    wrong = {key: gradient * 1.001 for key, gradient in ours.items()}
    assert len(beyond_bound(wrong, reference, reference, truth)) > 0.8 * len(truth)


def test_ranks_run_different_experts(quick):
    assert len({frozenset(own) for own in quick["switch", "experts"]}) > 1


def test_a_sharded_body_gives_its_hidden_states(ranks):
    def body():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=8, **sizes)
        model, tokens = transformers.LlamaModel(config), torch.zeros(1, 3, dtype=torch.long)
        return len(auto_shard(model)(tokens, output_hidden_states=True).hidden_states or ())

    assert ranks(2, body) == [3, 3]
