"""Between passes, a weight or its gradient gives what one process's gives, or says it cannot.

property_tests/sequences has the everyday operations. These are the ones that involve more.
"""

import copy
import io
import itertools
import warnings
from math import inf

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, _redistribute, distribute_tensor
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode

from fsdp_impl import FSDPError, fully_shard, unsharded
from fsdp_impl.resting.tensor import put_to_rest
from support.allocations import Allocations
from support.checks import Checks
from support.engine import (
    WIDTH,
    Stack,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    batch,
    shard_blocks,
    sharded_twins,
    squared,
    train_both,
    twins,
    whole,
)

check = Checks()


def small():
    return Stack(depth=1)


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def loaded(data):
    return torch.load(io.BytesIO(data))


# Initialising


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Conv2d(2, 5, 3), nn.GRU(3, 5), nn.Linear(33, 1)])
        self.table = nn.Embedding(19, 6, padding_idx=11)
        self.fused = nn.Parameter(torch.empty(3 * 7, 7))
        self.temperature = nn.Parameter(torch.empty(()))

    @torch.no_grad()
    def initialise(self):
        for layer in (*self.blocks, self.table):
            layer.reset_parameters()
        query, key, value = self.fused.chunk(3)
        nn.init.orthogonal_(query)
        nn.init.trunc_normal_(key, std=2.0)
        value.copy_(torch.randn(7, 7))
        self.temperature.data.uniform_()


def born_on_meta(make, mesh, **options):
    with torch.device("meta"):
        return shard_blocks(make(), mesh, **options)


@check
def weights_go_to_one_vector_and_back(mesh):
    model, plain = sharded_twins(mesh)
    for each in (model, plain):
        vector = nn.utils.parameters_to_vector(each.parameters())
        nn.utils.vector_to_parameters(vector * 0.9, each.parameters())
    assert_same_weights(model, plain)
    backward_both(model, plain, mesh=mesh)
    assert_same_gradients(model, plain)


@check
def a_plain_copy_follows_the_weights(mesh):
    model, plain = sharded_twins(mesh)
    average = copy.deepcopy(plain).requires_grad_(False)
    with torch.no_grad():
        torch._foreach_add_(list(average.parameters()), list(model.parameters()), alpha=2)
    for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
        ours.data = ours.data / 6 + theirs.data / 2
        theirs.data = ours.data
    assert_same_weights(average, plain)
    assert_same_weights(model, plain)


@check
def an_optimizer_reads_numbers_in_its_step(mesh):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        train_both(*sharded_twins(mesh), 2, mesh=mesh, optimizer=NormalisedSGD)


