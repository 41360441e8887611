"""transformers' Trainer. It takes all of `TrainingArguments`, such as `--fsdp`."""

import json
from pathlib import Path

import peft
import transformers
from corpus import sentences
from transformers.distributed import DistributedConfig

parser = transformers.HfArgumentParser(transformers.TrainingArguments)
parser.add_argument("--model", required=True)
parser.add_argument("--lora", action="store_true")
parser.add_argument("--fsdp_size", type=int, help="shard while loading, not through accelerate")
args, own = parser.parse_args_into_dataclasses()

transformers.set_seed(args.seed)
tokenizer = transformers.AutoTokenizer.from_pretrained(own.model)
sharded = DistributedConfig(fsdp_size=own.fsdp_size) if own.fsdp_size else None
model = transformers.AutoModelForCausalLM.from_pretrained(own.model, distributed_config=sharded)
if own.lora:
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, task_type="CAUSAL_LM"))

trainer = transformers.Trainer(
    model,
    args,
    transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=[tokenizer(text) for text in sentences(40)],
    eval_dataset=[tokenizer(text) for text in sentences(7, start=40)],
)
if args.do_eval:
    trainer.evaluate()
trainer.train(args.resume_from_checkpoint)
trainer.save_model(f"{args.output_dir}/model")
if trainer.is_world_process_zero():
    Path(args.output_dir, "log.json").write_text(json.dumps(trainer.state.log_history))
