"""`check` raises no false alarm, and says why when it cannot judge a job."""

import itertools
import re
import threading
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from fsdp_impl.harness import CheckFailed, Job, UsageError, check
from fsdp_impl.harness.checking.store import Store, temporary_store
from fsdp_impl.harness.engines import DDP
from fsdp_impl.harness.reports.results import Measure, Result
from fsdp_impl.harness.tensors import Rows, distance, size_of
from support import sample_jobs
from support.sample_jobs import tied


def verdicts(report):
    return {result.comparison: result.verdict for result in report.results}


ALL_HOLD = dict.fromkeys(
    ("against one process", "against DDP", "sum against mean", "save and resume"), "holds"
)


def test_dropout_and_batch_norm_are_judged_to_the_last_bits(ranks):
    report = check(sample_jobs.conv, world=3, device=ranks.device)
    assert verdicts(report) == ALL_HOLD
    measures = [measure for result in report.results for measure in result.measures]
    assert {"output", "buffer", "gradient", "weight", "optimizer state"} <= {
        m.kind for m in measures
    }
    assert max(measure.bound for measure in measures if measure.kind == "output") < 1e-4


def test_bfloat16_with_a_tie(ranks):
    report = check(tied, world=2, steps=2, precision="bf16", device=ranks.device)
    assert verdicts(report) == ALL_HOLD


def test_ranks_on_different_paths_and_a_note_on_what_went_untested(ranks):
    report = check(sample_jobs.routed, world=2, steps=2, device=ranks.device)
    assert verdicts(report) == ALL_HOLD
    assert report.notes == ["No batch gave a gradient to experts.3.weight, experts.3.bias."]


def test_the_compiled_engine(ranks):
    report = check(tied, world=2, steps=1, engine="compiled", device=ranks.device)
    assert verdicts(report) == ALL_HOLD | {"sum against mean": "skipped"}


@pytest.mark.cpu_only
def test_other_random_numbers_in_float64_do_not_loosen_the_bounds():
    class SlightlyOff(DDP):
        def backward(self, loss):
            super().backward(loss * 1.0001)

    report = check(sample_jobs.noisy, world=2, steps=1, engine="fsdp2")
    assert verdicts(report) == ALL_HOLD
    with pytest.raises(CheckFailed, match=r"differs by 1\.0e-04") as caught:
        check(sample_jobs.noisy, world=2, steps=1, engine=SlightlyOff)
    assert "In float64 the job's outputs change" in caught.value.report.notes[0]


@pytest.mark.cpu_only
def test_a_job_that_ddp_cannot_run_is_still_judged():
    def loss(model, batch):
        assert dist.get_world_size() == 1 or hasattr(model, "unshard"), "not sharded"
        return tied.loss(model, batch)

    report = check(replace(tied, loss=loss, optimizer=torch.optim.SGD), world=2, steps=1)
    assert verdicts(report) == ALL_HOLD | {"against DDP": "skipped"}
    assert "DDP cannot run this job" in report.results[1].remark


def two_optimizers(parameters):
    matrices = [weight for weight in parameters if weight.ndim == 2]
    others = [weight for weight in parameters if weight.ndim != 2]
    return [torch.optim.Muon(matrices), torch.optim.AdamW(others)]


@pytest.mark.cpu_only
@pytest.mark.parametrize("engine", ["fsdp_impl", "fsdp2", "ddp"])
def test_a_job_may_have_several_optimizers(engine):
    job = replace(tied, optimizer=two_optimizers)
    report = check(job, world=2, steps=1, engine=engine, timeout=1e308)
    assert verdicts(report)["save and resume"] == "holds"


@pytest.mark.cpu_only
def test_each_of_several_optimizers_is_judged():
    class Forgetful(DDP):
        def step(self):
            self.optimizer[1].state.clear()
            super().step()

    with pytest.raises(CheckFailed, match=r"(?s)step 2: optimizer state .*\.bias.*started afresh"):
        check(replace(tied, optimizer=two_optimizers), world=2, steps=2, engine=Forgetful)


@pytest.mark.cpu_only
def test_a_right_run_is_replayed_once_and_each_verdict_told_when_it_is_known(tmp_path):
    def loss(model, batch):
        if dist.get_world_size() == 1:
            with open(tmp_path / "forwards", "a") as file:
                file.write(".")
        return tied.loss(model, batch)

    told, job = [], replace(tied, loss=loss, optimizer=torch.optim.SGD)
    report = check(job, world=2, steps=1, on_progress=told.append, on_result=told.append)
    trial, two_steps, with_sum = 2, 2 + 4, 0  # its passes are identical to the mean's
    assert len((tmp_path / "forwards").read_text()) == trial + two_steps + with_sum

    results = [each for each in told if isinstance(each, Result)]
    assert sorted(map(id, results)) == sorted(map(id, report.results))
    later = [each for each in told[told.index(results[2]) :] if isinstance(each, str)]
    assert re.fullmatch(r"mesh 2, sum: .* \(about \d+ (s|min) left\)", later[0])


@pytest.mark.cpu_only
def test_a_job_that_no_engine_could_split_is_blamed_itself():
    def loss(model, batch):
        return tied.loss(model, batch) * (1 + dist.get_rank())

    with pytest.raises(CheckFailed, match="DDP differs from one process too"):
        check(replace(tied, loss=loss), world=2, steps=1, engine="fsdp2")


