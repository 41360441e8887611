"""`fsdp-impl plan`: its figures are those of real ranks, and it allocates no model."""

import json
import sys
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from fsdp_impl import MixedPrecision, auto_shard
from fsdp_impl.harness.cli import main
from fsdp_impl.harness.engines import FsdpImpl, Setup
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.jobs.loading import load_job
from fsdp_impl.harness.plan import advice
from fsdp_impl.harness.plan.advice import Advisor
from fsdp_impl.harness.plan.language import job_by_name
from fsdp_impl.harness.plan.planning import plan_here
from fsdp_impl.harness.plan.rehearsal import Costs, Rehearsal, apart, rehearse, rehearse_here
from fsdp_impl.harness.plan.workload import Workload
from fsdp_impl.harness.timeline import trace
from fsdp_impl.harness.timeline.hardware import GIGABIT, H100S
from perf.instruments import bytes_written_by
from perf.scale import llama_70b
from perf.workloads import Block
from support.allocations import peak_in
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
    params = list(engine.model.parameters())
    states = [value for state in engine.optimizer.state.values() for value in state.values()]
    return {
        "sent": sent,
        "peak": peak_in(profile),
        "weights": sum(p.to_local().nbytes for p in params),
        "gradients": sum(p.grad.to_local().nbytes for p in params if p.grad is not None),
        "state": sum((s.to_local() if s.ndim else s).nbytes for s in states),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="bytes sent are read from /proc")
@pytest.mark.parametrize(("shape", "dtype"), [((3,), None), ((2, 2), torch.bfloat16)])
def test_the_figures_are_those_of_real_ranks(ranks, monkeypatch, shape, dtype):
    monkeypatch.setenv("FSDP_IMPL_TRANSPORT", "direct")
    monkeypatch.setenv("FSDP_IMPL_SHARED_MEMORY", "0")  # the kernel counts what sockets carry
    real = ranks(torch.Size(shape).numel(), really_train, shape, dtype)[0]
    costs = rehearse(JOB, shape, dtype)
    assert (costs.weights, costs.gradients) == (real["weights"], real["gradients"])
    assert (costs.optimizer_state, costs.buffers) == (real["state"], 400)
    assert sum(costs.sent.values()) == pytest.approx(real["sent"], rel=0.002)
    assert costs.gradients + costs.in_flight == pytest.approx(real["peak"], rel=0.05)


SMALL = {"vocab_size": 2000, "hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
LLAMA = {**SMALL, "intermediate_size": 384, "num_key_value_heads": 2}
# A GPU stores less for dropout than the CPU does, and `plan` follows the GPU.
ARCHITECTURES = {
    "llama": (LLAMA, {"compute_dtype": torch.bfloat16}),
    "gpt2": ({**SMALL, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}, {"microbatches": 2}),
    "mixtral": ({**LLAMA, "num_local_experts": 4}, {"checkpointing": True}),
    "qwen3": ({**LLAMA, "head_dim": 32}, {"lora": 8}),
}


def saved(folder, kind, options):
    transformers.AutoConfig.for_model(kind, **options).save_pretrained(folder)
    return str(folder)


def real_peak(folder, run):
    """Two steps of an ordinary script, with torch's allocator watched from the start."""
    with torch.profiler.profile(profile_memory=True) as profile:
        config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
        model = transformers.AutoModelForCausalLM.from_config(config)
        if run.checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": False})
        if run.lora:
            import peft

            model = peft.get_peft_model(
                model, peft.LoraConfig(r=run.lora, target_modules="all-linear")
            )
        auto_shard(model, mp_policy=MixedPrecision(run.compute_dtype, torch.float32))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        for _ in range(2):
            for tokens in torch.randint(2000, (run.microbatches, run.batch, run.seq_len)):
                model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return peak_in(profile)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_peak_is_that_of_real_ranks(ranks, monkeypatch, tmp_path, kind):
    monkeypatch.setenv("FSDP_IMPL_TRANSPORT", "direct")
    config, options = ARCHITECTURES[kind]
    folder, run = saved(tmp_path, kind, config), Workload((2,), batch=4, seq_len=128, **options)
    job = job_by_name(folder)
    memory = apart(lambda: rehearse_here(job, run).memory)
    real = ranks(2, real_peak, folder, run)[0]
    print(f"{kind}: planned {memory.peak}, real {real}, {memory.peak / real - 1:+.2%}")
    assert memory.peak == pytest.approx(real, rel=0.05)
    # The log-probabilities and two gradients are in float32.
    assert memory.at_most["logits"] == pytest.approx(3 * 4 * 4 * 128 * 2000, rel=0.01)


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

def blocks():
    block = lambda: nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))
    return nn.Sequential(*(block() for _ in range(4)))

deep = Job(blocks, lambda index: torch.randn(2, 64, 1024), lambda model, x: model(x).sum())

class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 1024, 1024))

    def forward(self, x):
        return (x @ self.weight).sum(0)

experts = Job(
    lambda: nn.Sequential(Experts(), Experts()),
    lambda index: torch.randn(2, 1024),
    lambda model, x: model(x).sum(),
    units=list,
)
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


