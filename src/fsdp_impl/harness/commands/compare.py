"""Judge the loss curves of two runs made elsewhere.

Align two runs' losses by step, say where they part, and plot them. A run is a CSV, JSON Lines,
TensorBoard event or trainer_state.json file, a folder with the latter two, or with --pattern what
a trainer printed. FILE:NAME picks a column or tag. Limits: 512 MiB and 5,000,000 records a run.
"""

import argparse
import math
from pathlib import Path

from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.reports.wording import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="the reference run")
    add("b", metavar="B", help="the run to judge")
    add("--control", metavar="C", help="a correct rerun of A, whose distance from A sets the bound")
    add(
        "--tolerance",
        type=float,
        metavar="T",
        help="the allowed difference as a fraction of the loss; 0 asks for equal values "
        "(default: 0.001, or only the control's bound)",
    )
    add(
        "--pattern",
        action="append",
        default=[],
        metavar="P",
        help="read text logs: torchtitan, megatron, nanogpt, or a regular expression with the "
        "groups (?P<step>...) and (?P<loss>...); give two for logs of two kinds",
    )
    add("--partial", action="store_true", help="judge the steps that both runs have, however few")
    add("--metric", metavar="NAME", help="the column or tag to compare (default: training loss)")
    add("--step-column", metavar="NAME", help="the column that counts steps")
    add("--shift", type=int, default=0, metavar="N", help="add N to B's steps")
    add(
        "--decimal",
        choices=(".", ","),
        metavar="MARK",
        help="the decimal mark, if 1,234 is unclear",
    )
    add(
        "--out",
        type=Path,
        default=Path("fsdp-impl-compare"),
        metavar="DIR",
        help="where to write compare.png and compare.json (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    from fsdp_impl.harness.compare import report
    from fsdp_impl.harness.compare.columns import Choices
    from fsdp_impl.harness.compare.comparison import judge
    from fsdp_impl.harness.compare.coverage import require_enough
    from fsdp_impl.harness.compare.reading import read_curves

    if args.tolerance is not None and not 0 <= args.tolerance < math.inf:
        raise UsageError(f"--tolerance must be a number from 0 up, not {args.tolerance}")
    if abs(args.shift) > 2**53:
        raise UsageError(f"--shift {args.shift} is larger than any step")
    choices = Choices(args.metric, args.step_column, args.decimal, tuple(args.pattern))
    sources = {"A": args.a, "B": args.b, "control": args.control}
    curves = read_curves(
        {name: path for name, path in sources.items() if path is not None}, choices
    )
    curves["B"] = curves["B"].shifted(args.shift)
    found = judge(curves["A"], curves["B"], curves.get("control"), args.tolerance)
    if not args.partial:
        require_enough(curves["A"], curves["B"], found)

    try:
        args.out.mkdir(parents=True, exist_ok=True)
        written = report.write(args.out, curves, found)
    except OSError as error:
        raise UsageError(f"cannot write to {args.out}: {error.strerror}; use --out") from None
    report.show(curves, found)
    print("Wrote", " and ".join(printable(str(path)) for path in written))
    return 0 if found.parted is None else 1
