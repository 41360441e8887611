"""`data_parallel`, the traceable front end, against one plain process on the global batch."""

import copy
import io
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fsdp_impl
from fsdp_impl import FSDPError, MixedPrecision, data_parallel

COMPILER = ("torch._dynamo", "torch._functorch.aot_autograd", "torch._inductor.compile_fx")
INDUCTOR = pytest.param("inductor", marks=pytest.mark.inductor)
SLOW_INDUCTOR = pytest.param("inductor", marks=[pytest.mark.inductor, pytest.mark.slow])
EXACT = {"rtol": 1e-11, "atol": 1e-12}  # float64, in another order of summation
LAST_DIM = int(torch.__version__ >= "2.13")  # that may be uneven
LAYOUTS = [
    pytest.param("replicate", (2,), 0, id="replicate"),
    pytest.param("fully_shard", (1,), 0, id="one-rank"),
    pytest.param("fully_shard", (3,), 0, id="fully_shard"),
    pytest.param("fully_shard", (3,), LAST_DIM, id="fully_shard-dim1"),
    pytest.param("hybrid_shard", (2, 2), 0, id="hybrid_shard"),
]


def make_mesh(*shape, names=("replicate", "shard")):
    shape = shape or (dist.get_world_size(),)
    device = torch.get_default_device().type
    return init_device_mesh(device, shape, mesh_dim_names=names[-len(shape) :])


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Awkward(nn.Module):
    """A tie, a scalar, a frozen and an unused weight, and shards that are uneven or empty."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 5)
        self.body = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))
        self.head = nn.Linear(5, 11, bias=False)
        self.head.weight = self.embed.weight
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.gains = nn.ParameterList([torch.rand(1, 5)])
        self.unused = nn.Parameter(torch.ones(4))
        self.body[0].bias.requires_grad_(False)
        self.body[2].bias.no_decay = True

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)) * self.gains[0]) * self.temperature


def tokens(rank):
    torch.manual_seed(rank)
    return torch.randint(11, (2, 6))


def floats(*shape):
    def batch(rank):
        torch.manual_seed(rank)
        return torch.randn(shape, dtype=torch.float64)

    return batch


def pair(build):
    torch.manual_seed(0)
    plain = build().double()
    return plain, copy.deepcopy(plain)


def assert_trains_alike(plain, model, batch, *, run=None, mesh=None, steps=2):
    """Gradients of summed losses, then weights, equal those of one process that sees all ranks."""
    rank, world = (mesh.get_local_rank(), mesh.size()) if mesh else (dist.get_rank(), None)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (plain, model)]

    def loss(output):
        return (output if torch.is_tensor(output) else output[0]).sin().mean()

    for _ in range(steps):
        for other in range(world or dist.get_world_size()):
            loss(plain(batch(other))).backward()
        loss((model if run is None else run)(batch(rank))).backward()
        assert_close(
            {name: whole(param.grad) for name, param in model.named_parameters()},
            {name: param.grad for name, param in plain.named_parameters()},
            **EXACT,
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(list(map(whole, model.parameters())), list(plain.parameters()), **EXACT)


@pytest.mark.parametrize(("mode", "shape", "shard_dim"), LAYOUTS)
def test_gradients_are_summed(ranks, mode, shape, shard_dim):
    def job():
        plain, model = pair(Awkward)
        assert data_parallel(model, make_mesh(*shape), mode, shard_dim=shard_dim) is model
        assert_trains_alike(plain, model, tokens)

    ranks(torch.Size(shape).numel(), job)


@pytest.mark.parametrize(
    ("mode", "shape", "shard_dim", "backend"),
    [
        pytest.param("replicate", (2,), 0, "aot_eager", marks=pytest.mark.slow),
        ("fully_shard", (3,), LAST_DIM, "aot_eager"),
        pytest.param("hybrid_shard", (2, 2), 0, "aot_eager", marks=pytest.mark.slow),
        pytest.param("fully_shard", (2,), 0, "inductor", marks=INDUCTOR.marks),
        pytest.param("replicate", (2,), 0, "inductor", marks=SLOW_INDUCTOR.marks),
        pytest.param("fully_shard", (3,), LAST_DIM, "inductor", marks=SLOW_INDUCTOR.marks),
        pytest.param("hybrid_shard", (2, 2), 0, "inductor", marks=SLOW_INDUCTOR.marks),
    ],
)
def test_compiles_as_one_graph(ranks, mode, shape, shard_dim, backend):
    def job():
        plain, model = pair(Awkward)
        data_parallel(model, make_mesh(*shape), mode, shard_dim=shard_dim)
        compiled = torch.compile(model, fullgraph=True, backend=backend)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_trains_alike(plain, model, tokens, run=compiled)
        whole_shapes = {(11, 5), (5, 11), (7, 5), (5, 7)}
        kept_whole = whole_shapes & saved_shapes(compiled, tokens(0))
        assert bool(kept_whole) == (mode == "replicate")

    ranks(torch.Size(shape).numel(), job, timeout=500, group_timeout=500, preload=COMPILER)


def saved_shapes(run, inputs):
    """The shapes of what a forward keeps for its backward."""
    shapes = set()

    def pack(tensor):
        shapes.add(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run(inputs)
    return shapes


@pytest.mark.parametrize("backend", ["aot_eager", SLOW_INDUCTOR])
def test_compiled_backward_keeps_shards_only(ranks, backend):
    def largest_saved(run):
        return max(shape.numel() for shape in saved_shapes(run, torch.ones(2, 63)))

    def job():
        model = nn.Sequential(nn.Linear(63, 63), nn.GELU(), nn.Linear(63, 63))
        policy = MixedPrecision(torch.bfloat16, torch.float32)
        data_parallel(model, make_mesh(), mp_policy=policy)
        compiled = torch.compile(model, fullgraph=True, backend=backend)
        return largest_saved(model), largest_saved(compiled)

    for eager, compiled in ranks(2, job, timeout=300, preload=COMPILER):
        assert eager == 63 * 63
        assert compiled <= 32 * 63


class Checkpointed(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        self.first, self.second, self.reentrant = nn.Linear(5, 5), nn.Linear(5, 3), reentrant

    def region(self, x):
        return F.linear(x.tanh(), self.second.weight, self.second.bias)

    def forward(self, x):
        return checkpoint(self.region, self.first(x), use_reentrant=self.reentrant)


class BreaksTheGraph(Checkpointed):
    def forward(self, x):
        return torch.compiler.disable(self.region)(self.first(x))


@pytest.mark.parametrize(("build", "fullgraph"), [(Checkpointed, True), (BreaksTheGraph, False)])
@pytest.mark.parametrize("backend", ["aot_eager", SLOW_INDUCTOR])
def test_compiles_with_checkpointing_and_graph_breaks(ranks, build, fullgraph, backend):
    def job():
        plain, model = pair(build)
        data_parallel(model, make_mesh()).compile(fullgraph=fullgraph, backend=backend)
        assert_trains_alike(plain, model, floats(4, 5))

    ranks(2, job, timeout=300, preload=COMPILER)


def convolutional():
    layers = nn.Conv2d(2, 5, 3), nn.BatchNorm2d(5), nn.ReLU(), nn.Conv2d(5, 1, 1)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def encoder():
    layer = nn.TransformerEncoderLayer(6, 2, 7, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


MODELS = {
    "encoder": (encoder, floats(2, 4, 6)),
    "lstm": (lambda: nn.LSTM(3, 5, num_layers=2), floats(4, 2, 3)),
    "convolutional": (convolutional, floats(3, 2, 5, 5)),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 5)), floats(2, 3)),
    "checkpointed": (Checkpointed, floats(4, 5)),
    "reentrant": (lambda: Checkpointed(reentrant=True), floats(4, 5)),
}


@pytest.mark.parametrize("name", MODELS)
def test_unlike_models(ranks, name):
    def job(build, batch):
        plain, model = pair(build)
        assert_trains_alike(plain, data_parallel(model, make_mesh()), batch)

    ranks(3, job, *MODELS[name])


def test_tensor_parallel_weights(ranks):
    def job():
        mesh = make_mesh(2, 2, names=("dp", "tp"))
        plain, model = pair(lambda: nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 5)))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        with pytest.raises(FSDPError, match=r"0\.weight is already a DTensor"):
            data_parallel(model, mesh["tp"])
        data_parallel(model, mesh["dp"])
        assert_trains_alike(plain, model, floats(4, 3), mesh=mesh["dp"])

    ranks(4, job)


def test_parameters_at_rest(ranks):
    def job():
        torch.manual_seed(dist.get_rank())
        model = Awkward()
        model.register_buffer("noise", torch.rand(3))
        before = copy.deepcopy(model.state_dict())
        data_parallel(model, make_mesh())

        assert model.head.weight is model.embed.weight is model.get_parameter("embed.weight")
        assert model.embed.weight.placements == (Shard(0),)
        assert model.temperature.placements == (Replicate(),)
        assert model.body[2].bias.no_decay
        assert not model.body[0].bias.requires_grad
        if dist.get_rank() == 0:  # no collective, or this would hang
            assert repr(model.head) == repr(nn.Linear(5, 11, bias=False))
        return before, {name: whole(value) for name, value in model.state_dict().items()}

    results = ranks(3, job)
    for _, after in results:
        assert list(after) == list(results[0][0])
        assert_close(after, results[0][0], rtol=0, atol=0)


@pytest.mark.parametrize(("mode", "shape"), [("fully_shard", (3,)), ("hybrid_shard", (2, 2))])
def test_state_dict_is_interchangeable_with_fully_shard(ranks, mode, shape):
    def job():
        mesh = make_mesh(*shape)
        for direction in (1, -1):
            both = data_parallel(Awkward(), mesh, mode), fsdp_impl.fully_shard(Awkward(), mesh=mesh)
            source, target = both[::direction]
            layouts = [
                [(name, v.placements, v.to_local().shape) for name, v in m.state_dict().items()]
                for m in both
            ]
            assert layouts[0] == layouts[1]
            assert not torch.equal(source(tokens(0)), target(tokens(0)))
            target.load_state_dict(source.state_dict())
            assert torch.equal(source(tokens(0)), target(tokens(0)))

    ranks(torch.Size(shape).numel(), job)


def test_built_on_the_meta_device(ranks):
    def job():
        plain, _ = pair(Awkward)
        with torch.device("meta"):
            model = Awkward().double()
        data_parallel(model, make_mesh()).to_empty(device=torch.get_default_device())
        nn.init.constant_(model.head.weight, 3)
        assert whole(model.embed.weight).eq(3).all()
        model.load_state_dict(plain.state_dict())
        assert_trains_alike(plain, model, tokens)

    ranks(3, job)


def pickled(model):
    stream = io.BytesIO()
    torch.save(model, stream)
    stream.seek(0)
    return torch.load(stream, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_trains_on_its_own(ranks, duplicate):
    def job():
        plain, model = pair(encoder)
        expected = plain(floats(2, 4, 6)(0))
        data_parallel(model, make_mesh())(floats(2, 4, 6)(0))
        assert_trains_alike(plain, duplicate(model), floats(2, 4, 6))
        assert_close(model(floats(2, 4, 6)(0)), expected, **EXACT)

    ranks(2, job)


def test_submodules_can_have_their_own_mode(ranks):
    def job():
        mesh = make_mesh()
        plain, model = pair(Awkward)
        data_parallel(model.embed, mesh, "replicate")
        data_parallel(model, mesh)
        assert model.head.weight is model.embed.weight
        assert model.head.weight.placements == (Replicate(),)
        assert_trains_alike(plain, model, tokens)

    ranks(2, job)


@dataclass
class Batch:
    values: torch.Tensor
    counts: torch.Tensor


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))
        self.register_buffer("offset", torch.zeros(3))

    def forward(self, batch):
        seen = [each.dtype for each in (batch.values, batch.counts, self.weight, self.offset)]
        return self.weight * batch.values, seen


f32, f64, bf16, i64 = torch.float32, torch.float64, torch.bfloat16, torch.int64
SUM = 257 if torch.__version__ >= "2.15" else 256  # what torch's policy means by no reduce_dtype


@pytest.mark.parametrize(
    ("policy", "seen", "output", "gradient"),
    [
        (MixedPrecision(bf16), [bf16, i64, bf16, f32], bf16, 256),  # 257 is not a bf16
        (MixedPrecision(bf16, f32), [bf16, i64, bf16, f32], bf16, 257),
        (MixedPrecision(reduce_dtype=bf16), [f32, i64, f32, f32], f32, 256),
        (MixedPrecision(bf16, f32, bf16, f64), [bf16, i64, bf16, bf16], f64, 257),
        (MixedPrecision(bf16, cast_root_forward_inputs=False), [f32, i64, bf16, f32], f32, 256),
        (MixedPrecisionPolicy(bf16, f32, f32), [bf16, i64, bf16, f32], f32, 257),
        (MixedPrecisionPolicy(bf16, cast_forward_inputs=False), [f32, i64, bf16, f32], f32, SUM),
    ],
)
def test_every_field_of_a_precision_policy(ranks, policy, seen, output, gradient):
    def job():
        model = data_parallel(Scale(), make_mesh(), mp_policy=policy)
        values = torch.full((3,), [256.0, 1.0][dist.get_rank()])
        result, dtypes = model(batch=Batch(values, torch.arange(3)))
        result.sum().backward()
        return dtypes, result.dtype, model.weight.grad.dtype, whole(model.weight.grad).tolist()

    assert ranks(2, job) == [(seen, output, f32, [gradient] * 3)] * 2


def test_an_inner_module_casts_inputs_only_on_request(ranks):
    def input_dtype(policy):
        mesh = make_mesh()
        model = data_parallel(nn.Sequential(data_parallel(Scale(), mesh, mp_policy=policy)), mesh)
        return model(Batch(torch.ones(3), torch.arange(3)))[1][0]

    policies = MixedPrecision(bf16), MixedPrecision(bf16, cast_forward_inputs=True)
    assert ranks(2, lambda: list(map(input_dtype, policies))) == [[f32, bf16]] * 2


def test_batch_norm_keeps_its_precision(ranks):
    def job():
        torch.manual_seed(0)
        plain = convolutional()
        policy = MixedPrecision(bf16, buffer_dtype=bf16)
        model = data_parallel(copy.deepcopy(plain), make_mesh(), mp_policy=policy)
        plain[0].to(bf16), plain[3].to(bf16)
        x = torch.randn(3, 2, 5, 5)
        assert_close(model(x), plain(x.to(bf16)))
        assert_close(model[1].running_var, plain[1].running_var)

    ranks(2, job)


def test_bad_requests_change_nothing(ranks):
    def job():
        line, grid = make_mesh(), make_mesh(1, 2)
        for layer, arguments, message in [
            (nn.Linear(2, 2), (line, "zero3"), "mode must be one of"),
            (nn.Linear(2, 2), (line, "hybrid_shard"), "does not fit a 1-D mesh"),
            (nn.Linear(2, 2), (grid, "fully_shard"), "does not fit a 2-D mesh"),
            (
                nn.Linear(2, 2),
                (init_device_mesh(line.device_type, (1, 2)), "hybrid_shard"),
                "names",
            ),
            (nn.Linear(2, 2), (line, "fully_shard", bf16), "MixedPrecision"),
            (nn.Linear(2, 2), (line, "fully_shard", None, -1), "shard_dim"),
            (nn.Linear(2, 2 + dist.get_rank()), (line,), r"1\.weight"),
            (nn.LazyLinear(2), (line,), r"1\.weight has no shape"),
            (nn.Embedding(2, 2, max_norm=1), (line,), r"max_norm .* 1\.weight"),
        ]:
            model = nn.Sequential(nn.Linear(2, 2), layer)
            weight, values = model[0].weight, model[0].weight.detach().clone()
            with pytest.raises(FSDPError, match=message):
                data_parallel(model, *arguments)
            assert model[0].weight is weight
            assert torch.equal(weight, values)
        with pytest.raises(FSDPError, match="already applied"):
            data_parallel(data_parallel(nn.Linear(2, 2), line), line)

    ranks(2, job)


class Experts(nn.ModuleList):
    def forward(self, x, chosen):
        for index in chosen:
            x = self[index](x)
        return x


@pytest.mark.parametrize(
    ("mode", "paths", "message"),
    [
        ("fully_shard", ([0], [1]), r"rank 0 gathers 0\.weight while rank 1 gathers 1\.weight"),
        ("fully_shard", ([0], [0, 1]), r"rank 0 ends its forward while rank 1 gathers 1\.weight"),
        ("replicate", ([0], [1]), r"rank 0 reduces the gradient of 0\.weight while rank 1"),
    ],
)
def test_ranks_on_different_paths_are_told(ranks, mode, paths, message):
    def job():
        model = Experts([nn.Linear(2, 2, bias=False) for _ in range(2)])
        data_parallel(model, make_mesh(), mode)
        with pytest.raises(FSDPError, match=message):
            model(torch.ones(2), paths[dist.get_rank()]).sum().backward()

    ranks(2, job)


class Chooses(Experts):
    """Runs both experts, and drops one's output or only its gradient."""

    def forward(self, x, chosen):
        outputs = [expert(x) for expert in self]
        return outputs[chosen[0]] + sum(outputs[index].detach() for index in chosen[1:])


