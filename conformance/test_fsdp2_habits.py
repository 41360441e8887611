"""What programs do because FSDP2 lets them. Each gives one process's result here too."""

import weakref

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint._state_dict_stager import StateDictStager
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from fsdp_impl import MixedPrecision, fully_shard
from support.checks import Checks
from support.engine import (
    WIDTH,
    Block,
    Stack,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    batch,
    each_size,
    sgd,
    shard_blocks,
    sharded_twins,
    squared,
    train_both,
    twins,
    whole,
)

check = Checks()


def each_twins(mesh, make=Stack):
    for _ in each_size():
        for reshard in None, False, True:
            yield sharded_twins(mesh, make, reshard_after_forward=reshard)


def with_reference_weights_swapped_in(model, index, write):
    def swap_in(values):
        for unit in (model, *model.blocks):
            getattr(unit, "reshard", tuple)()
        for param, value in zip(model.parameters(), values, strict=True):
            write(param, value)

    own = [param.data.clone() for param in model.parameters()]
    loss = squared(model, index)
    swap_in([3 * value for value in own])
    with torch.no_grad():
        reference = squared(model, index)
    swap_in(own)
    return loss * reference


@check
def reference_weights_are_swapped_in_between_a_forward_and_its_backward(mesh):
    def to_data(param, value):
        param.data.copy_(value)

    def to_shard(param, value):
        getattr(param, "_local_tensor", param).data.copy_(getattr(value, "_local_tensor", value))

    for write in to_data, to_shard:
        for model, plain in each_twins(mesh):
            train_both(
                model, plain, 2, lambda m, i, w=write: with_reference_weights_swapped_in(m, i, w)
            )


@check
def noise_is_taken_off_the_weights_before_the_backward(mesh):
    def loss(model, index):
        params = list(model.parameters())
        for param in params:
            param.data.add_(0.25)
        value = squared(model, index)
        for param in params:
            param.data.sub_(0.25)
        return value

    for model, plain in each_twins(mesh):
        train_both(model, plain, 2, loss)


@check
def the_weights_change_between_two_backwards_of_one_graph(mesh):
    for model, plain in each_twins(mesh):
        for each in model, plain:
            (loss := squared(each, 0)).backward(retain_graph=True)
            for param in each.parameters():
                param.data.mul_(1.5)
            loss.backward()
        assert_same_gradients(model, plain)


class Follows(Stack):
    """Its last block is a moving average of its first, through parameters that it has listed."""

    pairs = ()

    def forward(self, x):
        for teacher, student in self.pairs:
            teacher.data.lerp_(student.data, 0.5)
        return super().forward(x)


@check
def a_forward_moves_a_teacher_through_its_shards(mesh):
    for model, plain in each_twins(mesh, Follows):
        for each in model, plain:
            teacher, student = each.blocks[-1].requires_grad_(False), each.blocks[0]
            each.pairs = list(zip(teacher.parameters(), student.parameters(), strict=True))
        for step in range(4):
            for each in model, plain:
                squared(each, step).backward()
            assert_same_gradients(model, plain)
        assert_same_weights(model, plain)


@check
def a_backward_hook_steps_a_block_that_the_backward_has_passed(mesh):
    for model, plain in each_twins(mesh):
        for each in model, plain:
            optimizer = sgd(each.blocks[2].parameters())
            each.blocks[0].register_full_backward_pre_hook(
                lambda *_, optimizer=optimizer: optimizer.step() or optimizer.zero_grad()
            )
            for step in range(3):
                squared(each, step).backward()
        assert_same_gradients(model, plain)
        assert_same_weights(model, plain)


class ReadsAnInnerUnit(Stack):
    def forward(self, x):
        weight = self.blocks[1].up.weight
        if not isinstance(self, torch.distributed.fsdp.FSDPModule):
            return super().forward(x) * weight.detach().square().sum() * weight.detach().mean()
        with torch.no_grad():
            squares, mean = weight.to_local().square().sum(), weight.full_tensor().mean()
        dist.all_reduce(squares, group=self.shard_group)
        return super().forward(x) * squares * mean


@check
def a_forward_takes_the_weight_of_an_inner_unit_for_a_dtensor(mesh):
    model, plain = sharded_twins(mesh, ReadsAnInnerUnit)
    model.shard_group = mesh.get_group("shard")
    train_both(model, plain)


@check
def a_class_gets_another_forward_after_sharding(mesh):
    class Patched(Block):
        pass

    model, plain = sharded_twins(mesh, lambda: Stack(block=Patched))
    Patched.forward = lambda self, x: x - 3 * self.branch(x)
    train_both(model, plain)


