"""LoRA on the 4-bit bases of bitsandbytes and torchao, against one process."""

import gc
import itertools
import weakref
from functools import partial

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as torch_state
from torch.distributed.tensor import Shard
from torchao import float8
from torchao import quantization as ao
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.quantized_training import int8_weight_only_quantized_training
from torchao.quantization import to_nf4

import fsdp_impl
from fsdp_impl import FSDPError, MixedPrecision, auto_shard
from fsdp_impl.boxes import same_bits
from fsdp_impl.harness.records import piece_of
from fsdp_impl.integrations.trainer import Trainer
from fsdp_impl.pretrained.export import export_checkpoint
from support import huggingface_training as training
from support import wires
from support.checks import Checks
from support.engine import each_path, whole
from support.huggingface_models import LARGE, logits, tokens
from support.quantised_models import (
    bnb_base,
    bnb_lora,
    loss_on,
    nf4_lora,
    pretrained,
    without_repacking,
)

pytestmark = pytest.mark.cpu_only

BASES = {
    "nf4, twice": lambda seed=0: bnb_lora(seed, quant_type="nf4", use_double_quant=True),
    "stored as bf16": lambda seed=0: bnb_lora(seed, quant_type="fp4", quant_storage="bfloat16"),
    "torchao": nf4_lora,
}
checks = Checks()


def trained(model):
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


def assert_trains_alike(model, plain, steps=2):
    """The twins take the same step, so that rounding in the order of a sum does not grow."""
    world = dist.get_world_size()
    optimizers = [torch.optim.SGD(trained(each).values(), lr=0.05) for each in (model, plain)]
    for step in range(steps):
        loss_on(model, step * world + dist.get_rank()).backward()
        for rank in range(world):
            loss_on(plain, step * world + rank).backward()
        for ours, theirs in zip(trained(model).values(), trained(plain).values(), strict=True):
            expected, theirs.grad = theirs.grad / world, whole(ours.grad)
            assert (theirs.grad - expected).norm() < 1e-6 * expected.norm()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def generated(model):
    return model.eval().generate(input_ids=tokens(dist.get_rank(), 2, 4), max_new_tokens=3)


def packed_bytes(model):
    weights = [p for name, p in model.named_parameters() if name.endswith("base_layer.weight")]
    weights = [getattr(weight, "_local_tensor", weight) for weight in weights]
    return sum(getattr(w, "quantized_data", w).untyped_storage().nbytes() for w in weights)


@checks
def every_base_is_shared_out_trains_and_generates(mesh):
    wires.use_sizes(LARGE)
    for make in BASES.values():
        # Only the first rank has the right base, scales included.
        model, plain = auto_shard(make(dist.get_rank()), mesh=mesh), without_repacking(make())
        assert packed_bytes(model) < 1.05 * packed_bytes(plain) / mesh.size(-1)
        assert torch.equal(logits(model), logits(plain))
        assert_trains_alike(model, plain)
        assert torch.equal(generated(model), generated(plain))
        with fsdp_impl.unsharded(model):
            assert torch.equal(generated(model), generated(plain))
        assert_trains_alike(model.train(), plain.train(), steps=1)


@checks
def activations_are_checkpointed_and_shards_offloaded(mesh):
    wires.use_sizes(LARGE)
    for make in (BASES["nf4, twice"], nf4_lora):
        for reentrant in (True, False):
            model, plain = make(), make()
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            auto_shard(model, mesh=mesh, offload_policy=fsdp_impl.CPUOffloadPolicy())
            assert_trains_alike(model, plain)


@checks
def a_policy_casts_no_packed_weight(mesh):
    def make():
        return bnb_lora(quant_storage="float32", compute_dtype="bfloat16", dtype=torch.bfloat16)

    model = auto_shard(make(), mesh=mesh, mp_policy=MixedPrecision(torch.bfloat16))
    plain = make()
    for param in plain.parameters():
        if type(param) is nn.Parameter:
            param.data = param.data.bfloat16()
    assert torch.equal(logits(model), logits(plain))