class NormalisedSGD(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.sub_(param.grad, alpha=0.1 / param.grad.norm().item())


@check
def a_collective_on_a_gradient_is_refused(mesh):
    model, plain = sharded_twins(mesh)
    backward_both(model, plain, mesh=mesh)
    with pytest.raises(FSDPError, match="all_reduce was given a sharded tensor"):
        dist.all_reduce(model.first.weight.grad)


@check
def a_hook_projects_a_gradient(mesh):
    model, plain = twins()
    basis = batch(0).T
    for each in (model, plain):
        each.first.weight.register_hook(lambda gradient: basis @ (basis.T @ gradient))
    train_both(shard_blocks(model, mesh), plain, mesh=mesh)


@check
def one_seed_gives_one_processs_weights_bit_for_bit(mesh):
    model, plain = born_on_meta(Zoo, mesh).to_empty(device=mesh.device_type), Zoo()
    next_draws = []
    for each in (model, plain):
        torch.manual_seed(3)
        each.initialise()
        next_draws.append(torch.rand(()).item())
    assert next_draws[0] == next_draws[1]
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert torch.equal(whole(ours), theirs), name


@check
def a_seed_for_each_rank_gives_one_model(mesh):
    model = shard_blocks(Zoo(), mesh)
    torch.manual_seed(dist.get_rank())
    model.initialise()
    weights = of_all_ranks([whole(param).tolist() for param in model.parameters()])
    assert all(each == weights[0] for each in weights)
    assert torch.linalg.matrix_rank(whole(model.fused)[14:].cpu()) == 7
    assert len(whole(model.table.weight).unique(dim=0)) == 19


@check
def an_initialiser_holds_one_whole_tensor_at_a_time(mesh):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    fully_shard(model, mesh=mesh)
    with Allocations() as allocations:
        for layer in model:
            layer.reset_parameters()
    assert 1 <= allocations.peak / (64 * 64 * 4) < 2


# Reading


@check
def a_number_is_the_wholes(mesh):
    model, plain = sharded_twins(mesh, small)
    backward_both(model, plain)
    reads = [
        lambda grad: grad.norm().item(),
        lambda grad: float(f"{grad.norm():.5f}"),
        lambda grad: float(grad.abs().max()),
        lambda grad: int(grad.gt(0).sum()),
        lambda grad: bool(grad.eq(grad.max()).any()),
        lambda grad: grad.sum(0).tolist(),
        lambda grad: torch.tensor([grad.norm(), grad.sum()], dtype=grad.dtype).tolist(),
        lambda grad: grad.flatten().tolist(),
        *(lambda grad, order=order: grad.norm(order).item() for order in (-inf, -1, 0, 1, inf)),
    ]
    for read, layer in itertools.product(reads, ("first", "head")):  # some ranks have no head
        ours, theirs = (getattr(each, layer).weight.grad for each in (model, plain))
        assert read(ours) == pytest.approx(read(theirs), rel=1e-9)


@check
def a_whole_is_dtensors_whole(mesh):
    model, _ = sharded_twins(mesh, small)
    kinds = torch.float64, torch.bfloat16, torch.complex64, torch.int64, torch.bool
    for rows, dtype in itertools.product((0, 1, 3, 12), kinds):
        values = torch.arange(rows * 6.0).view(rows, 2, 3).sub(5).to(dtype)
        theirs = distribute_tensor(values, mesh, model.first.weight.placements, src_data_rank=None)
        ours = put_to_rest(theirs.clone())
        makes = [torch.clone, torch.conj, lambda t: t.transpose(1, 2), lambda t: t.sum(0)]
        if rows == 12 and dtype.is_floating_point:
            makes += torch.max, torch.min, torch.mean, torch.norm, lambda t: t.norm(1, dim=0)
        for make in makes:
            expected, everywhere = make(theirs).full_tensor(), [Replicate()] * mesh.ndim
            if expected.is_complex():
                expected = make(values)  # DTensor sends a conjugate's memory as it is
            torch.testing.assert_close(make(ours).full_tensor(), expected, rtol=0, atol=0)
            found = make(ours).redistribute(placements=everywhere).to_local()
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


@check
def libraries_can_call_dtensors_redistribution_by_its_names(mesh):
    model, plain = sharded_twins(mesh, small)
    shard = model.first.weight.detach()
    found = _redistribute.redistribute_local_tensor(
        shard.to_local(),
        current_spec=shard._spec,
        target_spec=shard.redistribute(placements=[Replicate()] * mesh.ndim)._spec,
    )
    assert torch.equal(found, plain.first.weight)


@check
def one_rank_alone_reads_what_it_holds_whole(mesh):
    model, plain = sharded_twins(mesh, small)
    row = model.first.weight.detach()[0]
    if dist.get_rank() == 0:
        assert "DTensor" in f"{model.first.weight} {model.first.weight!r}"
        assert row.tolist() == plain.first.weight[0].tolist()


@check
def a_number_that_one_rank_alone_reads_is_refused_on_all(mesh):
    model, plain = sharded_twins(mesh, small)
    backward_both(model, plain)
    if mesh.size() > 1:
        with pytest.raises(FSDPError, match=r"(?s)test_at_rest\.py:\d+.*on every rank"):
            model.first.weight.grad.norm().item() if dist.get_rank() == 0 else model(batch(0))
    train_both(model, plain, 1)


@check
def batched_calls_that_dtensor_lacks(mesh):
    model, plain = sharded_twins(mesh, small)
    for each in model, plain:
        params = list(each.parameters())
        with torch.no_grad():
            torch._foreach_copy_(params, torch._foreach_mul(params, 0.5))
            torch._foreach_zero_([params[0][1]])
            torch._foreach_copy_([p.data for p in params], [p.detach() + 1 for p in params])
    assert_same_weights(model, plain)


@check
def a_gradient_may_be_assigned_in_any_placement(mesh):
    model, plain = sharded_twins(mesh, small)
    values = batch(0, shape=plain.first.weight.shape)
    for places in ([Replicate()] * mesh.ndim, [Replicate()] * (mesh.ndim - 1) + [Shard(1)], None):
        given = distribute_tensor(values, mesh, places) if places else values
        model.first.weight.grad, plain.first.weight.grad = given, values.clone()
        train_both(model, plain, 1)


@check
def state_dicts_and_optimizer_state_are_at_rest(mesh):
    model, plain = sharded_twins(mesh, small)
    backward_both(model, plain)
    found = []
    for each in model, plain:
        (optimizer := torch.optim.Adam(each.parameters())).step()
        weight, average = each.state_dict()["first.weight"], optimizer.state[each.first.weight]
        torch.manual_seed(1)
        weight[4].zero_(), average["exp_avg"][1:].zero_(), each.state_dict()["first.bias"].normal_()
        optimizer.state_dict()["state"][1]["exp_avg_sq"].uniform_()
        found.append([weight.norm().item(), average["exp_avg_sq"].sum().item()])
        optimizer.step()
    assert found[0] == pytest.approx(found[1], rel=1e-9)
    assert_same_weights(model, plain)


@check
def a_write_through_a_state_dict_from_before_sharding_is_refused_unless_it_is_loaded(mesh):
    model, plain = twins(small)
    state = model.state_dict()
    shard_blocks(model, mesh).double()  # a conversion swaps each parameter
    state["first.weight"].zero_(), plain.first.weight.data.zero_()
    model.load_state_dict(state)
    train_both(model, plain, 1)
    state["first.bias"].zero_()
    with pytest.raises(FSDPError, match=r"first\.bias .*before sharding"):
        model(batch(0))


@check
def a_load_inside_unsharded_is_kept(mesh):
    model, plain = sharded_twins(mesh, small)
    state = {name: value + 1 for name, value in plain.state_dict().items() if "first" in name}
    plain.load_state_dict(state, strict=False)
    for assign in True, False:
        with unsharded(model):
            model.load_state_dict(state, strict=False, assign=assign)
            model.head.weight.data.zero_()
        assert_same_weights(model, plain)


@check
def rows_follow_the_tensor_that_they_were_taken_from(mesh):
    model, plain = sharded_twins(mesh, small)
    rows = [each.first.weight.detach()[0] for each in (model, plain)]
    train_both(model, plain, steps=1)
    backward_both(model, plain)
    of_gradients = [each.first.weight.grad[0] for each in (model, plain)]
    backward_both(model, plain)
    for ours, theirs in rows, of_gradients:
        assert ours.sum().item() == pytest.approx(theirs.sum().item(), rel=1e-9)


@check
def torchs_own_clipping_is_right_and_one_rank_alone_logs_its_norm(mesh):
    model, plain = sharded_twins(mesh, small)
    backward_both(model, plain)
    ours, theirs = (nn.utils.clip_grad_norm_(each.parameters(), 0.01) for each in (model, plain))
    assert_same_gradients(model, plain)
    if dist.get_rank() == 0:
        assert ours.item() == pytest.approx(theirs.item(), rel=1e-12)
    assert ours.full_tensor().item() == pytest.approx(theirs.item(), rel=1e-12)


@check
def a_compiled_function_takes_weights_and_gradients_in_one_graph(mesh):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(weight, grad):
        weight.sub_(grad.sign(), alpha=0.1)

    model, plain = sharded_twins(mesh, small)
    backward_both(model, plain)
    for each in (model, plain):
        step(each.first.weight.detach(), each.first.weight.grad)
    assert_same_weights(model, plain)


# Writing


@check
def offloaded_shards_take_the_same_writes(mesh):
    model, plain = sharded_twins(mesh, small, offload_policy=CPUOffloadPolicy())
    with torch.no_grad():
        for weight in (model.first.weight, plain.first.weight):
            weight[1].zero_()
            weight[-2:] = batch(0, shape=(2, WIDTH))
            weight.mul_(batch(1, shape=(WIDTH, WIDTH)))
        assert torch.equal(model.first.weight.full_tensor(), plain.first.weight.cpu())
    assert_same_weights(model, plain)


@check
def a_write_between_a_forward_and_its_backward_is_refused(mesh):
    model, _ = sharded_twins(mesh, small)
    shard = model.first.weight
    loss = squared(model, 0)
    with torch.no_grad():
        shard[1].zero_()
    with pytest.raises(FSDPError, match="between a forward and its backward"):
        loss.backward()
    loss = squared(model, 0)
    with torch.no_grad():
        model.head.weight[0].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@check
def what_cannot_be_written_is_refused_and_changes_nothing(mesh):
    model, plain = sharded_twins(mesh, small)
    weight = model.first.weight
    with pytest.raises(FSDPError, match="that requires grad"):
        weight[0] = 0
    with pytest.raises(FSDPError, match="resize_token_embeddings"):
        weight.data = batch(0, shape=(WIDTH + 1, WIDTH))
    with pytest.raises(FSDPError, match="would resize"):
        weight.detach().resize_(WIDTH + 1, WIDTH)
    assert_same_weights(model, plain)


@check
def a_norm_can_be_changed_in_place_while_it_is_not_negative(mesh):
    model, plain = sharded_twins(mesh, small)
    ours, theirs = (each.first.weight.detach().norm(dim=0) for each in (model, plain))
    for norms in (ours, theirs):
        norms.data[1:].add_(1)
    with pytest.raises(FSDPError, match="cannot become negative"):
        ours.sub_(100)
    torch.testing.assert_close(ours.full_tensor(), theirs, rtol=1e-12, atol=0)


@check
def a_parameter_from_before_sharding_can_be_read_but_not_written(mesh):
    model, plain = twins(small)
    old = model.first.weight
    shard_blocks(model, mesh)
    for write in (
        lambda: nn.init.zeros_(old),
        lambda: nn.init.normal_(old),
        lambda: old.data.mul_(2),
        lambda: old.detach().T[0].zero_(),
        lambda: torch._foreach_zero_([old.data]),
    ):
        with pytest.raises(FSDPError, match=r"first\.weight as it was before sharding"):
            write()
    for twin in (copy.deepcopy(old), loaded(saved(old))):
        assert type(twin) is nn.Parameter
        assert torch.equal(twin.data.add_(0), plain.first.weight)
    assert torch.equal(old.detach().clone().add_(0), plain.first.weight)


@check
def pruning_after_sharding_trains_as_in_one_process(mesh):
    model, plain = sharded_twins(mesh, small)
    for each in (model, plain):
        prune.l1_unstructured(each.first, "weight", amount=0.4)
        prune.ln_structured(each.blocks[0].up, "weight", amount=3, n=2, dim=0)
    train_both(model, plain, steps=2)
    for each in (model, plain):
        prune.remove(each.first, "weight")
    train_both(model, plain, steps=1)


# Optimizers


class Watch(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        tensors = [t for arg in args for t in (arg if isinstance(arg, list) else [arg])]
        if function.__name__.startswith(("lerp_", "_foreach_lerp_", "_fused_")):
            self.calls.append({type(each) for each in tensors if isinstance(each, DTensor)})
        return function(*args, **kwargs or {})


@check
def torchs_optimizers_step_on_the_shards(mesh):
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        if mesh.device_type == "sim" and "fused" in options:
            continue
        model, plain = sharded_twins(mesh, small)
        ours, theirs = (torch.optim.AdamW(m.parameters(), **options) for m in (model, plain))
        backward_both(model, plain)
        kept = model.first.weight.grad
        with Watch() as watch:
            ours.step()
        theirs.step()
        assert watch.calls and not any(watch.calls)
        for grad in (kept, plain.first.weight.grad):
            grad[0].zero_()
        assert_same_gradients(model, plain)
        assert_same_weights(model, plain)


@check
def step_hooks_closures_and_subclasses_can_write_to_rows(mesh):
    class Pinning(torch.optim.SGD):
        def step(self, closure=None):
            self.param_groups[0]["params"][0].grad[3].zero_()
            return super().step(closure)

    def step(model, cls):
        weight, optimizer = model.first.weight, cls(model.parameters(), lr=0.1)
        optimizer.register_step_pre_hook(lambda *_: [weight.grad[0].zero_(), None][1])
        optimizer.register_step_post_hook(lambda *_: weight.data[1].zero_())
        optimizer.step(lambda: weight.grad[2].zero_())

    for cls in (torch.optim.SGD, Pinning):
        model, plain = sharded_twins(mesh, small)
        backward_both(model, plain)
        step(model, cls)
        step(plain, cls)
        assert_same_weights(model, plain)


# Loading


@check
def the_first_ranks_file_is_refused_where_other_shards_belong(mesh):
    model, plain = sharded_twins(mesh, small)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    train_both(model, plain, 1, optimizer=lambda p: torch.optim.SGD(p, momentum=0.9))
    backward_both(model, plain)
    optimizer.step()
    torch.optim.SGD(plain.parameters()).step()
    for each in (model, optimizer):
        files = of_all_ranks(saved(each.state_dict()))
        each.load_state_dict(loaded(files[dist.get_rank()]))
        if mesh.get_local_rank("shard"):
            with pytest.raises(FSDPError, match="another rank's shard"):
                each.load_state_dict(loaded(files[0]))
        else:
            each.load_state_dict(loaded(files[0]))
    assert_same_weights(model, plain)


@check
def files_hold_plain_dtensors(mesh):
    model, plain = sharded_twins(mesh, small)
    backward_both(model, plain)
    weight = model.first.weight
    found = loaded(saved([*model.state_dict().values(), weight, weight.grad, weight.data[0]]))
    assert {type(each) for each in found} == {DTensor}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(WIDTH, WIDTH)])
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.last.weight = self.first.weight

    def forward(self, x):
        return self.last(self.blocks[0](self.first(x)))


