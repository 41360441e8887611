"""verl's supervised trainer, with overrides of its configuration.

It leaves the weights as verl hands them to an inference engine.
"""

import argparse
import json
import os
from pathlib import Path

import hydra
import safetensors.torch
import torch.distributed as dist
from verl.trainer.sft_trainer import SFTTrainer
from verl.utils.distributed import initialize_global_process_group

parser = argparse.ArgumentParser()
parser.add_argument("overrides", nargs="*")
parser.add_argument("--resume_from_checkpoint", type=Path)
parser.add_argument("--output_dir", type=Path)
args = parser.parse_args()

overrides = [*args.overrides, f"trainer.default_local_dir='{args.output_dir}'"]
if args.resume_from_checkpoint:
    folder = args.resume_from_checkpoint.with_name("global_step_2")
    overrides += ["trainer.resume_mode=resume_path", f"trainer.resume_from_path='{folder}'"]
with hydra.initialize_config_module("verl.trainer.config", version_base=None):
    config = hydra.compose("sft_trainer_engine", overrides)

(args.output_dir / "model").mkdir(parents=True, exist_ok=True)
os.environ["VERL_FILE_LOGGER_PATH"] = str(log := args.output_dir / "metrics.jsonl")
initialize_global_process_group()
trainer = SFTTrainer(config)
trainer.fit()

stream, _ = trainer.engine.get_per_tensor_param(base_sync_done=True)
weights = {name: tensor.clone() for name, tensor in stream}
if dist.get_rank() == 0:
    safetensors.torch.save_file(weights, args.output_dir / "model/model.safetensors")
    names = {"train/loss": "loss", "train/grad_norm": "grad_norm", "val/loss": "eval_loss"}
    entries = [
        {"step": line["step"], **{names[k]: v for k, v in line["data"].items() if k in names}}
        for line in map(json.loads, log.read_text().splitlines())
    ]
    (args.output_dir / "log.json").write_text(json.dumps(entries))