def planned(capsys, model, options):
    status = main(["plan", model, "--json", *options.split()])
    plan = json.loads(capsys.readouterr().out)
    assert status == (not plan["fit"]["fits"])
    return plan


def flags(options):
    given = {name.replace("_", "-"): value for name, value in options.items() if value}
    return " ".join(f"--{name} {'' if value is True else value}" for name, value in given.items())


def test_adamw_has_the_temporaries_that_it_has_on_a_gpu(jobs):
    """`foreach` takes the roots of all second moments at once."""
    job, run = load_job(f"{jobs}:deep"), Workload((2,), batch=1)
    memory, costs = apart(lambda: ((found := rehearse_here(job, run)).memory, found.costs))
    most = costs.optimizer_state + costs.gradients
    assert memory.at_most["optimizer state"] == pytest.approx(most, rel=0.01)


def test_a_cast_below_autograd_is_counted_and_not_computed():
    """There `to` arrives whole, and passes for a view."""

    def loss(model, x):
        with torch.inference_mode():
            x.expand(1 << 28, 2).to(torch.float64)
        return model(x).sum()

    job = Job(lambda: nn.Linear(2, 2), lambda _: torch.ones(1, 2), loss)
    peak = apart(lambda: rehearse_here(job, Workload((2,), batch=1)).memory.peak)
    assert peak == pytest.approx(4 << 30, rel=0.01)


def test_the_largest_batch_fits_and_the_next_does_not(jobs, capsys):
    def peak(rows):
        return rehearse_here(load_job(f"{jobs}:deep"), Workload((4,), batch=rows)).memory.peak

    fit = planned(capsys, f"{jobs}:deep", "--world 4 --batch 3 --gpu 1GiB")["fit"]
    rows = fit["largest_batch"]
    within, beyond = apart(lambda: [peak(rows), peak(rows + 1)])
    assert within <= fit["room"] == int(0.9 * 2**30) < beyond


@pytest.mark.parametrize(
    ("asked", "changes"),
    [
        ("--world 4 --batch 128 --gpu 1GiB", {"batch": 64, "microbatches": 2}),
        ("--world 4x2 --batch 1 --gpu 340MiB", {"world": "8"}),
        ("--world 1 --batch 1 --gpu 200MiB --precision bf16", {"offload": True}),
    ],
)
def test_the_smallest_change_changes_only_what_it_must(jobs, capsys, asked, changes):
    plan = planned(capsys, f"{jobs}:deep", asked)
    change = plan["fit"]["change"]
    assert change["options"] == plan["step"]["options"] | changes
    assert change["peak"] <= plan["fit"]["room"] < plan["step"]["peak"]


def test_more_ranks_are_asked_for_where_the_host_has_no_room(jobs):
    job, run = load_job(f"{jobs}:deep"), Workload((1,), torch.bfloat16, batch=1)

    def change():
        advice.HOST_ROOM = 1 << 20
        return Advisor(cache(partial(rehearse_here, job)), 180 << 20).smallest_change(run)

    assert apart(change) == replace(run, mesh=(8,))


def test_what_is_offloaded_counts_on_the_host(jobs, capsys):
    def plan(options):
        return planned(capsys, f"{jobs}:deep", f"--world 2 --batch 8 --gpu H100 {options}")

    plain, shards, activations = map(plan, ("", "--offload", "--offload-activations"))
    assert plain["on_host"] == plain["copied"] == shards["weights"] == 0
    weights = plain["weights"]
    assert 4 * weights <= shards["on_host"] < 4.5 * weights
    assert shards["pinned"] == pytest.approx(2 * weights, rel=0.01)  # and their gradients
    saved = 4 * 8 * 64 * (1024 + 2 * 4096) * 4  # each layer's input
    assert activations["pinned"] == activations["copied"] / 2 == saved
    assert activations["step"]["modelled_seconds"] > plain["step"]["modelled_seconds"]


def test_padding_is_named_and_fewer_shards_are_offered(jobs, capsys):
    assert (
        main(["plan", f"{jobs}:experts", "--world", "64", "--batch", "2", "--gpu", "300MiB"]) == 1
    )
    text = " ".join(capsys.readouterr().out.split())
    assert "Padding makes Experts (0) 256.00 MiB when gathered, 16 times its size" in text
    assert "The smallest change that fits: --world 16x4 (" in text
    assert main(["plan", f"{jobs}:experts", "--world", "4"]) == 0
    assert "Padding" not in capsys.readouterr().out


def test_the_search_ends_where_memory_does_not_follow_the_batch():
    block, tried = trace.Block(trace.ACTIVATIONS), []

    def rehearse(run):
        tried.append(run.batch)
        entries = [trace.Resize(block, 100 if run.batch <= 5000 else 200)]
        return Rehearsal(run, Costs("", [], 0, 0, 0, 0, 0, {}, {}), entries, trace.memory(entries))

    assert Advisor(rehearse, 100).largest_batch(Workload((2,), batch=1)) == 5000
    assert len(tried) < 32


