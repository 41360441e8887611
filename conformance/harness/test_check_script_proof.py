"""`check --script` catches wrong programs on FSDP2 and planted faults, and passes the examples."""

import textwrap
from pathlib import Path

import pytest

from fsdp_impl.harness.cases.catalogue import all_cases
from support.planted import FAULTS, WEIGHT
from support.scripts import assert_all_hold, judge, told, verdicts, write

pytestmark = [pytest.mark.slow, pytest.mark.cpu_only]

EXAMPLES = Path(__file__).parents[2] / "examples"

# By the name of a scoreboard case: what is said of FSDP2, and the case as a script.
WRONG_ON_FSDP2 = {
    "hook_on_a_parameter": (
        "step 1: gradient a.0.weight",
        """
        model = shard(Net())
        model.a[0].weight.register_hook(lambda gradient: gradient.clamp(-0.001, 0.001))
        train(model)
        """,
    ),
    "backward_into_some_parameters": (
        "the gradient is missing",
        """
        model = shard(Net())
        optimizer, chosen = sgd(model), list(model.b.parameters())
        for step in range(9):
            loss_of(model, step).backward(inputs=chosen)
            optimizer.step()
            optimizer.zero_grad()
        """,
    ),
    "zero_grad_discards_unsynced_gradients": (
        "step 2: gradient",
        """
        def drop_a_batch(step):
            model.set_requires_gradient_sync(False)
            loss_of(model, 50).backward()
            model.zero_grad()
            model.set_requires_gradient_sync(True)

        train(model := shard(Net()), after_step=drop_a_batch)
        """,
    ),
    "optimizer_steps_while_sync_is_off": (
        "the gradient is missing",
        """
        model = shard(Net())
        model.set_requires_gradient_sync(False)
        train(model)
        """,
    ),
    "ranks_run_units_in_other_orders": (
        "step 1: output model(...) in call 1 on rank 0",
        """
        class Swapping(Net):
            def forward(self, x):
                return self.head(self.a(self.b(x)) if rank else self.b(self.a(x)))

        train(shard(Swapping()))
        """,
    ),
    "forward_clamps_its_weight_through_data": (
        "step 1: optimizer state",
        """
        class Clamped(nn.Linear):
            def forward(self, x):
                self.weight.data.clamp_(-0.1, 0.1)
                return super().forward(x)

        model = Net()
        model.a[0] = Clamped(5, 7)
        train(shard(model))
        """,
    ),
    "data_of_a_parameter_is_replaced": (
        "step 2: ",
        """
        def halve(step):
            model.a[0].weight.data = model.a[0].weight.data / 2

        train(model := shard(Net()), after_step=halve)
        """,
    ),
    "zero_rows_of_a_gradient": (
        "step 1: gradient a.0.weight",
        "train(model := shard(Net()), before_step=lambda _: model.a[0].weight.grad[:2].zero_())",
    ),
    "initialised_after_sharding": (
        "Equal shards after initialisation",
        """
        model = shard(Net(8))
        nn.init.normal_(model.a[0].weight)
        train(model)
        """,
    ),
    "each_rank_has_its_own_seed": (
        "after sharding: weight a.0.weight",
        "torch.manual_seed(rank); train(shard(Net()))",
    ),
    "tie_made_after_sharding": (
        "step 2: output",
        """
        model = shard(Net())
        model.b[0].weight = model.a[0].weight
        train(model)
        """,
    ),
    "layer_caches_until_the_version_moves": (
        "step 2: output",
        """
        class Caching(nn.Linear):
            seen = None

            def forward(self, x):
                if self.seen != self.weight._version:
                    self.seen, self.size = self.weight._version, self.weight.detach().norm()
                return super().forward(x) / self.size

        model = Net()
        model.a[0] = Caching(5, 7)
        train(shard(model))
        """,
    ),
    "optimizer_built_before_sharding": (
        "build the optimizer after sharding",
        "model = Net(); optimizer = sgd(model); train(shard(model), optimizer)",
    ),
    "adapter_added_after_sharding": (
        "were not reduced",
        """
        model = shard(Net())
        model.b.append(nn.Linear(5, 5))
        train(model)
        """,
    ),
}


@pytest.mark.parametrize("name", WRONG_ON_FSDP2)
def test_fsdp2_is_caught_and_this_engine_holds_or_refuses(tmp_path, name):
    [case] = [case for case in all_cases() if case.name == name]
    words, body = WRONG_ON_FSDP2[name]
    script = write(tmp_path, body)
    theirs = judge(script, engine="fsdp2", steps=2)
    assert theirs.results[0].verdict == "differs" and words in told(theirs), told(theirs)
    ours = judge(script, steps=2)
    if case.refused:
        assert ours.verdict == "crashed" and "raised FSDPError" in told(ours), told(ours)
    else:
        assert ours.verdict == "holds" and " will change" in ours.switch, told(ours)


