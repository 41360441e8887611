"""Train a small transformer, sharded over every process.

torchrun --standalone --nproc-per-node 2 examples/train.py
"""

import torch
import torch.distributed as dist
from torch import nn

from fsdp_impl import auto_shard, clip_grad_norm_

blocks = [nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True) for _ in range(4)]
model = auto_shard(nn.Sequential(nn.Embedding(50, 64), *blocks, nn.Linear(64, 50)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
device = next(model.parameters()).device
torch.manual_seed(dist.get_rank())  # each rank draws its own data

for step in range(41):
    tokens = torch.randint(50, (8, 16), device=device)
    loss = nn.functional.cross_entropy(model(tokens).transpose(1, 2), (tokens + 1) % 50)
    loss.backward()
    clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")

dist.destroy_process_group()
