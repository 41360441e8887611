"""The model, data and options that the two Lightning scripts share."""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed._composable.fsdp.fully_shard import fully_shard
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

STEPS, SAVE_AT, ACCUMULATION, BATCH, TOKENS = 4, 2, 2, 2, 13


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--resume_from_checkpoint")
    parser.add_argument("--data_parallel", type=int, default=2)
    parser.add_argument("--tensor_parallel", type=int, default=1)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--single_file", action="store_true", help="one file for a checkpoint")
    parser.add_argument("--meta", action="store_true", help="initialise after sharding")
    return parser.parse_args()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(TOKENS, 8), nn.Linear(8, TOKENS)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embed(tokens)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), (tokens.flatten() + 1) % TOKENS)


def parallelize(model, mesh):
    for block in model.blocks:
        if mesh["tensor_parallel"].size() > 1:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["tensor_parallel"], plan)
        fully_shard(block, mesh=mesh["data_parallel"])
    return fully_shard(model, mesh=mesh["data_parallel"])


def epoch(args):
    """As many batches as there are between two checkpoints."""
    rows = SAVE_AT * ACCUMULATION * BATCH * args.data_parallel
    tokens = torch.randint(TOKENS, (rows, 5), generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(tokens), BATCH)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


def write_results(folder, model, log):
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if torch.distributed.get_rank() == 0:
        (folder / "model").mkdir(parents=True)
        save_file(weights, folder / "model/model.safetensors")
        (folder / "log.json").write_text(json.dumps(log))
