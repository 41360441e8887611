"""Our Trainer gives what the stock one gives under DDP, and refuses the options that it cannot."""

import os

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from fsdp_impl import FSDPError, FSDPModule, auto_shard
from fsdp_impl.harness.bounds import MARGIN
from fsdp_impl.harness.tensors import distance, size_of
from fsdp_impl.integrations.trainer import Seq2SeqTrainer, Trainer
from support import wires
from support.huggingface_models import LARGE, build, tokens, with_lora
from support.huggingface_training import arguments, assert_same_run, train, trainer_for, whole

WORLD = 3
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}
ACCUMULATED = {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 1}
JOBS = {
    "defaults": ("gpt2", EVALUATED),
    # An epoch's last step has fewer microbatches, and every step is clipped.
    "accumulated": ("llama", {**ACCUMULATED, "max_grad_norm": 0.1, "warmup_steps": 1}),
    "means of means": (
        "llama",
        {
            **ACCUMULATED,
            "average_tokens_across_devices": False,
            "accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}},
            "max_grad_norm": 0.0,
            "optim": "sgd",
        },
    ),
    "smoothed and noised": (
        "llama",
        {"label_smoothing_factor": 0.1, "neftune_noise_alpha": 5.0, "optim": "adamw_torch"},
    ),
    # At the usual rate, each step of these adapters multiplies a rounding error by thirty.
    "checkpointed lora": (
        "lora",
        {**ACCUMULATED, **EVALUATED, "gradient_checkpointing": True, "learning_rate": 1e-3},
    ),
    "adagrad": ("llama", {"optim": "adagrad", "debug": "underflow_overflow"}),
    "adafactor": ("llama", {"optim": "adafactor", "warmup_steps": 1}),
    "rmsprop": ("llama", {"optim": "rmsprop", "learning_rate": 1e-4, "eval_on_start": True}),
    "bf16": ("llama", {**ACCUMULATED, **EVALUATED, "bf16": True, "optim": "sgd"}),
}


def model_for(name):
    return with_lora(build("llama")) if name == "lora" else build(name)


def both(folder, name, options):
    runs = []
    for kind in Trainer, hf.Trainer:
        trainer = trainer_for(kind, model_for(name), arguments(folder, **options))
        runs.append(train(trainer))
        wrapped = getattr(trainer.model_wrapped, "_orig_mod", trainer.model_wrapped)
        expected = FSDPModule if kind is Trainer else torch.nn.parallel.DistributedDataParallel
        assert isinstance(wrapped, expected)
    return runs


def predictions(kind, folder):
    options = {"predict_with_generate": True, "generation_max_length": 5, "bf16_full_eval": True}
    args = arguments(folder, hf.Seq2SeqTrainingArguments, per_device_eval_batch_size=2, **options)
    trainer = trainer_for(kind, build("t5", initializer_factor=3.0), args)
    output = trainer.predict(trainer.eval_dataset)
    return output.predictions.tolist(), output.metrics["test_loss"]


def evaluated_and_saved(folder):
    """What a model with running statistics predicts, and what its saved copy does."""
    pixels = tokens(0, 12, 3 * 16 * 16).view(12, 3, 16, 16).cpu() / 9
    images = [{"pixel_values": image, "labels": i % 5} for i, image in enumerate(pixels)]
    args = arguments(folder, max_steps=2, per_device_eval_batch_size=2)
    trainer = trainer_for(Trainer, build("resnet"), args, train_dataset=images, data_collator=None)
    train(trainer)
    predicted = torch.from_numpy(trainer.predict(images).predictions)
    trainer.save_model(folder / "resnet")
    saved = hf.ResNetForImageClassification.from_pretrained(folder / "resnet").cpu()
    return predicted, saved(pixels).logits.detach()


def other_ways_in(folder):
    """The job "defaults", with the model handed over in each other way."""

    def run(model, changes=(), **options):
        args = arguments(folder, **EVALUATED, **dict(changes))
        return train(trainer_for(Trainer, model, args, **options))

    if dist.get_rank() == 0:
        build("gpt2").save_pretrained(folder / "pretrained")
    dist.barrier()
    with torch.device("meta"):
        empty = build("gpt2")
    device = torch.get_default_device().type
    mesh = init_device_mesh(device, (WORLD, 1), mesh_dim_names=("replicate", "shard"))
    return {
        "sharded already": run(auto_shard(build("gpt2"))),
        "meta": run(empty, sharding={"weights": folder / "pretrained"}),
        "replicated": run(build("gpt2"), sharding={"mesh": mesh}),
        "without use_cpu": run(build("gpt2"), {"use_cpu": False}),
    }


def from_model_init(kind, folder):
    return train(trainer_for(kind, None, arguments(folder), model_init=lambda: build("llama")))


REFUSALS = {
    "fsdp": {"fsdp": True},
    "auto_find_batch_size": {"auto_find_batch_size": True},
    "save_on_each_node": {"save_on_each_node": True},
    "use_liger_kernel": {"use_liger_kernel": True},
    "ddp_broadcast_buffers": {"ddp_broadcast_buffers": True},
}


