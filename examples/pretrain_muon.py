"""Pre-train from scratch with Muon and AdamW. No rank ever holds the whole model.

torchrun --standalone --nproc-per-node 2 examples/pretrain_muon.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from fsdp_impl import auto_shard, clip_grad_norm_, shard_optimizer

VOCABULARY, WIDTH, HEADS, DEPTH, STEPS = 50, 64, 4, 4, 60


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


with torch.device("meta"):
    blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
    head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), blocks, head)
auto_shard(model, policy=Block)
device = next(model.parameters()).device_mesh.device_type
model.to_empty(device=device)
torch.manual_seed(0)  # with one seed, the shards are those of one process's weights
for module in model.modules():
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()

# Muon is for the hidden matrices. Embeddings, the head, norms and biases get AdamW.
hidden = [param for param in blocks.parameters() if param.ndim == 2]
rest = [param for param in model.parameters() if id(param) not in set(map(id, hidden))]
optimizers = [
    shard_optimizer(torch.optim.Muon(hidden, lr=0.02)),
    shard_optimizer(torch.optim.AdamW(rest, lr=3e-3)),
]
schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(each, STEPS) for each in optimizers]
torch.manual_seed(1 + dist.get_rank())  # each rank draws its own data

for step in range(STEPS + 1):
    # Sequences that count up from a random start, in random strides.
    start, stride = (torch.randint(1, most, (8, 1), device=device) for most in (VOCABULARY, 3))
    tokens = (start + stride * torch.arange(17, device=device)) % VOCABULARY
    loss = F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
    loss.backward()
    clip_grad_norm_(model.parameters(), 1.0)
    for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    if step % 20 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")

dist.destroy_process_group()