def test_compiled_ranks_on_different_paths_are_told(ranks):
    def job():
        mesh, x = make_mesh(), torch.ones(2, requires_grad=True)
        for build, mode, paths, message in [
            (Experts, "fully_shard", ([0], [1]), r"0 gathers 0\.weight while rank 1 gathers 1\."),
            (Experts, "fully_shard", ([0, 1, 0], [0, 1]), r"1 ends its forward while rank 0 gath"),
            (Experts, "fully_shard", ([], [0]), r"0 ends its forward while rank 1 gathers 0\."),
            (Experts, "replicate", ([0], [1]), r"0 reduces the gradient of 0\.weight while"),
            (Chooses, "fully_shard", ([0], [1]), r"0 gathers 0\.weight while rank 1 gathers 1\."),
            (Chooses, "fully_shard", ([0, 1], [1, 0]), r"0 reduces the gradient of 0\.weight"),
        ]:
            torch.compiler.reset()
            model = build([nn.Linear(2, 2, bias=False) for _ in range(2)])
            data_parallel(model, mesh, mode).compile(fullgraph=True, backend="aot_eager")
            with pytest.raises(FSDPError, match=message):
                model(x * 2, paths[dist.get_rank()]).sum().backward()
            assert all(param.grad is None for param in model.parameters())

    ranks(2, job, timeout=120, group_timeout=60, preload=COMPILER)


