"""Write a checkpoint's weights as a folder that from_pretrained loads.

Write the weights of a checkpoint as safetensors, in one process and one tensor at a time.
Checkpoints hold pickles: export only those you trust.
"""

import argparse
import math
import sys

from fsdp_impl.errors import FSDPError
from fsdp_impl.harness.errors import UsageError
from fsdp_impl.pretrained.casting import DTYPES
from fsdp_impl.pretrained.export import FILE_SIZE, export_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="saved here or by torch's helpers")
    add("folder", metavar="DIR", help="weights in it are replaced, the rest is kept")
    add("--config", metavar="PATH", help="config.json or its folder, if the checkpoint has none")
    add("--dtype", choices=list(DTYPES), help="cast floating-point weights to this")
    add(
        "--max-file-size",
        metavar="GB",
        type=float,
        default=FILE_SIZE / 1e9,
        help="start another file beyond this size (default: %(default)g)",
    )


def run(args: argparse.Namespace) -> int:
    if not 0 < args.max_file_size < math.inf:
        raise UsageError("--max-file-size must be a positive number of gigabytes")
    limit = math.ceil(min(args.max_file_size * 1e9, sys.maxsize))
    try:
        dtype = DTYPES.get(args.dtype)
        written = export_checkpoint(args.checkpoint, args.folder, args.config, limit, dtype)
    except FSDPError as error:
        raise UsageError(str(error)) from error
    size = sum(tensor.nbytes for tensor in written.values())
    print(f"Wrote {len(written)} tensors ({size / 1e6:,.1f} MB) to {args.folder}")
    return 0
