"""`check --script`: which runs are made, and what is concluded from them."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from fsdp_impl.harness.errors import UsageError, first_cause, users_line
from fsdp_impl.harness.launch import devices
from fsdp_impl.harness.launchers import Launcher
from fsdp_impl.harness.records import OUTPUT
from fsdp_impl.harness.reports import files
from fsdp_impl.harness.reports.results import Report, Result
from fsdp_impl.harness.reports.wording import listed
from fsdp_impl.harness.scripts.guard import kernel_intercepts
from fsdp_impl.harness.scripts.hidden import Inspection
from fsdp_impl.harness.scripts.launching import ScriptRun, run_script
from fsdp_impl.harness.scripts.messages import (
    ABOUT_TO,
    FSDP2,
    FSDP_IMPL,
    NAMES,
    REFERENCE,
    UNCOMPILED,
    RunRequest,
)
from fsdp_impl.harness.scripts.rerunning import AgainstFirstRun
from fsdp_impl.harness.scripts.verdicts import HIDDEN, Cost, Opinions, compare_costs, last_line
from fsdp_impl.harness.training import planning

# Before a script has been timed, it may be downloading its weights or preparing its data.
_FIRST_TIMEOUT = 1800.0
_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}
_METHOD = (
    "The script ran several times, and in each run its optimizers got the first run's gradients. "
    "A difference is the L2 norm of the error, relative to the tensor's, or for a large tensor "
    "of its sketch. Its bound is measured, from how far that tensor moves when the first run is "
    "repeated with sums in another precision, or with other last bits."
)
_SHARD_UNLIKE_WHOLE = (
    "FSDP2 gives the same, so the script itself treats a shard otherwise than a whole tensor: look "
    "for to_local(), item() and collectives of its own."
)
_NEW_FOLDER = "give it a new folder for its output, or move that file away"
_STAYING = (
    "Files that another program may have written, or that cannot be moved, stay where they are"
)
_NOTICE = (
    "The script will really run, several times. It is stopped before it writes over, moves or "
    "deletes a file that it did not make, and those that it makes are moved to {aside}.\n"
    "Not guarded: uploads, whatever it asks of a server, and appending to a file."
)
_WITHOUT_THE_KERNEL = (
    " Nor, since this system hands over no system calls: programs that it starts, truncate() on "
    "a file that it appends to, and native code other than torch.save and safetensors."
)


class CannotRun(UsageError):
    """The script fails on this number of ranks, whatever the engine."""


@dataclass
class ScriptReport(Report):
    """`switch` says in one line whether a user of FSDP2 can switch. It is empty for FSDP2."""

    switch: str = ""
    method: str = _METHOD
    costs: list[Cost] = field(default_factory=list)


def check_script(
    argv: Sequence[str],
    worlds: Sequence[int],
    launcher: Launcher,
    *,
    engine: str = FSDP_IMPL,
    steps: int = 3,
    seed: int = 0,
    out: str | Path | None = None,
    any_world: bool = False,
    tell: Callable[[str], None] = lambda doing: None,
    warn: Callable[[str], None] = lambda notice: None,
) -> ScriptReport:
    """Judge what `python *argv` runs, a script or `-m` and a module, on each number of ranks.

    With `any_world`, a number of ranks that the script cannot run on is skipped, if one is left.
    `warn` is told, before the script starts, what can still happen to the user's files.
    """
    if engine not in (FSDP_IMPL, FSDP2):
        raise UsageError(f"a script runs on the engine {FSDP_IMPL} or {FSDP2}, not {engine!r}")
    if argv[0] != "-m" and not Path(argv[0]).is_file():
        raise UsageError(f"there is no file {argv[0]}")
    planning.require_positive(steps=steps, timeout=launcher.timeout)
    devices.check_device(device := launcher.device)
    folder = None if out is None else files.make_folder(out)
    report = ScriptReport(" ".join(argv), engine, "fp32", device, seed, str(torch.__version__))
    aside = str(
        ((folder or Path(tempfile.gettempdir(), "fsdp-impl-check")) / "set-aside").absolute()
    )
    in_the_kernel = kernel_intercepts(launcher, worlds[0])
    warn(_NOTICE.format(aside=aside) + _WITHOUT_THE_KERNEL * (not in_the_kernel))
    request = RunRequest(
        list(argv), engine, seed, device, steps, in_the_kernel, aside, judged=engine
    )
    switches = []
    for world in worlds:
        try:
            switches.append(_WorldCheck(request, world, launcher, report, tell).check())
        except UsageError as error:
            if not (isinstance(error, CannotRun) and any_world and report.results):
                if staying := [note for note in report.notes if note.startswith(_STAYING)]:
                    raise UsageError(f"{error}. {staying[-1]}") from error
                raise
            remark = f"On {world} ranks {error}."
            report.results.append(Result(str(world), "all", "skipped", remark=remark))
    report.switch = max(switches)[1] if engine == FSDP_IMPL else ""
    if report.switch.startswith("Safe") and UNCOMPILED in report.notes:
        report.switch += " That holds without torch.compile, which was not judged."
    report.notes = list(dict.fromkeys(report.notes))
    if folder is not None:
        files.write_check(report, folder)
    return report


@dataclass
class _WorldCheck:
    """The runs on one number of ranks."""

    request: RunRequest
    world: int
    launcher: Launcher
    report: ScriptReport
    tell: Callable[[str], None]

    def check(self) -> tuple[int, str]:
        """Add to the report. Returns the line on switching, with how grave it is."""
        engine, report = self.request.engine, self.report
        baseline, why_not = self._first_run()
        against = AgainstFirstRun(
            baseline, lambda n: self._follow(baseline, baseline.engine, control=n)
        )
        run = theirs = self._follow(baseline, engine)
        if engine == FSDP_IMPL:
            theirs = baseline if why_not else self._follow(baseline, FSDP2)
            if not self.request.given and (given := _drawn_otherwise(against, run, theirs)):
                names = listed(sorted(given))
                report.notes.append(f"FSDP2 initialises {names} otherwise, so all runs got noise.")
                return replace(self, request=replace(self.request, given=given)).check()
        opinions, results = self._compare_numbers(against, run, theirs, why_not)
        if engine == FSDP_IMPL and run.updates == theirs.updates == baseline.updates:
            report.costs += (costs := [Cost.of(run), Cost.of(theirs)])
            results.append(compare_costs(costs[0], costs[1], run.facts.asks_for_memory))
        if run.updates and not run.error:
            found = Inspection(run, baseline)
            remark = "\n".join(found.faults)
            results.append(
                Result(self._mesh, HIDDEN, "differs" if remark else "holds", remark=remark)
            )
            report.notes += found.notes
        report.results += results
        gravity, line = last_line(opinions, results)
        if line.startswith("Safe") and any(log.facts.redrawn for log in theirs.logs):
            line += " Random starting weights will change, as with another seed."
        return gravity, line

    def _compare_numbers(
        self, against: AgainstFirstRun, run: ScriptRun, theirs: ScriptRun, why_not: str
    ) -> tuple[Opinions, list[Result]]:
        other = NAMES[against.baseline.engine]
        result = replace(against.compare(run), comparison=f"against {other}")
        if why_not:
            remark = f"The script cannot run on it, so {other} is the baseline: {why_not}"
            skipped = Result(self._mesh, "against the reference", "skipped", remark=remark)
            return Opinions(None, None, result), [skipped, result]
        if run is theirs:
            return Opinions(result, None, None), [result]
        direct = None if theirs.error or run.error else against.compare(run, theirs)
        opinions = Opinions(result, against.compare(theirs), direct)
        if opinions.blame_the_script:
            result.remark = _SHARD_UNLIKE_WHOLE
        return opinions, [result, opinions.against_fsdp2()]

    @property
    def _mesh(self) -> str:
        return str(self.world)

    def _run(self, request: RunRequest, timeout: float) -> ScriptRun:
        control = request.control
        label = NAMES[request.engine] if control is None else f"control {control + 1}"
        topic = f"mesh {self._mesh}, {label}"
        self.tell(f"{topic}: starting")
        timeout = self.launcher.timeout or timeout
        run = run_script(
            self.launcher, self.world, request, timeout, lambda s: self.tell(f"{topic}: {s}")
        )
        leftovers = [log.leftovers for log in run.logs if log.leftovers]
        if any(each.moved for each in leftovers):
            note = f"The files that the script made were moved to {request.aside}."
            self.report.notes.append(note)
        if staying := sorted({path for each in leftovers for path in each.staying}):
            note = f"{_STAYING}: {listed(staying)}. See that no run resumes from them."
            self.report.notes.append(note)
        if run.updates < (request.updates or 0) and run.why_it_ended.startswith(ABOUT_TO):
            raise UsageError(
                f"on {label} the script was stopped earlier than in its first run, because "
                f"{run.why_it_ended}; {_NEW_FOLDER}"
            )
        return run

    def _follow(self, baseline: ScriptRun, engine: str, control: int | None = None) -> ScriptRun:
        guides = {
            rank: {key: value for update in log.updates for key, value in update.guide.items()}
            for rank, log in enumerate(baseline.logs)
        }
        request = replace(self.request, engine=engine, updates=baseline.updates, guides=guides)
        request = replace(request, control=control, spacing=baseline.facts.spacing)
        return self._run(request, 60 + 3 * baseline.seconds)

    def _first_run(self) -> tuple[ScriptRun, str]:
        """The baseline, and if that is the other engine, what kept it from being the reference."""
        first = self._run(replace(self.request, engine=REFERENCE), _FIRST_TIMEOUT)
        if why_not := _trouble(first):
            if not any(log.facts.sharded for log in first.logs):
                raise CannotRun(f"the script fails before it shards a model: {why_not}")
            other = FSDP2 if self.request.engine == FSDP_IMPL else FSDP_IMPL
            first = self._run(replace(self.request, engine=other), _FIRST_TIMEOUT)
            if (trouble := _trouble(first)) == why_not:
                raise CannotRun(f"the script fails on the reference and {NAMES[other]}: {trouble}")
            if trouble:
                raise CannotRun(
                    f"the script fails on the reference ({why_not}) and on {NAMES[other]} "
                    f"({trouble}), so there is nothing to compare with"
                )
        _require_training(first)
        self._note(first)
        return first, why_not

    def _note(self, first: ScriptRun) -> None:
        self.report.notes += [note for log in first.logs for note in log.facts.notes]
        if why := first.why_it_ended:
            steps = first.logs[0].updates[first.updates - 1].step
            self.report.notes.append(f"The script was judged up to step {steps}: then {why}.")
        for dtype, name in _PRECISIONS.items():
            if first.facts.spacing == torch.finfo(dtype).eps:
                self.report.precision = name


def _drawn_otherwise(against: AgainstFirstRun, run: ScriptRun, theirs: ScriptRun) -> frozenset[str]:
    """Random weights that differ on FSDP2 even so: it loses a write to a row, for one."""
    unlike = against.unlike_starts(run)
    if theirs is not against.baseline:
        unlike = against.unlike_starts(theirs) - unlike
    return frozenset(name for log in theirs.logs for name in log.facts.drawn & unlike)


def _trouble(run: ScriptRun) -> str:
    """Why a run cannot be the baseline, if it crashed, hung or has no finite loss."""
    if error := run.error:
        first = next(each for each in error.outcomes if each.how == error.first.how)
        if isinstance(first.error, UsageError):
            raise first.error
        how = first.how + first_cause(first.stack) + users_line(first.stack)
        return f"in {first.doing}, rank {first.rank} {how}"
    for log in run.logs:
        outputs = log.updates[0].parts.get(OUTPUT, {}) if run.updates else {}
        losses = [part.values for name, part in outputs.items() if part and name.startswith("loss")]
        if losses and not torch.as_tensor(losses[-1]).isfinite().all():
            return "its first loss is NaN or infinite, as when a tensor is never filled"
    return ""


def _require_training(run: ScriptRun) -> None:
    if not run.updates:
        why = run.why_it_ended
        advice = "only steps of a torch.optim.Optimizer can be judged"
        if why.startswith(ABOUT_TO):
            advice = _NEW_FOLDER
        raise UsageError(f"the script never takes an optimizer step: {why} first; {advice}")
    if not any(log.facts.sharded for log in run.logs):
        raise UsageError(
            "the script steps without having called fully_shard or auto_shard; the Trainer "
            "needs --fsdp, and accelerate its plugin or `accelerate launch -m fsdp_impl check ...`"
        )