def test_a_long_sequence_needs_checkpointing_and_the_advice_can_be_typed(tmp_path, capsys):
    folder = saved(tmp_path, "llama", {**LLAMA, "vocab_size": 200, "num_hidden_layers": 6})
    plan = planned(capsys, folder, "--world 2 --seq-len 65536 --gpu 2GiB")
    options = plan["fit"]["change"]["options"]
    assert options == plan["step"]["options"] | {"checkpointing": True}
    picture = tmp_path / "memory.png"
    assert (
        main(["plan", folder, *flags(options).split(), "--gpu", "2GB", "--plot", str(picture)]) == 0
    )
    text = capsys.readouterr().out
    assert "It fits" in text and "Modelled step" in text and "^backward" in text
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_spare_memory_is_offered_to_keep_gathered(jobs, capsys):
    asked = "--world 16 --batch 8 --microbatches 5 --gpu 300MiB --network 100"
    plan = planned(capsys, f"{jobs}:deep", asked)
    keeping = plan["fit"]["keeping"]
    assert plan["step"]["peak"] < keeping["peak"] <= plan["fit"]["room"]
    assert keeping["modelled_seconds"] < plan["step"]["modelled_seconds"]
    assert plan["sent"]["reduce-scatter"] == 5 * 15 * plan["gradients"]


def test_keep_gathered_is_not_offered_where_compute_hides_the_gathers(jobs, capsys):
    fit = planned(capsys, f"{jobs}:deep", "--world 2 --batch 4096 --gpu H100")["fit"]
    assert fit["fits"] and fit["keeping"] is None


def test_under_no_sync_more_microbatches_send_no_more_between_hosts(jobs, capsys):
    def plan(options):
        return planned(capsys, f"{jobs}:deep", f"--world 32 --batch 8 --gpu H100 {options}")

    synced, few, many = (plan(f"--microbatches {m}") for m in ("9", "2 --no-sync", "9 --no-sync"))
    model = 32 * many["weights"]
    assert few["sent_by_host"] == many["sent_by_host"] == pytest.approx(2 * model * 3 / 4, rel=0.01)
    assert synced["sent_by_host"] > 9 * model


def test_further_microbatches_cost_what_they_would_if_rehearsed(jobs):
    job, run = load_job(f"{jobs}:deep"), Workload((16,), batch=8, microbatches=6, no_sync=True)
    cluster = H100S._replace(network=100 * GIGABIT)

    def both():
        shortened = plan_here(job, run, cluster, judge_fit=False)
        Workload.unlike_microbatches = run.microbatches
        return shortened, plan_here(job, run, cluster, judge_fit=False)

    shortened, whole = apart(both)
    assert shortened.costs == whole.costs
    assert shortened.step.memory.peak == whole.step.memory.peak
    assert shortened.step.seconds == pytest.approx(whole.step.seconds, rel=0.01)


def test_the_network_is_given_in_gigabits(jobs, capsys):
    def step(network):
        assert main(["plan", f"{jobs}:deep", "--world", "16", "--batch", "1", *network]) == 0
        [line] = [each for each in capsys.readouterr().out.splitlines() if "Modelled" in each]
        return line

    assert step(["--network", "400"]) == step(["--network", "slow"])
    assert "with 3,200 Gbit/s a host" in step([])
    one, two = (float(step(["--network", g]).split(": ")[1].split()[0]) for g in ("0.5", "1"))
    assert one == pytest.approx(2 * two, rel=0.01)


@pytest.mark.slow
def test_llama_70b_takes_under_2_gib(tmp_path):
    llama_70b().save_pretrained(tmp_path)
    job, run = job_by_name(str(tmp_path)), Workload((64,), torch.bfloat16, batch=8, seq_len=8192)

    def body():
        import resource

        peak = rehearse_here(job, run).memory.peak
        return peak, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    planned, resident = apart(body)
    assert resident < 2 << 30 and planned > 1 << 40


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("gpt2", "--gpu H100", "--gpu needs activations"),
        ("gpt2", "--no-sync", "--no-sync needs activations"),
        ("gpt2", "--seq-len 8 --network 0", "no number of Gbit/s above 0"),
        ("gpt2", "--seq-len 8 --network nan", "no number of Gbit/s above 0"),
        ("gpt2", "--batch 2", "--batch needs --seq-len"),
        ("gpt2", "--seq-len 0", "no whole number"),
        ("gpt2", "--seq-len 2,048", "learnt 1,024 positions"),
        ("gpt2", "--seq-len 8 --gpu 80", "nor a size such as 48GB"),
        ("gpt2", "--seq-len 8 --plot nowhere/memory.png", "a folder that exists"),
        ("deep", "--seq-len 8", "give only --batch"),
        ("fused", "--batch 1", "the model cannot be rehearsed"),
    ],
)
def test_a_step_that_cannot_be_planned_gets_one_line(
    jobs, tmp_path, capsys, model, options, message
):
    source = saved(tmp_path / "model", model, SMALL) if model == "gpt2" else f"{jobs}:{model}"
    assert main(["plan", source, "--world", "2", *options.split()]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