@checks
def biases_are_converted_as_bitsandbytes_converts_them(mesh):
    model, plain = (bnb_lora(compute_dtype="bfloat16") for _ in range(2))
    assert_trains_alike(auto_shard(model, mesh=mesh), plain, steps=1)


@checks
def dora_finds_the_weights_quantised(mesh):
    model, plain = (bnb_lora(lora={"use_dora": True}) for _ in range(2))
    assert_trains_alike(auto_shard(model, mesh=mesh), plain)


@checks
def a_forward_lets_go_of_the_packed_weights(mesh):
    wires.use_sizes(LARGE)
    for make in (bnb_lora, nf4_lora):
        for checkpointing in (False, True):
            model, gathered = make(), []
            if checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": False})

            def note(layer, _, gathered=gathered):
                packed = getattr(layer.weight, "quantized_data", layer.weight)
                gathered.append(weakref.ref(packed.untyped_storage()))

            for name, layer in model.named_modules():
                if name.endswith("base_layer"):
                    layer.register_forward_pre_hook(note)
            loss = loss_on(auto_shard(model, mesh=mesh, reshard_after_forward=True), 0)
            gc.collect()
            assert len(gathered) == 14 and not any(each() for each in gathered)
            loss.backward(retain_graph=True)
            loss.backward()
            gc.collect()
            assert not any(each() for each in gathered)


@checks
def layers_are_taken_before_quantising_or_after_repacking(mesh):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(*(bnb.nn.Linear4bit(64, 64) for _ in range(2)))

    x = torch.ones(2, 64)
    assert torch.equal(auto_shard(make(), mesh=mesh)(x), make().to("cpu")(x))
    model, plain = make().to("cpu"), make().to("cpu")
    for layer in (*model, *plain):  # what a forward in eval mode does on some CPUs
        weight, layer.support_avx512bf16_for_cpu = layer.weight, True
        weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight, weight.quant_state)
    plain.state_dict()  # which undoes the repacking
    assert torch.equal(auto_shard(model, mesh=mesh).eval()(x), plain(x))
    with torch.device("meta"), pytest.raises(FSDPError, match="has no scales"):
        auto_shard(make(), mesh=mesh)


@checks
def a_cast_of_the_packed_weights_is_refused(mesh):
    model = auto_shard(bnb_lora(quant_storage="bfloat16"), mesh=mesh)
    nn.Module.float(model)
    with pytest.raises(FSDPError, match="holds packed 4-bit values"):
        logits(model)


@checks
def nf4_of_any_shape_keeps_its_bits(mesh):
    def make(rows, columns, blocks):
        torch.manual_seed(0)
        layer = nn.Linear(columns, rows)
        layer.weight = nn.Parameter(to_nf4(layer.weight, *blocks), requires_grad=False)
        return layer

    shapes = [(768, 128, (64, 256)), (256, 64, (64, 256)), (1, 128, (16, 4)), (32, 24, (64, 4))]
    for _ in each_path():
        for shape in [*shapes, (64, 7, (16, 4))]:
            model, plain = auto_shard(make(*shape), mesh=mesh), make(*shape)
            x = torch.randn(2, shape[1])
            assert torch.equal(model(x), plain(x)), shape
            state = fsdp_impl.full_state_dict(model)["weight"]
            for name in state.__tensor_flatten__()[0]:
                assert torch.equal(getattr(state, name), getattr(plain.weight, name)), shape


@checks
def whole_state_goes_in_and_out(mesh):
    for make in BASES.values():
        plain, model = make(), auto_shard(make(1), mesh=mesh)
        fsdp_impl.load_full_state_dict(model, None if dist.get_rank() else plain.state_dict())
        assert torch.equal(logits(model), logits(plain))
        state, other = fsdp_impl.full_state_dict(model), auto_shard(make(2), mesh=mesh)
        assert list(state) == list(plain.state_dict())
        other.load_state_dict(state)
        assert torch.equal(logits(other), logits(plain))


