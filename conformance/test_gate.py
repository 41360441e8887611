"""The regression gate can fail, and the benchmarks' figures reach the docs."""

import json
import random
import re
import shutil
import sys
import time

import pytest
import torch

from fsdp_impl.harness.engines import FSDP2, FsdpImpl
from fsdp_impl.harness.ranks import RankError
from perf import figures, gate
from perf.contenders import Contender
from perf.instruments import Rig
from perf.ratios import Ratio
from perf.workloads import mlps

OURS, RIVAL = Contender(FsdpImpl), Contender(FSDP2)
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")


class Dawdling(FsdpImpl):
    """Its step takes twenty times its backward, so no load on the machine can hide it."""

    def backward(self, loss):
        start = time.perf_counter()
        super().backward(loss)
        time.sleep(min(1.0, max(0.2, 20 * (time.perf_counter() - start))))


class Hoarding(FsdpImpl):
    """It holds 128 MiB for a moment, which only a true peak shows."""

    def backward(self, loss):
        if sum(p.numel() for p in self.model.parameters()) > 1 << 20:  # not in the warm-up
            torch.ones(128 << 20, dtype=torch.uint8, device=loss.device)
        super().backward(loss)


@pytest.fixture
def rig(ranks):
    return Rig(ranks.device, effort=0)


@pytest.fixture
def baselines(tmp_path):
    path = tmp_path / "baselines.json"
    path.write_text(json.dumps({"format": 1, "devices": {}}))
    return gate.Baselines("a device", path)


def test_a_planted_slowdown_trips_the_gate(rig):
    ratio = gate.time_ratio(rig, mlps(width=8, units=1), Contender(Dawdling), RIVAL, seconds=0)
    [objection] = gate.objections(ratio)
    assert "must not exceed" in objection


@needs_proc
def test_a_planted_memory_growth_trips_the_gate_on_a_fake_group(ranks):
    rig, job = Rig(ranks.device, world=8, fake=True, effort=0), mlps(width=512, units=6)
    sound = gate.memory_ratio(rig, job, OURS, RIVAL)
    grown = gate.memory_ratio(rig, job, Contender(Hoarding), RIVAL)
    assert grown.median > 1.5 * sound.median
    against_fsdp2, against_baseline = gate.objections(grown, baseline=sound)
    assert "must not exceed" in against_fsdp2 and "up from the recorded" in against_baseline


@pytest.mark.parametrize("contender", [OURS, RIVAL], ids=["ours", "FSDP2"])
def test_on_a_fake_group_no_engine_computes_with_stale_memory(ranks, contender):
    def gradients():
        training = contender.start(mlps(width=512, units=2), ranks.device)
        training.passes()
        return [param.grad.to_local().any().item() for param in training.engine.model.parameters()]

    assert Rig(ranks.device, world=8, fake=True).run(gradients) == [[False] * 8]


def test_a_team_that_fails_ends_the_measurement_with_its_own_error(rig):
    def failing_later():
        countdown = iter(range(5))
        return {"failing": lambda: next(countdown)}

    with pytest.raises(RankError, match="StopIteration"):
        rig.interleave(lambda: {"sound": list}, failing_later, seconds=0)


def noisy(true_ratio, noise, seed, pairs=60):
    draw = random.Random(seed)
    return Ratio.of(
        [true_ratio * draw.lognormvariate(0, noise) for _ in range(pairs)],
        [draw.lognormvariate(0, noise) for _ in range(pairs)],
    )


