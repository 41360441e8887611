"""Fine-tune a language model on a text file. Run it again, on any number of ranks, to go on.

torchrun --standalone --nproc-per-node 2 examples/finetune.py distilbert/distilgpt2 TEXT OUT STEPS
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fsdp_impl import auto_shard, export_safetensors, load_checkpoint, save_checkpoint

name, text, out, steps = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4])
tokenizer = AutoTokenizer.from_pretrained(name)
rows = torch.tensor(tokenizer.encode(text.read_text("utf-8-sig"), verbose=False)).unfold(0, 32, 32)
with torch.device("meta"):  # each rank reads only its own slice of the weights
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
dtype = model.dtype  # of the files: the forward computes in it, and the export has it
auto_shard(model, weights=name, master_dtype=torch.float32, grad_reduction="sum")
optim = torch.optim.AdamW(model.parameters(), lr=5e-5)
done = load_checkpoint(out / "checkpoint", model, optim) if (out / "checkpoint").exists() else 0

for step in range(done + 1, steps + 1):
    picks = torch.randint(len(rows), (8,), generator=torch.Generator().manual_seed(step))
    ids = rows[picks[dist.get_rank() :: dist.get_world_size()]].to(model.device)  # up to 8 ranks
    loss = model(ids, labels=ids, num_items_in_batch=8 * 31).loss
    loss.backward()
    optim.step()
    optim.zero_grad()
    dist.all_reduce(loss := loss.detach())
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
    if step % 100 == 0 or step == steps:
        save_checkpoint(out / "checkpoint", model, optim, extra=step)
export_safetensors(model, out / "model", dtype=dtype)
if dist.get_rank() == 0:
    tokenizer.save_pretrained(out / "model")
dist.destroy_process_group()