@pytest.mark.cpu_only
def test_the_audit_is_on_whatever_the_environment_says(monkeypatch):
    class Clamping(sample_jobs.Tied):
        def forward(self, tokens):
            self.embed.weight[:].data.clamp_(-1, 1)
            return super().forward(tokens)

    monkeypatch.setenv("FSDP_IMPL_AUDIT", "off")
    with pytest.raises(CheckFailed, match=r"The forward wrote to embed\.weight"):
        check(replace(tied, model=Clamping), world=2, steps=1)


@pytest.mark.cpu_only
def test_every_element_of_a_large_tensor_counts():
    ones = torch.ones(400, 400)
    other = ones.clone().t()
    other[0, 0], other[-1, -1] = 4, 5
    assert (size_of(ones), distance(other, ones)) == pytest.approx((400, 5), rel=1e-12)
    other[200, 0] = torch.nan
    assert (distance(other, ones), distance(other, other)) == (torch.inf, 0)


@pytest.mark.cpu_only
@pytest.mark.parametrize("value", [1e-45, 1e-30, 1e-10, 1.0, 1e25, 3e38])
def test_a_distance_neither_vanishes_nor_overflows_in_float32(value):
    tensor = torch.zeros(4, 2)
    tensor[3, 1] = value
    exact = tensor.double().sum().item()
    for form in tensor, Rows(tensor.split(3)):
        found = size_of(form), distance(form, -tensor), distance(Rows((-tensor).split(1)), form)
        assert found == pytest.approx((exact, 2 * exact, 2 * exact), rel=1e-6, abs=0)
        assert (distance(form, tensor), distance(form, tensor[:3])) == (0, torch.inf)


@pytest.mark.cpu_only
def test_a_record_is_written_over_only_when_nothing_reads_it(tmp_path):
    (files := tmp_path / "files").mkdir()
    store = Store(files)

    def stored(value, **options):
        store.write(tmp_path / str(value), {"weight": {"w": torch.full((100,), value)}})
        return store.read(tmp_path / str(value), **options)["weight"]["w"]

    view = stored(1)[50:]
    stored(2, keep=["weight"])
    assert [stored(value).sum() for value in (3, 4, 5)] == [300, 400, 500]
    assert view.sum() == 50 and store.read(tmp_path / "2")["weight"]["w"].sum() == 200
    assert len(list(files.iterdir())) == 3


@pytest.mark.cpu_only
def test_a_record_keeps_any_tensor_and_its_ties(tmp_path):
    grid = torch.arange(6.0).view(2, 3)
    values = [grid, grid, grid.t(), grid[1:, 1:2], grid[:0], grid.sum(), grid > 2, grid.bfloat16()]
    values += [grid.to_sparse(), (grid * 1j).conj()]
    Store(tmp_path).write(tmp_path / "record", {"kind": {"values": values}})
    found = Store(tmp_path).read(tmp_path / "record")["kind"]["values"]
    torch.testing.assert_close(found, values, rtol=0, atol=0)
    assert found[0] is found[1]


@pytest.mark.cpu_only
def test_records_stay_in_a_temporary_folder_that_the_user_chose(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with temporary_store() as store:
        assert store.folders == [store.disk]


@pytest.mark.cpu_only
def test_a_run_that_hung_is_not_shown_as_identical():
    assert Result("2", verdict="hung", measures=[Measure(0, "weight", "w", 0, 0)]).closest is None


def drifting_batches():
    calls = itertools.count()
    return lambda index: (torch.arange(16).view(2, 8) + next(calls)) % 13


UNFIT = {
    "is not repeatable": {"batch": drifting_batches()},
    r"ZeroDivisionError.*test_check.py, line": {"loss": lambda model, batch: 1 / 0},
    r"scalar tensor, not shape \(2, 8, 13\)": {"loss": lambda model, batch: model(batch)},
    "NaN or infinite": {"loss": lambda model, batch: F.relu(model(batch)).log().sum()},
    "must return a Module": {"model": dict},
    "optimizers, not a NoneType": {"optimizer": lambda parameters: None},
    "share a parameter": {"optimizer": lambda weights: [torch.optim.SGD(weights) for _ in "ab"]},
    "not in the model": {"units": lambda model: [torch.nn.Linear(1, 1)]},
    r"batch\(5\), the last": {"batch": lambda index: [tied.batch(0), tied.batch(1)][index]},
    "cannot be sent": {"batch": lambda index, lock=threading.Lock(): tied.batch(index)},  # noqa: B008
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("words", UNFIT)
def test_an_unfit_job_is_a_usage_error(words):
    with pytest.raises(UsageError, match=words):
        check(replace(tied, **UNFIT[words]), world=2, steps=1, engine="ddp")


@pytest.mark.cpu_only
def test_a_job_takes_a_model_factory():
    with pytest.raises(UsageError, match="must build a new module"):
        Job(sample_jobs.Tied(), tied.batch, tied.loss)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp_impl", "fsdp2"])
@pytest.mark.parametrize("seed", range(20))
def test_no_false_alarm(ranks, engine, seed):
    job = (tied, sample_jobs.conv, sample_jobs.noisy, sample_jobs.muon, sample_jobs.conv)[seed % 5]
    precision = "bf16" if seed % 4 == 3 else "fp32"
    mesh = ("3", "2", "2x2")[seed % 3]
    report = check(
        job, mesh=mesh, engine=engine, precision=precision, seed=seed, device=ranks.device
    )
    assert verdicts(report)["save and resume"] == "holds"
