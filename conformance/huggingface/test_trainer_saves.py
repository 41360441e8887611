"""The Trainer saves when it is told to end, and in the way that a subclass asks for."""

import faulthandler
import json
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers as hf

from fsdp_impl import full_state_dict
from fsdp_impl.integrations.trainer import Trainer
from support.huggingface_models import build
from support.huggingface_training import arguments, train, trainer_for
from support.state import assert_same


class Signals(hf.TrainerCallback):
    """Signals the second rank and its workers, at one event of one step."""

    def __init__(self, event, step, number=signal.SIGTERM):
        def send(args, state, control, **_):
            if state.global_step == step and dist.get_rank() == 1:
                for pid in (*(each.pid for each in multiprocessing.active_children()), os.getpid()):
                    os.kill(pid, number)

        setattr(self, event, send)


def trainer_in(folder, *callbacks, kind=Trainer, **changes):
    return trainer_for(kind, build("gpt2"), arguments(folder, **changes), callbacks=[*callbacks])


def checkpoints_in(folder):
    return sorted(path.name for path in folder.glob("*"))


def a_signal_saves_and_exits_and_the_run_resumes_bit_for_bit(folder):
    faulthandler.unregister(signal.SIGUSR1)  # by which the harness asks for a rank's stack
    on_cpu = torch.get_default_device().type == "cpu"
    options = {"dataloader_num_workers": 2 * on_cpu, "eval_strategy": "steps", "eval_steps": 2}
    train(calm := trainer_in(folder / "calm", **options))
    for event, step, number in [
        ("on_step_begin", 2, signal.SIGTERM),
        ("on_step_end", 2, signal.SIGUSR1),  # an evaluation comes next
    ]:
        evaluations = []
        trainer = trainer_in(folder / event, Signals(event, step, number), **options)
        trainer.compute_metrics = lambda _, seen=evaluations: seen.append(1) or {}
        with pytest.raises(SystemExit) as exited:
            train(trainer)
        assert exited.value.code == 128 + number and signal.getsignal(number) is signal.SIG_DFL
        saved, evaluated = (3, 1) if event == "on_step_begin" else (2, 0)
        assert checkpoints_in(folder / event) == [f"checkpoint-{saved}"]
        assert len(evaluations) == evaluated
        train(resumed := trainer_in(folder / event, **options), True)
        assert_same(full_state_dict(resumed.model), full_state_dict(calm.model))


def the_scripts_own_handler_runs_after_the_save(folder):
    seen = []
    signal.signal(signal.SIGTERM, handler := lambda *_: seen.append(checkpoints_in(folder)))
    train(trainer := trainer_in(folder, Signals("on_step_begin", 1)))
    assert seen == [["checkpoint-2"]] and trainer.state.global_step == 4
    assert signal.signal(signal.SIGTERM, signal.SIG_DFL) is handler


def sigusr1_is_left_to_a_script_that_uses_it(folder):
    with tempfile.TemporaryFile() as stacks:
        faulthandler.register(signal.SIGUSR1, stacks)
        train(trainer_in(folder, Signals("on_step_begin", 1, signal.SIGUSR1)))
        assert bool(stacks.tell()) == (dist.get_rank() == 1) and not checkpoints_in(folder)
        faulthandler.unregister(signal.SIGUSR1)


def with_enable_jit_checkpoint_train_returns(folder):
    train(trainer := trainer_in(folder, Signals("on_step_begin", 1), enable_jit_checkpoint=True))
    assert checkpoints_in(folder) == ["checkpoint-2"] and trainer.state.global_step == 2
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


class OwnLayout(hf.Trainer):
    """As sentence-transformers' trainer, it has the model write itself into a folder of its own."""

    def _save(self, output_dir=None, state_dict=None):
        if self.args.should_save:
            self.model.save_pretrained(Path(output_dir, "inner"))
            Path(output_dir, "modules.json").write_text(json.dumps(["inner"]))


def a_subclass_saves_in_its_own_way(folder):
    class Adding(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            if self.args.should_save:
                Path(output_dir, "modules.json").write_text(json.dumps(["."]))

    kinds = [type("T", order, {}) for order in [(OwnLayout, Trainer), (Trainer, OwnLayout)]]
    for number, kind in enumerate([*kinds, Adding]):
        output = folder / str(number)
        best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
        best |= {"metric_for_best_model": "earliness", "save_strategy": "steps", "save_steps": 2}
        trainer, scores = trainer_in(output, kind=kind, **best), iter([2, 1])
        trainer.compute_metrics = lambda _, scores=scores: {"earliness": next(scores)}
        train(trainer)
        trainer.save_model(output / "final")
        for saved in (output / "final", output / "checkpoint-2"):
            [inner] = json.loads((saved / "modules.json").read_text())
            loaded = hf.AutoModelForCausalLM.from_pretrained(saved / inner)
            assert_same(loaded.state_dict(), full_state_dict(trainer.model))


@pytest.mark.parametrize(
    "checks",
    [
        [a_signal_saves_and_exits_and_the_run_resumes_bit_for_bit],
        [
            the_scripts_own_handler_runs_after_the_save,
            sigusr1_is_left_to_a_script_that_uses_it,
            with_enable_jit_checkpoint_train_returns,
        ],
        [a_subclass_saves_in_its_own_way],
    ],
    ids=["signal", "other handlers", "subclass"],
)
def test_on_two_ranks(ranks, tmp_path, checks):
    ranks(2, lambda: [check(tmp_path / check.__name__) for check in checks])
