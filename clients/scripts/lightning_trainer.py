"""Lightning's Trainer with `ModelParallelStrategy`. Under plain python it starts its own ranks."""

import lightning
import lightning_model as job
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

args, log = job.arguments(), []


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.sharded = job.Model(), False

    def configure_model(self):
        if not self.sharded:
            self.model, self.sharded = job.parallelize(self.model, self.device_mesh), True

    def configure_optimizers(self):
        return job.adamw(self.model)

    def training_step(self, batch):
        loss = self.model(*batch)
        log.append({"step": self.global_step + 1, "loss": loss.item()})
        return loss

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            log.append({"step": self.global_step, "eval_loss": self.model(*batch).item()})


lightning.seed_everything(0)
saver = ModelCheckpoint(
    args.output_dir, "checkpoint-{step}", save_top_k=-1, auto_insert_metric_name=False
)
saver.FILE_EXTENSION = ""
trainer = lightning.Trainer(
    devices=args.data_parallel * args.tensor_parallel,
    strategy=ModelParallelStrategy(
        args.data_parallel, args.tensor_parallel, save_distributed_checkpoint=not args.single_file
    ),
    precision=args.precision,
    max_epochs=job.STEPS // job.SAVE_AT,
    accumulate_grad_batches=job.ACCUMULATION,
    gradient_clip_val=0.5 if args.tensor_parallel == 1 else None,  # torch clips on one mesh only
    callbacks=[saver],
    logger=False,
    enable_progress_bar=False,
)
with trainer.init_module(empty_init=args.meta):
    module = Module()
trainer.fit(module, job.epoch(args), job.epoch(args), ckpt_path=args.resume_from_checkpoint)
trainer.validate(module, job.epoch(args), verbose=False)
job.write_results(args.output_dir, module.model, log)
