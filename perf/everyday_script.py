"""A short job on FSDP2, from its imports to its exit. `test_everyday.py` runs it both ways."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

if __name__ == "__main__":
    dist.init_process_group("gloo")
    model = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 256) for _ in range(12)))
    for unit in *model, model:
        fully_shard(unit)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(10):
        model(torch.randn(16, 1, 64)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()