@checks
def nf4_quantises_what_is_loaded_as_one_process_does(mesh):
    plain = nf4_lora()
    state = plain.state_dict()
    state.update({n: p for n, p in pretrained_under_lora().items() if n in state})
    for load in (fsdp_impl.load_full_state_dict, nn.Module.load_state_dict):
        load(model := auto_shard(nf4_lora(1), mesh=mesh), state)
        assert torch.equal(logits(model), logits(plain))


@checks
def streamed_weights_are_dequantised_and_merged_with_no_second_rounding(mesh):
    for make in (BASES["nf4, twice"], BASES["stored as bf16"], nf4_lora):
        plain = make()
        found = dict(fsdp_impl.stream_weights(auto_shard(make(), mesh=mesh), merge_adapters=True))
        (served := pretrained(3)).load_state_dict(found)
        torch.testing.assert_close(logits(served), logits(plain), rtol=1e-4, atol=1e-4)
        found = dict(fsdp_impl.stream_weights(auto_shard(make(), mesh=mesh)))
        served.load_state_dict({name: t for name, t in found.items() if "lora_" not in name})
        with plain.disable_adapter():
            torch.testing.assert_close(logits(served), logits(plain), rtol=1e-4, atol=1e-4)


FORMATS = [
    ao.Int8WeightOnlyConfig(),
    ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()),
    ao.Int8DynamicActivationInt8WeightConfig(),
    ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(8), ao.MappingType.ASYMMETRIC),
    ao.Float8WeightOnlyConfig(),
    int8_weight_only_quantized_training(),
]


