"""Training that survives a killed rank, and ends with the same bits as if nothing had happened.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 \\
        examples/survive_restart.py checkpoint --kill-at 12

torchrun starts all ranks again when one dies, and they carry on from the last whole checkpoint.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from fsdp_impl import auto_shard, load_checkpoint, save_checkpoint


def train(checkpoint: Path, steps: int, device: str, kill_at: int | None = None) -> None:
    torch.manual_seed(dist.get_rank())  # for the data; the weights are the first rank's
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Dropout(0.1)) for _ in range(3)]
    model = auto_shard(nn.Sequential(*blocks, nn.Linear(16, 1)).to(device))
    optim = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optim, steps)

    done = 0
    if checkpoint.exists():  # it appears only once it is whole
        extra = load_checkpoint(checkpoint, model, optim)
        done = extra["step"]
        schedule.load_state_dict(extra["schedule"])
        if dist.get_rank() == 0:
            print(f"resumed after step {done}", flush=True)

    for step in range(done + 1, steps + 1):
        if step == kill_at and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        x = torch.randn(32, 16, device=device)  # the checkpoint holds each rank's generators
        loss = nn.functional.mse_loss(model(x), x.mean(1, keepdim=True))
        loss.backward()
        optim.step()
        optim.zero_grad()
        schedule.step()
        if step % 5 == 0 or step == steps:
            extra = {"step": step, "schedule": schedule.state_dict()}
            save_checkpoint(checkpoint, model, optim, extra=extra)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.6f}, saved", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path, help="a folder that all ranks share")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--kill-at", type=int, help="kill a rank at this step of the first attempt")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # torchrun's store outlives a restart, and still holds the addresses of the dead ranks.
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    store, rank, world = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt {attempt}", store)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world)
    train(args.checkpoint, args.steps, device, args.kill_at if attempt == "0" else None)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
