"""The options that several commands share."""

import argparse

from fsdp_impl.harness.training.trainer import PRECISIONS

JOB_HELP = "FILE.py:JOB, or a Hugging Face model's name or folder"
PRECISION_HELP = "fp32 (default) is the model as built; bf16 keeps float32 master weights"


def add_run_options(parser: argparse.ArgumentParser, *, steps: int, out: str) -> None:
    add = parser.add_argument
    add(
        "--engine",
        metavar="E",
        default="fsdp_impl",
        help="fsdp_impl (default), compiled, fsdp2, ddp, or one that the job's file registers",
    )
    add("--steps", type=int, metavar="N", default=steps, help=f"optimizer steps (default: {steps})")
    add("--precision", choices=PRECISIONS, default="fp32", help=PRECISION_HELP)
    add("--seed", type=int, metavar="N", default=0, help="(default: 0)")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="how long ranks may make no progress (default: scaled to the job, at least 60)",
    )
    add("--out", metavar="DIR", default=out, help=f"where the reports go (default: {out})")
