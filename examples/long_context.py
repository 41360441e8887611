"""Train on sequences too long for one device, with all five savings of docs/tuning.md at once.

torchrun --standalone --nproc-per-node 2 examples/long_context.py
"""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

from fsdp_impl import auto_shard


def chunked_loss(head, hidden, targets, chunks):
    """The sum of the tokens' losses. Only one chunk's logits exist at a time."""

    def loss(hidden, targets):
        return F.cross_entropy(head(hidden).float(), targets, reduction="sum")

    pairs = zip(hidden.flatten(0, 1).chunk(chunks), targets.flatten().chunk(chunks), strict=True)
    return sum(checkpoint(loss, *pair, use_reentrant=False) for pair in pairs)


def in_tiles(forward, tiles, hidden):
    """An MLP's output. Only one tile's wide intermediates exist at a time."""
    outputs = [checkpoint(forward, tile, use_reentrant=False) for tile in hidden.chunk(tiles, 1)]
    return torch.cat(outputs, 1)


def ulysses_attention(mesh, module, query, key, value, mask, **options):
    """Ranks swap their tokens for heads, so that each attends over the whole sequence."""

    def swap(tensor, held, wanted):
        spread = DTensor.from_local(tensor, mesh, [Shard(held)])
        return spread.redistribute(mesh, [Shard(wanted)]).to_local()

    inputs = (swap(each, 2, 1) for each in (query, key, value))  # rows, heads, tokens, width
    output, _ = AttentionInterface()["sdpa"](module, *inputs, None, **options)
    return swap(output, 2, 1), None  # rows, tokens, heads, width


def main(rows=2, length=256, vocabulary=50):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, **sizes))
    model.activation_checkpointing_enable(offload=torch.accelerator.is_available())
    for block in model.model.layers:
        block.mlp.forward = partial(in_tiles, block.mlp.forward, 4)
    auto_shard(model, grad_reduction="sum")  # over all ranks, whichever tokens they hold
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))  # 1, 2 or 4 ranks
    AttentionInterface.register("ulysses", partial(ulysses_attention, mesh))
    model.set_attn_implementation("ulysses")

    for step in range(31):
        # All ranks have the same rows. They shift the targets first, and then take their tokens.
        text = (torch.arange(length + 1) + torch.randint(vocabulary, (rows, 1))) % vocabulary
        tokens, targets, positions = (
            each.chunk(mesh.size(), 1)[mesh.get_local_rank()].to(model.device)
            for each in (text[:, :-1], text[:, 1:], torch.arange(length)[None])
        )
        hidden = model.model(tokens, position_ids=positions, use_cache=False).last_hidden_state
        loss = chunked_loss(model.lm_head, hidden, targets, 4) / (rows * length)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach())
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