# A script that trains a job as `check` does. On the reference, the engine has no fault.
PLANTING = """
    import dataclasses, sys
    import torch, torch.distributed as dist
    from torch.distributed import fsdp
    from fsdp_impl.harness.adapters import Fsdp2Adapter
    from fsdp_impl.harness.checking.recording import schedule
    from fsdp_impl.harness.engines import DDP, FSDP2
    from fsdp_impl.harness.training import planning, trainer
    from support import sample_jobs
    from support.planted import FAULTS

    class AsTheRunMeansIt(Fsdp2Adapter):
        torchs_fully_shard = staticmethod(fsdp.fully_shard)

    FSDP2._adapter = AsTheRunMeansIt()
    fault = FAULTS[sys.argv[1]]
    job, engine, world = fault.options["job"], fault.engine, fault.options["world"]
    if issubclass(engine, DDP):  # the same fault, in FSDP2
        DDP.shard, DDP._adapter, DDP._undo = FSDP2.shard, FSDP2._adapter, []
        DDP._forward = lambda self, batch: job.loss(self.model, batch)
    if job is sample_jobs.routed:  # FSDP2 cannot run it, so another job gets an unused layer
        spare = lambda model: model.add_module("spare", torch.nn.Linear(2, 2)) or model
        job = dataclasses.replace(sample_jobs.tied, model=lambda: spare(sample_jobs.Tied()))
    dist.init_process_group("gloo")
    config = trainer.RunConfig(
        (world,) if world else (2, 2), fault.options.get("precision", "fp32"), engine.reductions[-1]
    )
    if not hasattr(fsdp.fully_shard(torch.nn.Linear(4, 4)).weight, "to_local"):
        engine = FSDP2
    running = trainer.JobTrainer(job, engine, config)
    for step in schedule(config.world, 9):
        running.backward(step)
        if step.max_norm:
            running.engine.clip(step.max_norm)
        running.engine.step()
"""
SAID = {
    "Doubled": (f"step 1: gradient {WEIGHT}", "a constant factor of 2", "a sum where a mean"),
    "OffByAHundredthOfAPercent": (
        f"step 1: gradient {WEIGHT} differs by 1.0e-04",
        "constant factor",
    ),
    "OneShardZeroed": (f"step 1: gradient {WEIGHT}", "only the shard of rank 1", "rows 9 to 16"),
    "ReadBeforeWritten": (f"step 1: gradient {WEIGHT}", "NaN"),
    "GradientDropped": (f"step 1: gradient {WEIGHT}", "the gradient is missing"),
    "GradientOnOneRank": (f"step 1: gradient {WEIGHT}", "exists only on rank 0"),
    "MeanForSum": ("step 1: gradient", "a mean where a sum was asked for"),
    "ReplicasNotReduced": ("step 1: gradient", "were not reduced"),
    "ShardOffByOneRow": (f"after sharding: weight {WEIGHT}", "shard of rank 1 is off by one row"),
    "PaddingInTheNorm": ("step 3: clipped gradient", "a constant factor"),
    "StaleWeights": ("step 2: starting weight",),
    "MicrobatchLost": ("step 2: ",),
    "GradientLeftOver": ("step 2: gradient", "the last step's gradient is still in it"),
    "SummedInBfloat16": ("step 1: gradient", "added in bfloat16"),
    "Untied": ("step 1: gradient", "a tie came apart", "A tie came apart"),
    "OptimizerStateLost": ("step 2: optimizer state",),
    "LaterSumsSpoiled": (f"step 2: gradient {WEIGHT}", "only the shard of rank 1", "factor of 0.5"),
    "UpdateLost": (f"step 2: starting weight {WEIGHT}",),
    "WeightDecayForgotten": ("step 1: weight embed.weight differs by 1.0e-05",),
    "StatisticsFrozen": ("step 1: buffer 0.1.running_mean on rank 0",),
    "ZerosForUnused": ("zeros where one process has None",),
    "Aborts": ("rank 1 died (Abort", "in spoil_gradient"),
    "Hangs": ("No rank made progress", "rank 1 stalled in", "in barrier"),
}
# No script is made to resume.
NOT_APPLICABLE = {"ResumesWithoutOptimizer"}


@pytest.mark.parametrize("name", [name for name in FAULTS if name not in NOT_APPLICABLE])
def test_a_planted_fault_is_caught_and_placed(tmp_path, name):
    (script := tmp_path / "planting.py").write_text(textwrap.dedent(PLANTING))
    options = FAULTS[name].options
    steps = options["steps"] + (name == "UpdateLost")  # it is undone after the step
    world, timeout = options["world"] or 4, options.get("timeout")
    report = judge(script, name, engine="fsdp2", world=world, steps=steps, timeout=timeout)
    assert report.results[0].comparison == "against the reference" and report.results[0].failed
    assert [words for words in SAID[name] if words not in told(report)] == [], told(report)


def test_the_first_example():
    assert_all_hold(judge(EXAMPLES / "train.py", world=3))


def test_the_example_that_saves(tmp_path):
    report = judge(EXAMPLES / "survive_restart.py", tmp_path / "checkpoint", steps=6)
    assert verdicts(report)["against the reference"] == report.verdict == "holds", told(report)
    assert list(tmp_path.iterdir()) == []


def test_the_example_with_all_gather_hooks():
    report = judge(EXAMPLES / "int8_all_gather.py")
    assert verdicts(report)["against the reference"] == report.verdict == "holds", told(report)


def test_the_example_that_loads_weights(tmp_path):
    tokenizers, transformers = map(pytest.importorskip, ["tokenizers", "transformers"])
    from support.huggingface_models import build

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    build("llama", tie_word_embeddings=True).save_pretrained(tmp_path)
    (text := tmp_path / "text").write_text("a b c c b b a " * 50)
    assert_all_hold(judge(EXAMPLES / "finetune.py", tmp_path, text, tmp_path / "out", 50))