def test_blocks_that_share_compiled_code_are_told_apart(ranks):
    def job():
        plain, model = pair(lambda: Experts([Checkpointed() for _ in range(2)]))
        data_parallel(model, make_mesh())
        for block in model:
            block.compile(fullgraph=True, backend="aot_eager")
        x = floats(4, 5)(0)
        with torch._dynamo.config.patch(error_on_recompile=torch.__version__ >= "2.13"):
            for index in 0, 1:
                assert_close(model(x, [index]), plain(x, [index]), **EXACT)
            model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
            with pytest.raises(FSDPError, match=r"0\.first\.weight while rank 1 gathers 1\.first"):
                model(x, [dist.get_rank()])

    ranks(2, job, timeout=120, group_timeout=60, preload=COMPILER)


def test_paths_are_told_apart_across_calls(ranks):
    def job():
        mesh = make_mesh()
        experts = [data_parallel(nn.Linear(2, 2), mesh) for _ in range(2)]
        with pytest.raises(FSDPError, match="gathers another module's weight"):
            experts[dist.get_rank()](torch.ones(2))

    ranks(2, job)


def test_one_rank_may_evaluate_a_replicated_model_alone(ranks):
    def job():
        plain, model = pair(Awkward)
        data_parallel(model, make_mesh(), "replicate")
        if dist.get_rank() == 0:
            assert_close(model(tokens(0)), plain(tokens(0)), **EXACT)
        assert_trains_alike(plain, model, tokens)

    ranks(2, job)


