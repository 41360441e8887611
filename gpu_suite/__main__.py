"""Run the GPU tests in stages, the most telling first, and end with a summary.

Exit status: 0 if all passed, 1 if anything failed, 2 for bad usage, 3 if time ran out first
or a whole stage was skipped.
"""

import argparse
import math
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from gpu_suite.stages import ROOT, USUAL_MOST_RANKS, all_stages, arguments_of, run
from gpu_suite.summary import describe_machine, describe_sharing, summarise
from simulator.build import NoCompiler, plug_in
from simulator.findings import Findings


def parse(argv):
    names = [stage.name for stage in all_stages()]
    parser = argparse.ArgumentParser(prog="python -m gpu_suite", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"{', '.join(names)} (default: all)")
    add("--minutes", type=float, default=9, help="for all stages together; inf for no limit (9)")
    add("--out", type=Path, default=ROOT / "fsdp-impl-gpu", help="for the summary and the logs")
    add("--device", choices=("cuda", "sim"), default="cuda", help="sim rehearses without a GPU")
    add("--record-baseline", action="store_true", help="store the gate's ratios for this GPU")
    options = parser.parse_args(argv)
    if unknown := set(options.stages) - set(names):
        parser.error(f"there is no stage {min(unknown)}: choose from {', '.join(names)}")
    if not options.minutes > 0:
        parser.error("--minutes must be more than 0")
    if options.record_baseline and options.device == "sim":
        parser.error("--record-baseline is for a GPU: the simulated device's times mean nothing")
    options.stages, options.out = options.stages or names, options.out.resolve()
    try:
        options.cards = _find_cards(options.device)
        options.out.mkdir(parents=True, exist_ok=True)
        few = options.cards < USUAL_MOST_RANKS
        options.sharing = describe_sharing(options.device) if few else "Each rank has a card."
    except (NoCompiler, LookupError, OSError, ValueError) as error:
        parser.error(str(error))
    return options


def _find_cards(device):
    import torch

    if device == "sim":
        plug_in()
    elif not torch.cuda.is_available():
        raise LookupError("torch finds no GPU. To rehearse without one, give --device sim")
    return torch.get_device_module(device).device_count()


def run_stages(stages, options, deadline, save):
    with tempfile.TemporaryDirectory() as folder:
        findings = Findings(Path(folder))  # pytest reads its own; these are parity's
        for index, stage in enumerate(stages):
            share = stage.share / sum(each.share for each in stages[index:])
            seconds = share * (deadline - time.monotonic())
            limit = f", for at most {seconds:.0f} s" if math.isfinite(seconds) else ""
            print(f"{stage.name}{limit} ...", end=" ", flush=True)
            stage.log = options.out / f"{stage.name}.log"
            run(stage, arguments_of(stage, options, options.cards, seconds), seconds, save)
            for finding in findings.take():
                stage.state, stage.tests[finding] = "FAILED", ("failed", "")
            print(stage.state, flush=True)


def main(argv=None):
    started, options = time.monotonic(), parse(argv)
    stages = [stage for stage in all_stages() if stage.name in options.stages]
    machine = f"{describe_machine(options.device)}\n{options.sharing}"
    summary = options.out / "summary.md"

    def save():
        (draft := summary.with_suffix(".partial")).write_text(summarise(machine, stages), "utf-8")
        os.replace(draft, summary)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        run_stages(stages, options, started + 60 * options.minutes, save)
    save()
    print(f"\n{summary.read_text('utf-8')}\nThis summary and each stage's log are in {options.out}")
    states = {stage.state for stage in stages}
    return 1 if "FAILED" in states else 0 if states == {"passed"} else 3


if __name__ == "__main__":
    sys.exit(main())
