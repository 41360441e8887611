"""`fsdp-impl plan`: its figures are those of real ranks, and it allocates no model."""

import json
import sys

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from fsdp_impl.harness.cli import main
from fsdp_impl.harness.engines import FsdpImpl, Setup
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.plan.rehearsal import rehearse
from perf.instruments import bytes_written_by
from perf.scale import llama_70b
from perf.workloads import Block
from support.wires import recording

pytestmark = pytest.mark.cpu_only


def language_model():
    """Uneven shards, a tie, a frozen weight, a buffer, and too much to stay gathered."""
    model = nn.Sequential(
        nn.Embedding(1000, 448), *(Block(448, 4) for _ in range(6)), nn.Linear(448, 1000)
    )
    model[-1].weight = model[0].weight
    model[2].up.weight.requires_grad_(False)
    model.register_buffer("table", torch.zeros(100))
    return model


JOB = Job(language_model, lambda _: torch.randint(1000, (1, 2)), lambda m, x: m(x).float().sum())


def really_train(shape, dtype):
    """Counted by the kernel and by torch's allocator, neither of which `plan` consults."""
    names = ("replicate", "shard")[-len(shape) :]
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    engine = FsdpImpl(JOB, JOB.model(), Setup(mesh, dtype))

    def passes():
        engine.backward(engine.loss(JOB.batch(0)))

    passes()
    engine.step()
    engine.zero_grad()
    sent = bytes_written_by(passes)
    engine.zero_grad()
    with torch.profiler.profile(profile_memory=True) as profile:
        passes()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    params = list(engine.model.parameters())
    states = [value for state in engine.optimizer.state.values() for value in state.values()]
    return {
        "sent": sent,
        "peak": changes.cumsum(0).max().item(),
        "weights": sum(p.to_local().nbytes for p in params),
        "gradients": sum(p.grad.to_local().nbytes for p in params if p.grad is not None),
        "state": sum((s.to_local() if s.ndim else s).nbytes for s in states),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="bytes sent are read from /proc")
@pytest.mark.parametrize(("shape", "dtype"), [((3,), None), ((2, 2), torch.bfloat16)])
def test_the_figures_are_those_of_real_ranks(ranks, monkeypatch, shape, dtype):
    monkeypatch.setenv("FSDP_IMPL_TRANSPORT", "direct")
    real = ranks(torch.Size(shape).numel(), really_train, shape, dtype)[0]
    costs = rehearse(JOB, shape, dtype)
    assert (costs.weights, costs.gradients) == (real["weights"], real["gradients"])
    assert (costs.optimizer_state, costs.buffers) == (real["state"], 400)
    assert sum(costs.sent.values()) == pytest.approx(real["sent"], rel=0.002)
    assert costs.gradients + costs.in_flight == pytest.approx(real["peak"], rel=0.05)


def test_the_collectives_are_those_of_real_ranks(ranks, monkeypatch):
    """Gloo sends more than a ring would, so this counts what torch.distributed is handed."""

    def handed():
        engine = FsdpImpl(JOB, JOB.model(), Setup(init_device_mesh("cpu", (3,))))
        for _ in range(2):
            with recording() as log:
                engine.backward(engine.loss(JOB.batch(0)))
        return log

    monkeypatch.setenv("FSDP_IMPL_TRANSPORT", "collective")
    log, costs = ranks(3, handed)[0], rehearse(JOB, (3,))
    for kind in "all-gather", "reduce-scatter":
        sizes = [sum(nbytes) for name, nbytes in log if name == kind.replace("-", "_")]
        assert (costs.calls[kind], costs.sent[kind]) == (len(sizes), sum(sizes) * 2 // 3)


def test_a_model_that_no_machine_here_could_hold(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("FSDP_IMPL_TRANSPORT", raising=False)
    llama_70b(layers=16).save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), "--world", "4x64", "--precision", "bf16", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    layer, root = 855_654_400, 2 * 32000 * 8192 + 8192
    assert [unit["parameters"] for unit in plan["units"]] == [root] + 16 * [layer]
    total = root + 16 * layer
    assert plan["weights"] == plan["gradients"] == 4 * total // 64
    assert plan["sent"]["reduce-scatter"] == 4 * total * 63 // 64
    assert plan["sent"]["all-reduce"] == 2 * plan["gradients"] * 3 // 4
    assert 2 * total * 63 // 64 < plan["sent"]["all-gather"] < 4 * total


@pytest.fixture
def jobs(tmp_path):
    (tmp_path / "jobs.py").write_text(
        """
import torch
from torch import nn
from fsdp_impl.harness import Job

def job(model, **options):
    return Job(model, lambda index: None, lambda model, batch: None, **options)

def layers(**options):
    return nn.Sequential(*(nn.Linear(16, 16, bias=False, **options) for _ in range(3)))

fused = job(
    lambda: layers(device="cpu"),
    optimizer=lambda params: torch.optim.SGD(params, momentum=0.9, fused=True),
    units=list,
)
needs_values = job(lambda: nn.Linear(int(torch.ones(2).sum()), 2))
lazy = job(lambda: nn.LazyLinear(2))
empty = job(nn.ReLU)
stranger = job(layers, units=lambda model: [nn.Linear(2, 2)])
misspelt = job(layers, units=lambda model: model.blocks)

def chatty_adapters():
    print("building")
    model = layers()
    model[0].adapters = nn.ParameterDict({"a": torch.ones(4, 16)})
    model[1].gains = nn.ParameterList([torch.ones(16)])
    return model

adapters = job(chatty_adapters, units=list)
"""
    )
    return str(tmp_path / "jobs.py")


def test_a_job_is_planned_with_its_own_units_and_optimizer(jobs, capsys):
    assert main(["plan", f"{jobs}:fused", "--world", "2"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].endswith("on 2 ranks, fp32: 768 parameters")
    assert {"Linear (0 to 2) 3 256 1.00 KiB", "optimizer state 1.50 KiB"} <= set(lines)


def test_containers_of_parameters_count_and_a_job_may_print(jobs, capfd):
    assert main(["plan", f"{jobs}:adapters", "--world", "2", "--json"]) == 0
    plan = json.loads(capfd.readouterr().out)
    assert plan["weights"] == plan["gradients"] == 4 * (3 * 256 + 64 + 16) // 2


@pytest.mark.parametrize(
    ("name", "world", "message"),
    [
        ("needs_values", "2", "cannot build the model on the meta device"),
        ("lazy", "2", "weight has no shape"),
        ("empty", "2", "no parameters"),
        ("stranger", "2", "gave a Linear that is no module of the model"),
        ("misspelt", "2", "no attribute 'blocks'"),
        ("fused", "0", "not a mesh"),
        ("fused", "2,3", "one mesh"),
        ("fused", "1000x1000", "too many"),
    ],
)
def test_what_cannot_be_planned_gets_one_line(jobs, capsys, name, world, message):
    assert main(["plan", f"{jobs}:{name}", "--world", world]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