@check
def the_third_class_of_a_unit_is_the_one_that_it_had(mesh):
    model, _ = sharded_twins(mesh)
    assert type(model).__mro__[2] is Stack and isinstance(model, torch.distributed.fsdp.FSDPModule)
    assert model.float().head.weight.dtype == torch.float32


class MakesAParameterOfItsWeight(Block):
    def forward(self, x):
        frozen = nn.Parameter(self.up.weight, requires_grad=False)
        doubled = type(self.up.weight)(2 * frozen.data, requires_grad=False)
        return super().forward(x) * doubled.data.mean()


@check
def a_weight_becomes_another_parameter(mesh):
    def loss(model, index):
        return squared(model, index) * nn.Parameter(model.head.weight, requires_grad=False).sum()

    train_both(*sharded_twins(mesh, lambda: Stack(block=MakesAParameterOfItsWeight)), loss=loss)


@check
def one_rank_calls_a_module_that_is_not_sharded(mesh):
    model, plain = twins()
    model.ignored = nn.Linear(WIDTH, WIDTH).double().requires_grad_(False)
    fully_shard(model, mesh=mesh, ignored_params=set(model.ignored.parameters()))
    model.attached = nn.Linear(WIDTH, WIDTH).double().requires_grad_(False)
    for step in range(2):
        backward_both(model, plain, step)
        if dist.get_rank() == 0:
            model.attached(model.ignored(batch(0)))
    del model.ignored, model.attached
    assert_same_gradients(model, plain)


@check
def a_probe_under_ddp_is_attached_after_sharding(mesh):
    model, plain = sharded_twins(mesh)
    probe, plain.probe = twins(lambda: nn.Linear(1, 2))
    model.probe = nn.parallel.DistributedDataParallel(probe)
    backward_both(model, plain, loss=lambda each, i: each.probe(each(batch(i))).square().mean())
    model.probe = probe
    assert_same_gradients(model, plain)


@check
def torch_clips_ignored_parameters_too_under_implicit_replication(mesh):
    model, plain = twins()
    shard_blocks(model, mesh, ignored_params={model.first.bias})
    for each in model, plain:
        squared(each, 0).backward()
        with implicit_replication():
            assert whole(nn.utils.clip_grad_norm_(each.parameters(), 0.01)) > 0.01
    assert not isinstance(model.first.bias.grad, DTensor)
    assert_same_gradients(model, plain)


@torch.no_grad()
def evaluate(model):
    squared(model, 0)
    return model.state_dict()["first.weight"]


@check
def a_copy_of_a_weight_follows_its_own_writes(mesh):
    model, _ = sharded_twins(mesh)
    for write in lambda t: torch._foreach_zero_([t]), lambda t: t.to_local().zero_():
        write(copy := evaluate(model).clone())
        assert whole(copy.mean()) == copy.max().item() == 0


@check
def what_is_computed_from_weights_holds_them_only_until_the_next_forward(mesh):
    model, _ = sharded_twins(mesh)
    first = weakref.ref(weight := evaluate(model))
    average = weight.clone()
    for _ in range(2):
        weight = evaluate(model)
        average = 0.9 * average + 0.1 * weight
    last = weakref.ref(weight)
    del weight
    assert first() is None
    model.float()
    assert last() is None


@check
def torch_stages_views_and_results_of_weights(mesh):
    model, plain = sharded_twins(mesh)
    ours, theirs = ([(w := evaluate(m)).t(), w[:4], w.float(), 2 * w] for m in (model, plain))
    staged = StateDictStager().stage(ours)
    torch.testing.assert_close([whole(each + 0) for each in staged], theirs)


@check
def a_whole_tensor_in_an_optimizers_sharded_state_stays_whole(mesh):
    model, _ = sharded_twins(mesh)
    optimizer, weight = torch.optim.AdamW(model.parameters()), model.first.weight
    squared(model, 0).backward(), optimizer.step()
    optimizer.state[weight]["mask"] = torch.ones(weight.shape)
    optimizer.load_state_dict(optimizer.state_dict())
    assert type(optimizer.state[weight]["mask"]) is torch.Tensor


@check
def running_statistics_are_in_the_compute_dtype(mesh):
    model, plain = twins(lambda: nn.Sequential(nn.Linear(WIDTH, 4), nn.BatchNorm1d(4)), torch.float)
    for buffer in model[1].running_mean, model[1].running_var:
        buffer.data = buffer.data.bfloat16()
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecision(torch.bfloat16))
    x = batch(0, torch.bfloat16)
    assert torch.equal(model(x), plain.bfloat16()(x))


test_check = check.on((2,), slow=[(3,), (2, 2)])
