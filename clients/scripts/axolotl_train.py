"""axolotl's own `train` command, on a configuration file."""

import argparse
import json
import os
import shutil
from pathlib import Path

import transformers
from axolotl.cli.train import do_cli

parser = argparse.ArgumentParser()
parser.add_argument("config")
parser.add_argument("--resume_from_checkpoint")
parser.add_argument("--output_dir", type=Path)
args = parser.parse_args()

transformers.set_seed(0)  # axolotl draws adapters before it sets its own
resume = args.resume_from_checkpoint
options = {"resume_from_checkpoint": resume} if resume else {}
do_cli(args.config, output_dir=str(args.output_dir), **options)

if os.environ["RANK"] == "0":
    state = json.loads((args.output_dir / "checkpoint-4/trainer_state.json").read_text())
    (args.output_dir / "log.json").write_text(json.dumps(state["log_history"]))
    (args.output_dir / "model").mkdir()
    for file in args.output_dir.glob("*.safetensors"):
        shutil.copy(file, args.output_dir / "model")
