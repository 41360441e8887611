"""A hand-written loop on accelerate. Its config file says how the model is distributed."""

import argparse
import json
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from corpus import sentences
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--output_dir", type=Path, required=True)
parser.add_argument("--resume_from_checkpoint")
args = parser.parse_args()
STEPS, SAVE_AT, ACCUMULATION, BATCH = 4, 2, 2, 2

accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATION)
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model).train()
model.config.use_cache = False


def collate(texts):
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


data = sentences(STEPS * ACCUMULATION * BATCH * accelerator.num_processes)
loader = DataLoader(data, BATCH, collate_fn=collate, generator=torch.Generator())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

step, log, total = 0, [], 0.0
if args.resume_from_checkpoint:
    accelerator.load_state(args.resume_from_checkpoint)
    step = SAVE_AT
    loader = accelerator.skip_first_batches(loader, step * ACCUMULATION)

for batch in loader:
    with accelerator.accumulate(model):
        loss = model(**batch).loss
        accelerator.backward(loss)
        total += accelerator.reduce(loss.detach(), "mean").item() / ACCUMULATION
        if accelerator.sync_gradients:
            norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        step += 1
        log.append({"step": step, "loss": total, "grad_norm": norm.item()})
        total = 0.0
        if step == SAVE_AT:
            accelerator.save_state(args.output_dir / f"checkpoint-{step}")

accelerator.unwrap_model(model).save_pretrained(
    args.output_dir / "model",
    is_main_process=accelerator.is_main_process,
    state_dict=accelerator.get_state_dict(model),
)
if accelerator.is_main_process:
    (args.output_dir / "log.json").write_text(json.dumps(log))
accelerator.end_training()
