"""`trl_trainer.py sft|dpo|grpo`, with all options of that trainer's config."""

import json
import sys
from pathlib import Path

import peft
import transformers
import trl
from corpus import sentences, sums
from datasets import Dataset

method = sys.argv[1].upper()
parser = transformers.HfArgumentParser(getattr(trl, f"{method}Config"))
parser.add_argument("--model", required=True)
parser.add_argument("--lora", action="store_true")
parser.add_argument("--base", choices=["first", "last"], help="fsdp_impl's Trainer as a base")
args, own = parser.parse_args_into_dataclasses(sys.argv[2:])


def letters(completions, **_):
    return [len(completion) / 10 for completion in completions]


rows = {
    "SFT": [{"text": text} for text in sentences(40)],
    "DPO": sums(40),
    "GRPO": [{"prompt": row["prompt"]} for row in sums(40)],
}[method]
data = Dataset.from_list(rows)
if getattr(args, "precompute_ref_log_probs", False):  # the ranks share the result through a file
    with args.main_process_first(local=False):
        if args.process_index == 0:
            data.save_to_disk(f"{args.output_dir}/data")
    data = Dataset.load_from_disk(f"{args.output_dir}/data")
kind = getattr(trl, f"{method}Trainer")
if own.base:
    from fsdp_impl.integrations.trainer import Trainer

    kind = type("Sharded", (Trainer, kind) if own.base == "first" else (kind, Trainer), {})

transformers.set_seed(args.seed)
trainer = kind(
    own.model,
    args=args,
    train_dataset=data,
    eval_dataset=data.select(range(8)),
    peft_config=peft.LoraConfig(r=3, task_type="CAUSAL_LM") if own.lora else None,
    **({"reward_funcs": letters} if method == "GRPO" else {}),
)
trainer.train(args.resume_from_checkpoint)
trainer.save_model(f"{args.output_dir}/model")
if trainer.is_world_process_zero():
    Path(args.output_dir, "log.json").write_text(json.dumps(trainer.state.log_history))
