"""Show what a model needs on a mesh, and whether it fits a GPU, without allocating it.

Run the engine on tensors without memory, as one rank of a mesh that need not exist, and report what
a training step holds and sends. With --seq-len or --batch, that is the model's own step,
activations included. With --gpu, the exit status is 1 if the run does not fit.
"""

import argparse
import json
import math
import re
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from fsdp_impl.harness.commands._options import JOB_HELP, PRECISION_HELP
from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.jobs.loading import load_job
from fsdp_impl.harness.plan import report
from fsdp_impl.harness.plan.advice import MOST_ROWS
from fsdp_impl.harness.plan.language import job_by_name, takes_tokens
from fsdp_impl.harness.plan.planning import make_plan
from fsdp_impl.harness.plan.rehearsal import blaming
from fsdp_impl.harness.plan.workload import OPTIMIZERS, Workload, rows_of
from fsdp_impl.harness.timeline.hardware import GIGABIT, GPU, GPUS, NETWORKS, Cluster
from fsdp_impl.harness.training.planning import parse_meshes
from fsdp_impl.startup.sizes import parse_size

_MOST_RANKS = 1 << 18
_USUAL_GPU = GPUS["H100"]
_NEED_A_BATCH = (
    *("microbatches", "no_sync", "checkpointing", "gpu", "network", "plot"),
    *("loss_chunks", "offload_activations", "context_parallel", "images"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=JOB_HELP)
    add("--world", metavar="N", required=True, help="the number of ranks, or REPLICASxSHARDS")
    add("--precision", choices=("fp32", "bf16"), default="fp32", help=PRECISION_HELP)
    add("--seq-len", type=_count, metavar="L", help="tokens in a row, for a Hugging Face model")
    add("--batch", type=_count, metavar="B", help="rows in a rank's microbatch (default: 1)")
    add("--microbatches", type=_count, metavar="M", help="accumulated in a step (default: 1)")
    add("--no-sync", action="store_true", help="sync only the last of them, as the Trainer does")
    add("--checkpointing", action="store_true", help="recompute each block in the backward")
    add("--loss-chunks", type=_count, metavar="N", help="compute logits for 1/N of the tokens")
    add("--offload", action="store_true", help="keep shards and the optimizer in host memory")
    add("--offload-activations", action="store_true", help="keep what is saved in host memory")
    add("--context-parallel", type=_count, metavar="N", help="ranks that share their rows")
    add("--images", type=_count, metavar="N", help="in each row, for a model of text and vision")
    adapters = parser.add_mutually_exclusive_group().add_argument
    adapters("--lora", type=_count, metavar="R", help="train only adapters of this rank")
    adapters("--qlora", type=_count, metavar="R", help="the same, on weights of 4 bits")
    add("--optimizer", choices=OPTIMIZERS, help="(default: adamw, or the job's own)")
    add("--keep-gathered", type=_bytes, metavar="SIZE", help="as in fully_shard, such as 8GiB")
    add("--gpu", type=_gpu, metavar="NAME", help=f"{', '.join(GPUS)}, or a size such as 48GB")
    add("--network", type=_network, metavar="GBITS", help="out of a host of 8 (default: 3200)")
    add("--plot", type=Path, metavar="FILE.png", help="draw memory over the step")
    add("--json", action="store_true", help="print the figures as JSON, in bytes")


def run(args: argparse.Namespace) -> int:
    asked = _asked(args)
    with redirect_stdout(sys.stderr):  # a job's file may print
        if args.model.endswith(".py") or ":" in args.model:
            _check_length(args, has_tokens=False)
            job = load_job(args.model)
            with blaming("the job's batch() failed"):
                asked = replace(asked, batch=asked.batch and rows_of(job, asked))
        else:
            _check_length(args, has_tokens=takes_tokens(args.model))
            job = job_by_name(args.model)
            asked = replace(asked, optimizer=asked.optimizer or "adamw")
    gpu, network = args.gpu or _USUAL_GPU, args.network or NETWORKS["fast"]
    cluster = Cluster(gpu, network)
    plan = make_plan(
        job, asked, cluster, judge_fit=args.gpu is not None, progress=partial(_tell, asked)
    )
    title = report.title_of(args.model, asked)
    if args.json:
        print(json.dumps(report.as_json(plan, asked), indent=1))
    else:
        memory = f"the {gpu.name}'s " * (gpu in GPUS.values()) + report.size(gpu.memory)
        speed_of = f"{gpu.name}s"
        if math.prod(asked.mesh) > cluster.gpus_a_host:
            speed_of += f" with {network / GIGABIT:,g} Gbit/s a host"
        print(report.as_text(plan, title, memory, speed_of))
    if args.plot is not None:
        try:
            report.plot(args.plot, plan, title)
        except OSError as error:
            raise UsageError(f"cannot write {args.plot}: {error.strerror}") from error
    return int(plan.fit is not None and not plan.fit.fits)


def _tell(asked: Workload, tried: Workload) -> None:
    """Many microbatches are rehearsed as few, which would only confuse."""
    flags = report.flags_between(asked, replace(tried, microbatches=asked.microbatches))
    print(f"rehearsing {flags or 'the run as given'}", file=sys.stderr, flush=True)


def _asked(args: argparse.Namespace) -> Workload:
    mesh, *more = parse_meshes(args.world)
    if more:
        raise UsageError(f"--world takes one mesh, not {args.world!r}")
    if math.prod(mesh) > _MOST_RANKS:
        raise UsageError(f"{math.prod(mesh):,} ranks are too many: the most is {_MOST_RANKS:,}")
    batch = args.batch or (args.seq_len and 1)
    for name in _NEED_A_BATCH if batch is None else ():
        if getattr(args, name):
            flag = f"--{name.replace('_', '-')}"
            raise UsageError(f"{flag} needs activations: give --seq-len, or for a job --batch")
    if batch and batch > MOST_ROWS:
        raise UsageError(f"a batch of {batch:,} is too large: the most is {MOST_ROWS:,}")
    if args.plot is not None and (args.plot.suffix != ".png" or not args.plot.parent.is_dir()):
        raise UsageError(f"--plot takes a .png file in a folder that exists, not {args.plot}")
    return Workload(
        mesh=mesh,
        compute_dtype=torch.bfloat16 if args.precision == "bf16" else None,
        batch=batch,
        seq_len=args.seq_len,
        microbatches=args.microbatches or 1,
        checkpointing=args.checkpointing,
        lora=args.lora,
        optimizer=args.optimizer,
        keep_gathered=args.keep_gathered,
        no_sync=args.no_sync,
        qlora=args.qlora,
        loss_chunks=args.loss_chunks,
        offload_activations=args.offload_activations,
        context_parallel=None if args.context_parallel == 1 else args.context_parallel,
        images=args.images,
        offload=args.offload,
    )


def _check_length(args: argparse.Namespace, *, has_tokens: bool) -> None:
    if args.seq_len and not has_tokens:
        raise UsageError("--seq-len is for a Hugging Face model of text: give only --batch")
    if args.batch and has_tokens and not args.seq_len:
        raise UsageError("--batch needs --seq-len for a model of text")


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,7}", digits := re.sub(r"(?<=\d)[,_](?=\d{3})", "", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 1 to 99,999,999")
    return int(digits)


def _bytes(text: str) -> int:
    if (size := parse_size(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 24GiB")
    return size


def _network(text: str) -> float:
    """In bytes a second."""
    if text in NETWORKS:
        return NETWORKS[text]
    if not re.fullmatch(r"\d{1,6}(\.\d{1,3})?", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is no number of Gbit/s above 0, such as 100")
    return float(text) * GIGABIT


def _gpu(text: str) -> GPU:
    """A size gets the speed of the usual GPU."""
    by_name = {re.sub(r"\W", "", name): gpu for name, gpu in GPUS.items()}
    if (name := re.sub(r"\W", "", text.upper())) in by_name:
        return by_name[name]
    if not re.fullmatch(r"[\d.]+ ?[KMGT]I?B?", text.upper()):
        known = ", ".join(GPUS)
        raise argparse.ArgumentTypeError(f"{text!r} is none of {known}, nor a size such as 48GB")
    return _USUAL_GPU._replace(memory=_bytes(text))
