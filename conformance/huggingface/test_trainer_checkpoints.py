"""The Trainer saves, rotates, resumes on any number of ranks, and goes back to its best model."""

import shutil
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.checkpoint import FileSystemReader

from fsdp_impl import FSDPError, full_state_dict
from fsdp_impl.integrations.trainer import Trainer
from support import wires
from support.huggingface_models import LARGE, build, with_lora
from support.huggingface_training import arguments, assert_same_run, train, trainer_for, whole
from support.state import refusal

MODELS = {
    "dropout": lambda: build("gpt2"),
    # Its files have other names than its parameters.
    "mixtral": lambda: build("mixtral", output_router_logits=False),
    "lora": lambda: with_lora(build("llama")),
    "llama": lambda: build("llama"),
}
RESUMED = ["dropout", "mixtral", "lora"]
# The loss falls, so the first model stays the best, and has to be loaded at the end.
KEEP_BEST = {
    "load_best_model_at_end": True,
    "eval_strategy": "steps",
    "eval_steps": 1,
    "save_steps": 1,
    "save_total_limit": 2,
    "greater_is_better": True,
    "metric_for_best_model": "earliness",
}
BEST = {"mixtral": {}, "lora": {}, "llama": {"save_only_model": True}}


def saving(kind, name, folder, metrics=None, **changes):
    """Six examples a step, on any number of ranks."""
    usual = {"per_device_train_batch_size": 6 // dist.get_world_size(), "save_steps": 2}
    args = arguments(folder, save_strategy="steps", **{**usual, **changes})
    return trainer_for(kind, MODELS[name](), args, compute_metrics=metrics)


def earliness():
    scores = iter(range(0, -99, -1))
    return lambda _: {"earliness": next(scores)}


def warned(trainer, resume):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = train(trainer, resume)
    return run, "\n".join(str(warning.message) for warning in caught)


def refused(trainer, resume):
    with pytest.raises(FSDPError) as caught:
        trainer.train(resume)
    return str(caught.value)


def damaged_copy(source, target, damage):
    if dist.get_rank() == 0:
        shutil.copytree(source, target)
        damage(target)
    dist.barrier()
    return target


def cut(file):
    file.write_bytes(file.read_bytes()[:100])


def on_two_ranks(folder):
    wires.use_sizes(LARGE)
    found = {}
    for name in RESUMED:
        found[name] = train(saving(Trainer, name, folder / name))
        again = saving(Trainer, name, folder / "scratch")
        found[name, "resumed"] = train(again, folder / name / "checkpoint-2")
    found["stock"] = train(saving(hf.Trainer, "llama", folder / "stock"))

    for name, options in BEST.items():
        trainer = saving(
            Trainer, name, folder / f"best {name}", earliness(), **KEEP_BEST, **options
        )
        found[name, "best"] = train(trainer), trainer.evaluate()["eval_loss"]
        trainer.save_model(folder / f"final {name}")

    def resuming(output, **changes):
        return saving(Trainer, "dropout", output, **changes)

    killed = damaged_copy(
        folder / "dropout", folder / "killed", lambda f: cut(f / "checkpoint-4/trainer_state.json")
    )
    found["killed"], found["killed", "said"] = warned(resuming(killed), True)
    corrupt = damaged_copy(
        folder / "dropout/checkpoint-2", folder / "corrupt", lambda f: cut(max(f.rglob("*.distcp")))
    )
    trainer = resuming(folder / "empty")
    adapted = saving(Trainer, "lora", folder / "scratch")
    alone = adapted.save_model if dist.get_rank() == 0 else lambda: full_state_dict(adapted.model)
    found["refusals"] = {
        "no whole checkpoint": refused(trainer, True),
        "not a Trainer's checkpoint": refused(trainer, str(folder / "nowhere")),
        ".distcp": refused(trainer, str(corrupt)),
        "rank 0: waits to call save_adapters": refusal(alone),
    }
    smaller = resuming(folder / "scratch", per_device_train_batch_size=1, max_steps=3)
    weights_only = saving(Trainer, "llama", folder / "scratch", max_steps=2)
    found["warnings"] = {
        "6 examples a step": warned(smaller, folder / "dropout/checkpoint-2")[1],
        "only weights": warned(weights_only, folder / "best llama/checkpoint-1")[1],
    }
    return found


def on_three_ranks(folder):
    wires.use_sizes(LARGE)
    sources = {"mixtral": "mixtral", "lora": "lora", "llama": "stock"}
    return {
        source: train(saving(Trainer, name, folder / "scratch"), folder / source / "checkpoint-2")
        for name, source in sources.items()
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def runs(ranks, folder):
    return ranks(2, on_two_ranks, folder)


@pytest.fixture(scope="module")
def on_three(ranks, runs, folder):
    return ranks(3, on_three_ranks, folder)


def run_of(runs, key):
    return whole([found[key] for found in runs])


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def reloaded(name, folder):
    if name == "lora":
        return peft.PeftModel.from_pretrained(build("llama"), folder)
    return hf.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("name", RESUMED)
def test_resuming_continues_bit_for_bit(runs, name):
    assert_same_run(run_of(runs, (name, "resumed")), run_of(runs, name), rtol=0, atol=0)


@pytest.mark.parametrize("source", ["mixtral", "lora", "stock"])
def test_resuming_on_another_number_of_ranks(runs, on_three, source):
    assert_same_run(run_of(on_three, source), run_of(runs, source))


@pytest.mark.parametrize("name", RESUMED)
def test_from_pretrained_loads_a_checkpoint(runs, folder, name):
    loaded = dict(reloaded(name, folder / name / "checkpoint-4").named_parameters())
    expected = run_of(runs, name).weights
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0, check_device=False)


def test_a_checkpoint_of_adapters_leaves_out_the_frozen_weights(runs, folder):
    reader = FileSystemReader(folder / "lora/checkpoint-2/sharded_state")
    stored = " ".join(reader.read_metadata().state_dict_metadata)
    assert "lora_A" in stored
    assert "base_layer" not in stored


@pytest.mark.parametrize("name", BEST)
def test_the_best_model_outlives_rotation_and_is_loaded_at_the_end(runs, folder, name):
    assert names_in(folder / f"best {name}") == ["checkpoint-1", "checkpoint-4"]
    run, final_loss = runs[0][name, "best"]
    assert final_loss == run.curve("eval_loss")[0] != run.curve("eval_loss")[3]
    best, final = folder / f"best {name}/checkpoint-1", folder / f"final {name}"
    states = [reloaded(name, each).state_dict() for each in (best, final)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_save_that_was_cut_short_is_passed_over_and_then_made_again(runs, folder):
    assert_same_run(run_of(runs, "killed"), run_of(runs, "dropout"), rtol=0, atol=0)
    assert "checkpoint-4, whose saving was cut short" in runs[0]["killed", "said"]
    state = hf.TrainerState.load_from_json(folder / "killed/checkpoint-4/trainer_state.json")
    assert state.global_step == 4


@pytest.mark.parametrize("kind", ["refusals", "warnings"])
def test_what_cannot_be_resumed_as_it_was_says_so(runs, kind):
    for found in runs:
        assert [words for words, text in found[kind].items() if words not in text] == []
