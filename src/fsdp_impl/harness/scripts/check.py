"""`check --script`: which runs are made, and what is concluded from them."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fsdp_impl.harness.errors import UsageError, users_line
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
from fsdp_impl.harness.training import planning

HIDDEN = "what equal numbers hide"
# Before a script has been timed, it may be downloading its weights or preparing its data.
_FIRST_TIMEOUT = 1800.0
_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}
_METHOD = (
    "The script ran several times, and in each run its optimizers got the first run's gradients. "
    "A difference is the L2 norm of the error, relative to the tensor's, or for a large tensor "
    "of its sketch. Its bound is measured, from how far that tensor moves when the first run is "
    "repeated with sums in another precision, or with other last bits."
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
    request = RunRequest(list(argv), engine, seed, device, steps, in_the_kernel, aside)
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
        engine, results = self.request.engine, self.report.results
        baseline, why_not = self._first_run()
        if why_not:
            other = NAMES[baseline.engine]
            remark = (
                f"The script cannot run on the reference, so {other} is the baseline: {why_not}"
            )
            results.append(Result(self._mesh, "against the reference", "skipped", remark=remark))
        against = AgainstFirstRun(
            baseline, lambda n: self._follow(baseline, baseline.engine, control=n)
        )
        run = self._follow(baseline, engine)
        result = replace(against.compare(run), comparison=f"against {NAMES[baseline.engine]}")
        results.append(result)
        if why_not:
            switch = _switch_between_engines(result)
        elif engine == FSDP_IMPL:
            switch = self._ask_fsdp2(against, run, result)
        else:
            switch = 0, ""
        if run.updates and not run.error:
            found = Inspection(run, baseline)
            remark = "\n".join(found.faults)
            results.append(
                Result(self._mesh, HIDDEN, "differs" if remark else "holds", remark=remark)
            )
            self.report.notes += found.notes
        return switch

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

    def _ask_fsdp2(
        self, against: AgainstFirstRun, run: ScriptRun, result: Result
    ) -> tuple[int, str]:
        theirs = self._follow(against.baseline, FSDP2)
        own = against.compare(theirs)
        direct = None if theirs.error or run.error else against.compare(run, theirs)
        alike = direct is not None and not direct.failed
        if direct is None or (own.failed and not alike):
            remark = f"FSDP2 {own.verdict} against the reference. {own.account(stacks=False)}"
            direct = Result(self._mesh, verdict="skipped", remark=" ".join(remark.split()))
        self.report.results.append(replace(direct, comparison="against FSDP2"))
        if result.failed and alike:
            result.remark = (
                "FSDP2 gives the same, so the script itself treats a shard otherwise than a whole "
                "tensor: look for to_local(), item() and collectives of its own."
            )
            return 2, "Safe to switch: FSDP2 gives the same numbers, but neither the reference's."
        if result.failed or (direct.failed and not own.failed):
            also = f" FSDP2 {own.verdict} too." if own.failed else " FSDP2 holds."
            return 3, f"Not safe to switch: fsdp_impl {_verdict(result, direct)}.{also}"
        if own.failed:
            change = "and FSDP2 differs, so results will change"
            change = change if own.verdict == "differs" else f"where FSDP2 {own.verdict}"
            return 1, f"Safe to switch: fsdp_impl matches the reference, {change}."
        return 0, "Safe to switch: fsdp_impl and FSDP2 both match the reference."


def _verdict(*results: Result) -> str:
    return next(f"{each.verdict} on mesh {each.mesh}" for each in results if each.failed)


def _switch_between_engines(result: Result) -> tuple[int, str]:
    if result.failed:
        return 3, f"Not safe to switch: against FSDP2, fsdp_impl {_verdict(result)}."
    return 1, "Safe to switch: fsdp_impl matches FSDP2. The reference could not run this script."


def _trouble(run: ScriptRun) -> str:
    """Why a run cannot be the baseline, if it crashed, hung or has no finite loss."""
    if error := run.error:
        first = next(each for each in error.outcomes if each.how == error.first.how)
        if isinstance(first.error, UsageError):
            raise first.error
        return f"in {first.doing}, rank {first.rank} {first.how}{users_line(first.stack)}"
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
