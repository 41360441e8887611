"""`check --script` starts all runs alike, weighs their memory, and ends in one verdict."""

import json
import re

import pytest

from fsdp_impl.harness.cli import main
from fsdp_impl.harness.scripts.verdicts import HIDDEN, MEMORY
from support.scripts import judge, told, verdicts, write

pytestmark = pytest.mark.cpu_only
slow = pytest.mark.slow

NEEDS_DTENSORS = "model.head.weight.placements"


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """The exit status, what was printed and the JSON report, once they are seen to agree."""
    monkeypatch.chdir(tmp_path)

    def run(body, *options):
        words = f"check --script {write(tmp_path, body).name} --world 2 --steps 2 --device cpu"
        status = main([*words.split(), *options])
        printed = capsys.readouterr().out
        report = json.loads((tmp_path / "fsdp-impl-check/report.json").read_text())
        last = printed.splitlines()[-1]
        assert (status == 0) == last.startswith("Safe") == (report["verdict"] == "holds"), printed
        assert not ("Safe" in printed and "differs" in printed), printed
        return status, printed, report

    return run


def initialised(lines, after=""):
    """A script that fills its weights after sharding, and draws data from the same generator."""
    return f"""
        with torch.device("meta"):
            model = Net(4004)
        shard(model).to_empty(device="cpu")
        {lines}
        {after}
        loss_of = lambda model, step: model(torch.randn(4, 5) + rank).square().mean()
        train(model)
    """


EACH = "for p in model.parameters(): "
INITIALISERS = {
    "some layers never": "model.head.reset_parameters(), model.a[0].reset_parameters()",
    "normal": EACH + "p.data.normal_(std=0.1)",
    "truncated": EACH + "nn.init.trunc_normal_(p, std=0.1, a=-0.1, b=0.1)",
    "copied": EACH + "p.data.copy_(torch.rand_like(p) / 50)",
    "with a row of zeros": EACH + "nn.init.normal_(p, std=0.1); p.data[0].zero_()",
    "with a seed for each rank": f"torch.manual_seed(rank)\n        {EACH}p.data.normal_(std=0.1)",
}


@pytest.mark.parametrize(
    ("name", "after"),
    [
        pytest.param(name, after, marks=[slow] * ((name, bool(after)) != ("some layers never", 1)))
        for name in INITIALISERS
        for after in ("", NEEDS_DTENSORS)
    ],
)
def test_runs_start_from_the_same_weights(check, name, after):
    status, printed, report = check(initialised(INITIALISERS[name], after))
    assert status == 0, printed
    [direct] = [each for each in report["results"] if each["comparison"] == "against FSDP2"]
    assert direct["verdict"] == "holds" and direct["measures"][-1]["step"] == 2
    assert ("never fills a.2.weight" in printed) == (name == "some layers never")
    assert "Random starting weights will change" in report["switch"]


@slow
def test_weights_from_unlike_seeds_are_made_alike(check):
    body = f"torch.manual_seed(rank); model = shard(Net()); {NEEDS_DTENSORS}; train(model)"
    status, printed, _ = check(body)
    assert status == 0 and "Random starting weights will change" in printed


@slow
def test_a_load_that_the_engines_do_differently_is_not_excused(check):
    only_here = "if type(model.b[0].bias) is not DTensor: model.b[0].bias.data.add_(1)"
    lines = f"{EACH}p.data.fill_(0.01)\n        model.head.reset_parameters()\n        {only_here}"
    status, printed, _ = check(initialised(lines, NEEDS_DTENSORS))
    assert status == 1 and "after sharding: weight b.0.bias" in printed


@slow
def test_a_checkpoint_may_have_equal_shards(check):
    body = f"""
        model = Net(8)
        model.a[0].weight.data[4:] = model.a[0].weight.data[:4]
        shard(model), {NEEDS_DTENSORS}
        train(model)
    """
    status, printed, _ = check(body)
    assert status == 0 and "Note: Equal shards" in printed


@slow
def test_a_fault_of_the_script_is_not_called_safe(check):
    body = "model = shard(Net()); train(model, torch.optim.SGD(model.a.parameters()))"
    status, printed, _ = check(body)
    assert status == 1 and printed.splitlines()[-1].startswith("Not safe as it is")


@slow
def test_a_fault_of_fsdp2_alone_is_called_that(check):
    clamped = EACH + "p.register_hook(lambda g: g.clamp(-0.01, 0.01))"
    status, printed, report = check(f"model = shard(Net())\n{clamped}\ntrain(model)")
    assert status == 0 and "so results will change" in report["switch"]
    assert re.search(r"against FSDP2 +FSDP2's fault", printed) and "kipped" not in printed


# Only this package's shards are of a subclass.
HOARDS = """
    model = shard(Net())
    ours = type(model.head.weight) not in (DTensor, nn.Parameter)
    torch.ones(200 << 18)  # before the first forward, which does not count
    train(model, before_step=lambda step: torch.ones((96 << 18) * ours))
"""


def test_more_memory_than_fsdp2_is_not_safe(check):
    status, printed, report = check(HOARDS)
    assert status == 1 and "Not safe to switch: fsdp_impl needs more memory" in printed
    ours, theirs = report["costs"]
    assert (ours["engine"], theirs["engine"]) == ("fsdp_impl", "fsdp2")
    assert ours["peak_bytes"] - theirs["peak_bytes"] == pytest.approx(96 << 20, abs=12 << 20)
    assert re.search(r"A step takes about [\d.,]+ m?s, and [\d.,]+ m?s on FSDP2", printed)


@slow
def test_memory_that_the_script_asks_for_is_no_fault(tmp_path):
    asks = "import fsdp_impl; fsdp_impl.install(keep_gathered='auto')"
    report = judge(write(tmp_path, f"\n    {asks}{HOARDS}"), steps=1)
    assert verdicts(report)[MEMORY] == "skipped" and "keep_gathered" in told(report)
    assert verdicts(report)[HIDDEN] == report.verdict == "holds"


@slow
def test_a_step_that_only_makes_the_optimizers_state_does_not_count(check):
    body = """
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        get_optimizer_state_dict(model := shard(Net()), optimizer := sgd(model))
        train(model, optimizer)
    """
    status, printed, report = check(body)
    measures = report["results"][0]["measures"]
    assert status == 0 and [m["step"] for m in measures if m["kind"] == "output"] == [1, 2], printed


@slow
def test_frozen_weights_may_be_loaded_after_the_optimizer_is_built(check):
    body = f"""
        model = Net()
        model.a.requires_grad_(False)
        optimizer = sgd(shard(model))
        {NEEDS_DTENSORS}
        frozen = {{k: v * 2 for k, v in model.state_dict().items() if k.startswith("a.")}}
        model.load_state_dict(frozen, strict=False, assign=True)
        train(model, optimizer)
    """
    status, printed, _ = check(body)
    assert status == 0, printed