def quantised_layers(config, seed=0):
    """On three ranks, the shards are uneven, one has a single row, and one has none."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 7), nn.Linear(7, 8), nn.Linear(8, 2))
    if config is not None:
        ao.quantize_(model, config, lambda m, _: getattr(m, "in_features", 1) % 8 == 0)
    return model


def assert_same_codes(state, plain):
    for name, expected in plain.state_dict().items():
        assert type(state[name]) is type(expected)
        assert same_bits(state[name], expected), name


@checks
def int8_and_float8_weights_compute_and_keep_their_bits(mesh):
    x = torch.linspace(-1, 1, 48).view(3, 16)
    for config in FORMATS:
        plain = quantised_layers(config)
        for options in ({}, {"offload_policy": fsdp_impl.CPUOffloadPolicy()}):
            model = auto_shard(quantised_layers(config, dist.get_rank()), mesh=mesh, **options)
            assert model[0].weight._local_tensor.size(0) < 32
            for each in (model, plain):
                each.zero_grad()
                each(x).square().sum().backward()
            assert torch.equal(model(x), plain(x))
            for ours, theirs in zip(trained(model).values(), trained(plain).values(), strict=True):
                found = None if ours.grad is None else whole(ours.grad)
                torch.testing.assert_close(found, theirs.grad)
        with fsdp_impl.unsharded(model):
            assert torch.equal(model(x), plain(x))
        assert_same_codes(fsdp_impl.full_state_dict(model), plain)
        for load in (fsdp_impl.load_full_state_dict, nn.Module.load_state_dict):
            load(other := auto_shard(quantised_layers(config, 1), mesh=mesh), plain.state_dict())
            assert_same_codes(fsdp_impl.full_state_dict(other), plain)
        streamed = dict(fsdp_impl.stream_weights(model))
        for layer in (0, 1, 3):
            assert torch.equal(streamed[f"{layer}.weight"], plain[layer].weight.dequantize())


@checks
def trained_int8_weights_take_a_policys_dtype_and_a_step(mesh):
    x, plain = torch.linspace(-1, 1, 48).view(3, 16), quantised_layers(FORMATS[-1]).bfloat16()
    policy = MixedPrecision(torch.bfloat16)
    model = auto_shard(quantised_layers(FORMATS[-1]), mesh=mesh, mp_policy=policy)
    output = model(x)
    assert torch.equal(output, plain(x.bfloat16()))
    output.sum().backward()
    before, gradient = fsdp_impl.full_state_dict(model)["0.weight"], whole(model[0].weight.grad)
    torch.optim.SGD(model.parameters(), lr=10).step()
    after = fsdp_impl.full_state_dict(model)["0.weight"]
    error = after.dequantize() - (before.dequantize() - 10 * gradient)
    assert (error.abs() <= after.scale[:, None] * 1.001).all()  # it rounds up or down at random


def nf4_layers(seed=0):
    model = quantised_layers(None, seed)
    for layer in model[0], model[1], model[3]:
        layer.weight = nn.Parameter(to_nf4(layer.weight, 8, 2), requires_grad=False)
    return model


def float8_training_layers(seed=0):
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return float8.convert_to_float8_training(quantised_layers(None, seed), config=config)


def outcome(action, *args):
    """What it returns, or that it raises."""
    try:
        with torch.no_grad():
            return action(*args)
    except Exception as error:
        return error


@checks
def quantised_weights_at_rest_do_what_one_processs_do(mesh):
    """Each class has only some operations. A rank that raised alone would leave the others."""
    reads = {
        "norm": lambda w, _: w.norm().item(),
        "sum": lambda w, _: w.sum().item(),
        "dequantize": lambda w, _: w.dequantize().norm().item(),
        "cast": lambda w, _: w.to(torch.float64).abs().max().item(),
        "product": lambda w, _: (w * 2).sum().item(),
        "rows": lambda w, _: w.data[1:].dequantize().sum().item(),
        "linear": lambda w, _: nn.functional.linear(torch.ones(1, w.size(1)), w).sum().item(),
    }
    writes = {
        "a row": lambda w, _: w.__setitem__(1, 0),
        "zero rows": lambda w, _: w.data[:2].zero_(),
        "copy rows": lambda w, _: w.data[1:].copy_(torch.ones(w.size(0) - 1, w.size(1))),
        "copy values": lambda w, _: w.data.copy_(torch.eye(*w.shape)),
        "copy codes": lambda w, other: w.data.copy_(other),
        "copy rows of codes": lambda w, other: w.data[1:].copy_(other[1:]),
        "draw": lambda w, _: w.normal_(),
    }
    makers = [nf4_layers, float8_training_layers, *(partial(quantised_layers, c) for c in FORMATS)]
    worked, wrong = set(), []
    for number, make in enumerate(makers):
        model, plain, other = auto_shard(make(), mesh=mesh), make(), make(1)
        for (name, action), at in itertools.product((reads | writes).items(), (1, 3)):
            if (make, name) == (nf4_layers, "dequantize"):
                continue  # a static method there, with other arguments
            found = []
            for each in plain, model:
                torch.manual_seed(0)
                found.append(outcome(action, each[at].weight, other[at].weight.detach()))
            expected, ours = found
            is_right = isinstance(ours, Exception) == isinstance(expected, Exception)
            if not isinstance(expected, Exception):
                worked.add(name)
                is_right &= name in writes or ours == pytest.approx(expected, 1e-5, 1e-5)
            if name in writes:
                stored = fsdp_impl.full_state_dict(model)[f"{at}.weight"]
                is_right &= same_bits(stored, plain[at].weight.detach())
            wrong += [] if is_right else [f"{number}, {name}, layer {at}: {ours!r:.150}"]
    assert not wrong, "\n".join(wrong)
    assert worked == {*reads, *writes}


@checks
def what_cannot_be_done_to_a_quantised_weight_is_refused(mesh):
    model = auto_shard(quantised_layers(FORMATS[0]), mesh=mesh)
    with pytest.raises(FSDPError, match="Load the weights first"):
        fsdp_impl.load_full_state_dict(model, quantised_layers(None, 1).state_dict())
    with pytest.raises(FSDPError, match="other block sizes"):
        fsdp_impl.load_full_state_dict(model, quantised_layers(FORMATS[4], 1).state_dict())
    assert_same_codes(fsdp_impl.full_state_dict(model), quantised_layers(FORMATS[0]))
    by_column = {"mesh": mesh, "shard_placement_fn": lambda param: Shard(param.ndim - 1)}
    with pytest.raises(FSDPError, match="only by rows"):
        fsdp_impl.fully_shard(quantised_layers(FORMATS[0]), **by_column)
    layer = nn.Linear(32, 32)
    layer.weight = nn.Parameter(MXTensor.to_mx(layer.weight.detach(), torch.float8_e4m3fn), False)
    with pytest.raises(FSDPError, match="weight is a MXTensor, which cannot be sharded"):
        fsdp_impl.fully_shard(layer, mesh=mesh)


@checks
def the_8_bit_layers_of_bitsandbytes_must_stay_whole(mesh):
    def make():
        torch.manual_seed(0)
        layer = bnb.nn.Linear8bitLt(16, 16, has_fp16_weights=False).to("cpu")
        return nn.Sequential(nn.Linear(16, 16), layer)

    model, plain, x = make(), make(), torch.ones(2, 16)
    with pytest.raises(FSDPError, match=r"1\.weight is an 8-bit weight"):
        auto_shard(model, mesh=mesh)
    auto_shard(model, mesh=mesh, ignored_params={model[1].weight})
    for each in (model, plain) * 2:
        each(x).sum().backward()
    torch.testing.assert_close(whole(model[0].weight.grad), plain[0].weight.grad)


def pretrained_under_lora():
    return {
        f"base_model.model.{name}".replace("proj.", "proj.base_layer."): value
        for name, value in pretrained().state_dict().items()
    }


test_on_a_mesh = checks.on((3,), slow=[(2, 2)])


def test_checkpoints_resume_on_other_numbers_of_ranks(ranks, tmp_path):
    def step(model, optimizer, losses):
        torch.stack([loss_on(model, index) for index in losses]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def run(first, last):
        found = {}
        rank, world = (dist.get_rank(), dist.get_world_size()) if first != "plain" else (0, 1)
        for name, make in BASES.items():
            for frozen in (False, True):
                # A whole checkpoint brings its base along.
                model = make(seed=1 if first == 1 and not frozen else 0)
                model = model if first == "plain" else auto_shard(model)
                optimizer = torch.optim.SGD(trained(model).values(), lr=0.05, momentum=0.9)
                path = tmp_path / f"{name} {frozen}"
                if first == 1:
                    fsdp_impl.load_checkpoint(path, model, optimizer)
                for number in range(1 if first == 1 else 0, last):
                    step(model, optimizer, range(6 * number + rank, 6 * number + 6, world))
                if first == 0:
                    fsdp_impl.save_checkpoint(path, model, optimizer, ignore_frozen_params=frozen)
                found[name, frozen] = logits(model)
        return found

    ranks(2, run, 0, 1)
    torch.testing.assert_close(ranks(3, run, 1, 2)[0], run("plain", 2), rtol=1e-4, atol=1e-4)
    for name, make in BASES.items():
        saved = dcp.FileSystemReader(tmp_path / f"{name} True").read_metadata().state_dict_metadata
        assert all("lora_" in key for key in saved if key.startswith("model."))
        fsdp_impl.load_checkpoint(tmp_path / f"{name} False", alone := make(1))
        fsdp_impl.load_checkpoint(tmp_path / f"{name} True", adapted := make())
        assert torch.equal(logits(alone), logits(adapted))


def test_int8_and_float8_checkpoints_load_on_other_numbers_of_ranks(ranks, tmp_path):
    def save():
        for number, config in enumerate(FORMATS):
            fsdp_impl.save_checkpoint(tmp_path / str(number), auto_shard(quantised_layers(config)))

    def load():
        for number, config in enumerate(FORMATS):
            model, plain = auto_shard(quantised_layers(config, 1)), quantised_layers(config)
            fsdp_impl.load_checkpoint(tmp_path / str(number), model)
            assert_same_codes(fsdp_impl.full_state_dict(model), plain)
            fsdp_impl.load_checkpoint(tmp_path / str(number), wide := quantised_layers(None, 1))
            assert torch.equal(wide[0].weight, plain[0].weight.dequantize())

    ranks(2, save)
    ranks(3, load)


@pytest.mark.parametrize("frozen", [False, True], ids=["whole", "without frozen weights"])
def test_torchs_own_functions_save_and_load(ranks, tmp_path, frozen):
    options = torch_state.StateDictOptions(ignore_frozen_params=frozen, strict=not frozen)

    def save():
        for name, make in BASES.items():
            state = torch_state.get_model_state_dict(auto_shard(make()), options=options)
            dcp.save(state, checkpoint_id=tmp_path / name)

    def load(names):
        for name in names:
            model = auto_shard(BASES[name]())
            for param in trained(model).values() if frozen else model.parameters():
                local = param.detach().to_local()
                getattr(local, "quantized_data", local).zero_()
            state = torch_state.get_model_state_dict(model, options=options)
            dcp.load(state, checkpoint_id=tmp_path / name)
            torch_state.set_model_state_dict(model, state, options=options)
            assert torch.equal(logits(model), logits(BASES[name]())), name

    ranks(2, lambda: (save(), load(BASES)))
    ranks(3, load, [name for name in BASES if frozen or name != "torchao"])  # it cannot be sliced


def test_a_checkpoint_of_fsdp2_has_no_scales_and_loads(ranks, tmp_path):
    def body():
        theirs = fsdp.fully_shard(BASES["stored as bf16"]())
        dcp.save({"model": torch_state.get_model_state_dict(theirs)}, checkpoint_id=tmp_path)
        model = auto_shard(BASES["stored as bf16"]())
        for param in model.parameters():
            param.detach().to_local().zero_()
        fsdp_impl.load_checkpoint(tmp_path, model)
        return logits(model)

    assert torch.equal(ranks(2, body)[1], logits(BASES["stored as bf16"]()))


@pytest.mark.parametrize("base", ["nf4, twice", "torchao"])
def test_the_trainer_gives_the_stock_trainers_run_and_resumes(ranks, tmp_path, base):
    def run(kind, resume=None):
        args = training.arguments(tmp_path / kind.__module__, save_strategy="steps", save_steps=2)
        training.trainer_for(kind, model := BASES[base](), args).train(resume)
        return {name: whole(param).detach() for name, param in trained(model).items()}

    def body():
        ours = run(Trainer)
        resumed = run(Trainer, tmp_path / Trainer.__module__ / "checkpoint-2")
        torch.testing.assert_close(resumed, ours, rtol=0, atol=0)
        if base != "torchao":  # which DDP cannot broadcast
            torch.testing.assert_close(ours, run(hf.Trainer), rtol=1e-4, atol=1e-4)

    ranks(2, body)


def test_pretrained_weights_are_quantised_into_an_nf4_base_on_the_meta_device(ranks, tmp_path):
    def body():
        with torch.device("meta"):
            model = nf4_lora(init_lora_weights=True)
        return logits(auto_shard(model, weights=tmp_path))

    pretrained().save_pretrained(tmp_path)
    assert torch.equal(ranks(3, body)[2], logits(nf4_lora(init_lora_weights=True)))


def test_quantised_models_are_exported(ranks, tmp_path):
    def make(kind):
        if kind == "bnb":
            return bnb_base(use_double_quant=True, quant_storage="float32")
        return nf4_lora().unload()

    def body():
        for kind in ("bnb", "nf4"):
            model = auto_shard(make(kind))
            fsdp_impl.export_safetensors(model, tmp_path / kind, dtype=torch.float64)
            fsdp_impl.save_checkpoint(tmp_path / f"{kind} checkpoint", model)

    ranks(3, body)
    for kind in ("bnb", "nf4"):
        export_checkpoint(tmp_path / f"{kind} checkpoint", tmp_path / f"{kind} later")
        for folder in (kind, f"{kind} later"):
            loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / folder, dtype=torch.float32)
            # transformers leaves a packed model in the dtypes of its files.
            torch.testing.assert_close(logits(loaded.train()).float(), logits(make(kind)))


def test_the_harness_records_nf4_shards(ranks):
    def body():
        params = dict(auto_shard(nf4_lora()).named_parameters())
        assert {type(piece_of(param).local) for param in params.values()} == {torch.Tensor}

    ranks(2, body)