@check
def loading_by_assignment_keeps_ties(mesh):
    def broadcast(model, state):
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, {} if dist.get_rank() else state, options=options)

    def one_name(model, state):
        del state["last.weight"]
        model.load_state_dict(state, assign=True, strict=False)

    for load in (
        lambda model, state: model.load_state_dict(state, assign=True),
        one_name,
        broadcast,
    ):
        _, plain = twins(Tied)
        for model in (born_on_meta(Tied, mesh).double(), shard_blocks(Tied().double(), mesh)):
            twin = copy.deepcopy(plain)
            load(model, copy.deepcopy(twin.state_dict()))
            assert model.last.weight is model.first.weight
            train_both(model, twin, steps=1)


@check
def conversions_and_copies_stay_at_rest(mesh):
    model, plain = twins(lambda: nn.Linear(WIDTH, WIDTH))
    fully_shard(model, mesh=mesh)
    model, plain = (copy.deepcopy(each.float()).double() for each in (model, plain))
    for each in (model, plain):
        each.weight.data[0].zero_()
    train_both(model, plain, steps=1)


@check
def a_write_through_data_reaches_weights_that_are_kept_after_a_backward(mesh):
    model, plain = sharded_twins(mesh, small, reshard_after_forward=False)
    model.set_reshard_after_backward(False)
    for step in range(2):
        backward_both(model, plain, step)
        for each in model, plain:
            each.head.weight.data.mul_(2)
    assert_same_gradients(model, plain)


test_check = check.on((2, 2), slow=[(2,), (3,)])