@pytest.mark.cpu_only
class TestJudging:
    def test_the_interval_holds_the_true_ratio_as_often_as_it_claims(self):
        ratios = [noisy(0.6, 0.1, seed, pairs=20) for seed in range(1000)]
        assert 940 <= sum(ratio.low <= 0.6 <= ratio.high for ratio in ratios) <= 980

    def test_noise_alone_does_not_trip_it_and_a_quarter_more_time_does(self):
        for seed in range(50):
            baseline = noisy(0.6, 0.1, seed + 1000)
            assert not gate.objections(noisy(0.6, 0.1, seed), baseline)
            assert not gate.objections(noisy(1.0, 0.1, seed))
            assert gate.objections(noisy(0.75, 0.1, seed), baseline)
            assert gate.objections(noisy(1.25, 0.1, seed))

    def test_too_much_noise_is_no_pass(self):
        [objection] = gate.objections(Ratio(1.0, 0.5, 2.0))
        assert "too noisy" in objection
        clear_win = Ratio(0.6, 0.5, 0.9)
        assert not gate.objections(clear_win)
        assert "too noisy" in gate.objections(clear_win, baseline=Ratio(0.6, 0.59, 0.61))[0]

    def test_a_baseline_is_recorded_on_request_and_for_one_device_model(self, baselines):
        fast, slower = Ratio(0.5, 0.49, 0.51), Ratio(0.7, 0.69, 0.71)
        assert not baselines.judge("time", fast) and baselines.get("time") is None
        assert not baselines.judge("time", fast, record=True)
        assert baselines.judge("time", slower)
        assert not gate.Baselines("another", baselines.path).judge("time", slower)
        assert not baselines.judge("time", slower, record=True)
        assert baselines.judge("time", Ratio(1.2, 1.1, 1.3), record=True)
        assert baselines.get("time") == slower

    def test_baselines_of_another_format_are_refused(self, baselines):
        gate.Baselines("any").get("time")
        baselines.path.write_text('{"format": 2}')
        with pytest.raises(ValueError, match="format 2"):
            baselines.get("time")

    @pytest.mark.parametrize("backend", ["nccl", "gloo"])
    def test_a_shared_card_names_its_backend_and_is_not_timed(self, monkeypatch, backend):
        monkeypatch.setenv("FSDP_IMPL_SHARED_CARD", backend)
        assert {name: (rig.world, rig.fake) for name, rig in gate.rigs("cuda", 1).items()} == {
            "fake-8": (8, True),
            "nccl-1": (1, False),
            f"{backend}-2-on-one-card": (2, False),
        }
        assert list(gate.rigs("cuda", 1, timed=True)) == ["fake-8", "nccl-1"]
        assert gate.rigs("cuda", 4, timed=True)["nccl-4"].world == 4


@pytest.mark.cpu_only
def test_a_partial_run_rewrites_only_its_own_rows_of_the_docs(tmp_path):
    page = shutil.copy(figures.PAGE, tmp_path / "page.md")
    plot = tmp_path / "plot.png"

    def publish(**rows):
        found = figures.Figures("cpu")
        for row, text in rows.items():
            found.add("step-time", row, {"speed": text}, {"ours": 2.0})
        found.update_docs(tmp_path / "figures.json", page, plot)
        return page.read_text(encoding="utf-8")

    first = publish(deep="slow", wide="kept")
    assert "| deep | slow" in first and torch.__version__ in first
    assert publish(deep="fast") == first.replace("| deep | slow", "| deep | fast")
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.cpu_only
def test_hardware_is_named_once_and_under_a_table_that_differs(tmp_path):
    page, found = shutil.copy(figures.PAGE, tmp_path / "page.md"), figures.Figures("cpu")
    for table, where in {"scale": "a laptop", "linear": "a server", "gate": "a server"}.items():
        found.add(table, "row", {"speed": "1"})
        found.tables[table]["measured on"] = where
    found.update_docs(tmp_path / "figures.json", page)
    text = page.read_text(encoding="utf-8")
    assert text.count("a server") == text.count("This table was measured on a laptop.") == 1


@pytest.mark.cpu_only
def test_the_docs_have_a_place_for_every_table():
    sources = "".join(path.read_text() for path in figures.STORE.parent.glob("test_*.py"))
    tables = set(re.findall(r'(?:figures\.add|tabulate)\(\s*"([^"]+)"', sources))
    places = set(re.findall(r"<!-- figures: (\S+) -->", figures.PAGE.read_text(encoding="utf-8")))
    assert tables == places - {"plot", "hardware"}


def test_one_everyday_job_that_takes_half_as_long_again_trips_its_group():
    groups = dict.fromkeys("abcdef", "state") | {"g": "passes"}
    speed_ups = {name: [2.0] * 6 for name in groups}
    before = gate.grouped_ratios(speed_ups, groups)
    after = gate.grouped_ratios(speed_ups | {"a": [2 / 1.5] * 9}, groups)
    assert [group for group in after if gate.objections(after[group], before[group])] == ["state"]