@pytest.mark.parametrize(
    ("write", "when_compiled"),
    [
        (lambda layer: layer.weight.copy_(layer.weight / 2), "the write would be lost"),
        (lambda layer: layer.weight.data[0].zero_(), "the write would be lost"),
        (lambda layer: setattr(layer.weight, "data", layer.weight / 2), "mutate tensor data"),
    ],
    ids=["in place", "through data", "to data"],
)
def test_a_write_during_forward_is_refused(ranks, write, when_compiled):
    class Writes(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                write(self)
            return super().forward(x)

    def job():
        with pytest.raises(FSDPError, match="the write would be lost"):
            data_parallel(Writes(2, 2), make_mesh())(torch.ones(2))
        model = data_parallel(Writes(2, 2), make_mesh())
        with pytest.raises(RuntimeError, match=when_compiled):
            torch.compile(model, fullgraph=True, backend="aot_eager")(torch.ones(2))

    ranks(2, job, preload=COMPILER)


def test_a_write_after_a_graph_break_is_refused(ranks):
    class Writes(nn.Linear):
        def forward(self, x):
            y, weight = super().forward(x), self.weight
            torch._dynamo.graph_break()
            with torch.no_grad():
                weight.mul_(2)
            return y

    def job():
        compiled = torch.compile(data_parallel(Writes(2, 2), make_mesh()), backend="aot_eager")
        with pytest.raises(FSDPError, match="the write would be lost"):
            compiled(torch.ones(2)).sum().backward()

    ranks(2, job, preload=COMPILER)


def test_a_parameter_added_later_is_refused(ranks):
    def job():
        model = data_parallel(nn.Sequential(nn.Linear(2, 2)), make_mesh())
        model.append(nn.Linear(2, 2))
        with pytest.raises(FSDPError, match=r"1\.weight was added after data_parallel"):
            model(torch.ones(2))

    ranks(2, job)


def test_mistakes_between_steps_are_refused(ranks):
    def job():
        model = nn.Linear(2, 2)
        too_early = torch.optim.SGD(model.parameters())
        data_parallel(model, make_mesh())(torch.ones(2)).sum().backward()
        with pytest.raises(FSDPError, match="as it was before sharding"):
            too_early.step()
        halved = whole(model.weight.detach()) / 2
        model.weight.data = model.weight.data / 2
        assert_close(model(torch.eye(2)), halved.T + whole(model.bias.detach()))
        with pytest.raises(FSDPError, match="not both"):
            data_parallel(fsdp_impl.fully_shard(nn.Linear(2, 2)), make_mesh())

    ranks(2, job)


@pytest.mark.skipif(LAST_DIM, reason="this torch supports it")
def test_an_older_torch_refuses_uneven_shards_of_a_later_dimension(ranks):
    def job():
        with pytest.raises(fsdp_impl.FSDPError, match="Use shard_dim=0"):
            data_parallel(Awkward(), make_mesh(), shard_dim=1)

    ranks(3, job)


def test_a_registered_method_gathers(ranks):
    def job():
        plain, model = pair(Checkpointed)
        fsdp_impl.register_fsdp_forward_method(data_parallel(model, make_mesh()), "region")
        assert_close(model.region(floats(4, 5)(0)), plain.region(floats(4, 5)(0)), **EXACT)

    ranks(2, job)


def test_what_a_read_gives_does_not_depend_on_the_names_of_functions(ranks):
    def forward(model):
        model(tokens(0)).sum().backward()
        assert model.body[0].weight.grad is not None
        nn.init.zeros_(model.body[0].weight)

    class Stepping(nn.Module):
        def forward(self, model):
            forward(model)

    def job():
        for step in (forward, Stepping()):
            step(model := data_parallel(Awkward(), make_mesh()))
            assert not whole(model.body[0].weight).any()

    ranks(2, job)


def test_a_module_around_the_model_reads_a_weight(ranks):
    class Around(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Awkward()

        def forward(self, tokens):
            return F.linear(self.inner(tokens), self.inner.embed.weight.T)

    def job():
        plain, model = pair(Around)
        data_parallel(model.inner, make_mesh())
        assert_trains_alike(plain, model, tokens)

    ranks(2, job)


def test_every_way_into_a_forward_gathers(ranks):
    class Interrupted(Awkward):
        def forward(self, tokens):
            return super().forward(tokens) * self.gain()

        @torch.compiler.disable
        def gain(self):
            assert not isinstance(self.embed.weight, DTensor)
            return self.embed.weight.sum()

    def job():
        for way in (
            lambda model: model.forward,
            lambda model: torch.compile(model, backend="eager"),
        ):
            plain, model = pair(Interrupted)
            assert_trains_alike(plain, model, tokens, run=way(data_parallel(model, make_mesh())))
        x = floats(4, 5)(0)
        assert_close(model.body[:2](x), plain.body[:2](x), **EXACT)

    ranks(2, job, preload=COMPILER)


def test_clipping_and_checkpoints(ranks, tmp_path):
    def job():
        plain, model = pair(Awkward)
        data_parallel(model, make_mesh(), shard_dim=LAST_DIM)
        optimizer = torch.optim.AdamW(model.parameters())
        model(tokens(dist.get_rank())).sum().backward()
        for rank in range(3):
            plain(tokens(rank)).sum().backward()
        norm = fsdp_impl.clip_grad_norm_(model.parameters(), 1.0)
        assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 1.0), **EXACT)
        optimizer.step()
        fsdp_impl.save_checkpoint(tmp_path / "saved", model, optimizer)

        other = fsdp_impl.fully_shard(Awkward().double())
        fsdp_impl.load_checkpoint(tmp_path / "saved", other, torch.optim.AdamW(other.parameters()))
        assert_close(*map(fsdp_impl.full_state_dict, (other, model)), rtol=0, atol=0)

    ranks(3, job)
