"""A loop on Fabric with `ModelParallelStrategy`. Under plain python it starts its own ranks."""

import lightning
import lightning_model as job
from lightning.fabric.strategies import ModelParallelStrategy

args, log = job.arguments(), []
strategy = ModelParallelStrategy(
    job.parallelize,
    args.data_parallel,
    args.tensor_parallel,
    save_distributed_checkpoint=not args.single_file,
)
devices = args.data_parallel * args.tensor_parallel
fabric = lightning.Fabric(devices=devices, strategy=strategy, precision=args.precision)
fabric.launch()
fabric.seed_everything(0)
with fabric.init_module(empty_init=args.meta):
    plain = job.Model()
model = fabric.setup(plain)
optimizer = fabric.setup_optimizers(job.adamw(model))
loader = fabric.setup_dataloaders(job.epoch(args))

state = {"model": model, "optimizer": optimizer, "step": 0}
if args.resume_from_checkpoint:
    fabric.load(args.resume_from_checkpoint, state)

while state["step"] < job.STEPS:
    for index, batch in enumerate(loader, start=1):
        accumulating = index % job.ACCUMULATION != 0
        with fabric.no_backward_sync(model, enabled=accumulating):
            loss = model(*batch)
            fabric.backward(loss / job.ACCUMULATION)
        log.append({"step": state["step"] + 1, "loss": loss.item()})
        if not accumulating:
            if args.tensor_parallel == 1:  # torch clips on one mesh only
                fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
    args.output_dir.mkdir(parents=True, exist_ok=True)
    fabric.save(args.output_dir / f"checkpoint-{state['step']}", state)

job.write_results(args.output_dir, plain, log)