def refusals(folder):
    found, model = {}, build("llama")

    def attempt(words, args=None, given=model, **options):
        with pytest.raises(FSDPError) as caught:
            trainer_for(Trainer, given, args or arguments(folder), **options)
        found[words] = str(caught.value)

    for words, options in REFUSALS.items():
        attempt(words, arguments(folder, **options))
    attempt("built before", optimizers=(torch.optim.SGD(model.parameters()), None))
    attempt("mean over ranks", sharding={"grad_reduction": "sum"})
    attempt("no option polcy", sharding={"polcy": 1})
    mesh = init_device_mesh(torch.get_default_device().type, (WORLD, 1), mesh_dim_names=("a", "b"))
    attempt("Shard over all", sharding={"mesh": mesh["b"]})
    attempt("sharded already", given=auto_shard(build("llama")), sharding={"policy": 1})
    args = arguments(folder)
    os.environ["ACCELERATE_USE_FSDP"] = "true"
    attempt("ACCELERATE_USE_FSDP", args)
    assert not any(isinstance(param, DTensor) for param in model.parameters())
    return found


def train_all(folder):
    wires.use_sizes(LARGE)
    found = {job: both(folder, *JOBS[job]) for job in JOBS}
    found["model_init"] = [from_model_init(kind, folder) for kind in (Trainer, hf.Trainer)]
    found |= {way: [run, found["defaults"][1]] for way, run in other_ways_in(folder).items()}
    found["generate"] = [predictions(kind, folder) for kind in (Seq2SeqTrainer, hf.Seq2SeqTrainer)]
    found["buffers"] = evaluated_and_saved(folder)
    found["refusals"] = refusals(folder)
    return found


@pytest.fixture(scope="module")
def runs(ranks, tmp_path_factory):
    return ranks(WORLD, train_all, tmp_path_factory.mktemp("trainer"), timeout=550)


def ours_and_stock(runs, job):
    return (whole([found[job][which] for found in runs]) for which in (0, 1))


def gradient_error(run, reference):
    pairs = [(run.gradients[name], gradient) for name, gradient in reference.gradients.items()]
    assert len(pairs) == len(run.gradients) > 0
    return sum(distance(*pair) for pair in pairs) / sum(size_of(second) for _, second in pairs)


WAYS_IN = ["model_init", "sharded already", "meta", "replicated", "without use_cpu"]


@pytest.mark.parametrize("job", [*JOBS, *WAYS_IN])
def test_gradients_curves_and_weights_are_the_stock_trainers(runs, job):
    ours, stock = ours_and_stock(runs, job)
    assert gradient_error(ours, stock) < MARGIN * torch.finfo(torch.float32).eps
    assert_same_run(ours, stock)


def test_the_jobs_differ_in_what_they_are_meant_to_test(runs):
    (clipped, _), (means, _) = (ours_and_stock(runs, j) for j in ("accumulated", "means of means"))
    bf16, _ = ours_and_stock(runs, "bf16")
    assert min(clipped.curve("grad_norm")) > 0.1
    norms = [run.curve("grad_norm")[0] for run in (clipped, means, bf16)]
    assert norms[1] != pytest.approx(norms[0], rel=0.01)  # token counts are uneven
    assert norms[2] != pytest.approx(norms[0], rel=1e-5)  # autocast is on


def test_seq2seq_predicts_with_generate(runs):
    for found in runs:
        ours, stock = found["generate"]
        assert ours == stock


def test_the_evaluated_model_is_the_saved_one(runs):
    torch.testing.assert_close(*runs[0]["buffers"])


def test_refusals_name_the_cause_on_every_rank(runs):
    for found in runs:
        assert [words for words, text in found["refusals"].items() if words not in text] == []


@pytest.mark.device_only
@pytest.mark.quick
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_on_a_device(ranks, tmp_path, precision):
    def body():
        wires.use_sizes(LARGE)
        runs, scales = [], []
        for kind in Trainer, hf.Trainer:
            options = {precision: True, "optim": "sgd", "max_steps": 6, **ACCUMULATED}
            trainer = trainer_for(kind, build("llama"), arguments(tmp_path, **options))
            scaler = trainer.accelerator.scaler
            if scaler is not None:  # it overflows at first, and every rank must skip those steps
                scaler.load_state_dict({**scaler.state_dict(), "scale": 2.0**21})
                scaler.set_backoff_factor(2.0**-4)
            runs.append(train(trainer))
            scales.append(scaler and scaler.get_scale())
        return {"job": runs, "scales": scales}

    runs = ranks(2, body)
    ours, stock = ours_and_stock(runs, "job")
    assert_same_run(ours, stock, equal_nan=True)
    [scale] = {scale for found in runs for scale in found["scales"]}
    norms = torch.tensor(stock.curve("grad_norm"))
    assert norms[-1].isfinite()
    assert precision == "bf16" or (scale < 2**21 and not norms[0].isfinite())


@pytest.mark.slow
def test_torch_compile(ranks, tmp_path):
    options = {**ACCUMULATED, **EVALUATED, "torch_compile_backend": "eager"}
    runs = [{"job": pair} for pair in ranks(2, both, tmp_path, "llama", options, timeout=550)]
    assert_same_run(*ours_and_stock(runs, "job"))


def without_torchrun(folder):
    wires.use_sizes(LARGE)
    dist.destroy_process_group()
    for name in "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE":
        del os.environ[name]
    stock, ours = (
        trainer_for(kind, build("llama"), arguments(folder)) for kind in (hf.Trainer, Trainer)
    )
    assert isinstance(ours.model, FSDPModule)
    return {"job": [train(ours), train(stock)]}


@pytest.mark.cpu_only
def test_one_plain_process(ranks, tmp_path):
    assert_same_run(*ours_and_stock(ranks(1, without_torchrun, tmp_path), "job"))
