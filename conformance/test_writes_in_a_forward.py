"""A forward that writes to weights, the same on all ranks, changes them as in one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from fsdp_impl import CPUOffloadPolicy, FSDPError, MixedPrecision
from support import wires
from support.engine import (
    LIKE_A_LARGE_MODEL,
    Block,
    Stack,
    assert_same_gradients,
    assert_same_weights,
    batch,
    each_path,
    on_mesh,
    sharded_twins,
)

ALSO_HSDP = pytest.param((2, 2), marks=pytest.mark.slow)


def pairs(model):
    return zip(model.blocks[1].parameters(), model.blocks[0].parameters(), strict=True)


def in_place(model):
    for teacher, student in pairs(model):
        teacher.mul_(0.999).add_(student, alpha=0.001)


def through_data(model):
    for teacher, student in pairs(model):
        teacher.data.copy_(0.999 * teacher.data + 0.001 * student.detach())


def by_name(model):
    model.blocks[1].up.weight.lerp_(model.blocks[0].up.weight, 0.001)


def all_at_once(model):
    teachers, students = ([p.data for p in each] for each in zip(*pairs(model), strict=True))
    torch._foreach_lerp_(teachers, students, 0.001)


def from_a_kept_list(model):
    for teacher, student in vars(model).setdefault("kept", list(pairs(model))):
        teacher.lerp_(student, 0.001)


def by_assigning_data(model):
    for teacher, student in pairs(model):
        teacher.data = 0.999 * teacher.data + 0.001 * student.data


def by_rows(model):
    model.blocks[1].up.weight[3:8] *= 0.5
    model.head.weight.clamp_(-0.2, 0.2)


ELEMENTWISE = [in_place, through_data, by_name, all_at_once, from_a_kept_list]


class Distilling(Stack):
    def __init__(self, update, late=False):
        super().__init__(2)
        self.blocks[1].requires_grad_(False)
        self.update, self.late = torch.no_grad()(update), late

    def forward(self, x, first=True, last=True):
        x = self.first(x)
        if first and not self.late:
            self.update(self)
        with torch.no_grad():
            target = self.blocks[1](x)
        x = self.blocks[0](x)
        if last and self.late:
            self.update(self)
        return self.head(x - target)


def train(model, plain):
    """The reference writes once for all the microbatches that the ranks share out."""
    world, rank = dist.get_world_size(), dist.get_rank()
    for step in range(3):
        model(batch(step * world + rank)).square().mean().backward()
        outputs = [plain(batch(step * world + r), r == 0, r == world - 1) for r in range(world)]
        torch.cat(outputs).square().mean().backward()
        assert_same_gradients(model, plain)
        for each in (model, plain):
            with torch.no_grad():
                for param in each.parameters():
                    if param.grad is not None:
                        param.sub_(param.grad, alpha=0.05)
            each.zero_grad()
    assert_same_weights(model, plain)


@pytest.mark.parametrize("shape", [(1,), (2, 1), (3,), ALSO_HSDP], ids=str)
def test_a_teacher_follows_its_student(ranks, shape):
    def body(mesh):
        for sizes in (None, LIKE_A_LARGE_MODEL):
            wires.use_sizes(sizes)
            for update in (*ELEMENTWISE, by_assigning_data, by_rows):
                train(*sharded_twins(mesh, partial(Distilling, update)))
            train(*sharded_twins(mesh, lambda: Distilling(in_place, late=True)))
            offload = CPUOffloadPolicy()
            train(*sharded_twins(mesh, lambda: Distilling(by_rows), offload_policy=offload))

    on_mesh(ranks, shape, body)


def test_a_write_is_seen_however_far_ahead_its_weight_was_gathered(ranks):
    def body():
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        for update in (by_name, through_data):
            model, plain = sharded_twins(make=partial(Distilling, update))
            for unit in (model, *model.blocks):
                unit.set_modules_to_forward_prefetch([model, *model.blocks])
            for _ in range(3):
                train(model, plain)

    ranks(2, body)


def with_gradients_on(model):
    with torch.enable_grad():
        for teacher, student in pairs(model):
            teacher.data.mul_(0.999).add_(0.001 * student.data)


@pytest.mark.parametrize("shape", [(3,), ALSO_HSDP], ids=str)
def test_under_mixed_precision_a_teacher_follows_in_the_stored_dtype(ranks, shape):
    def body(mesh):
        policy = MixedPrecision(torch.bfloat16)
        for sizes in (None, LIKE_A_LARGE_MODEL):
            wires.use_sizes(sizes)
            for update in (*ELEMENTWISE, with_gradients_on):
                make = partial(Distilling, update)
                model, plain = sharded_twins(mesh, make, mp_policy=policy)
                for step in range(3):
                    output = model(batch(step))
                    output.sum().backward()
                    plain(batch(step))
                    rounded = Distilling(lambda _: None).bfloat16()
                    rounded.load_state_dict(plain.state_dict())
                    assert torch.equal(output, rounded(batch(step, torch.float64).bfloat16()))
                assert_same_weights(model, plain)

    on_mesh(ranks, shape, body)


class Clamping(Block):
    def forward(self, x):
        self.up.weight.data.clamp_(-0.2, 0.2)
        return super().forward(x)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_layer_clamps_its_own_weight(ranks, reentrant):
    class Around(Stack):
        def forward(self, x, *_):
            x = self.first(x)
            for block in (*self.blocks, self.blocks[0]):
                x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
            return self.head(x)

    def body():
        for _ in each_path():
            train(*sharded_twins(make=lambda: Around(block=Clamping)))

    ranks(2, body)


def test_a_write_after_a_use_fails_the_backward_as_in_one_process(ranks):
    def body():
        for _ in each_path():
            for model in sharded_twins(make=lambda: Distilling(in_place, late=True)):
                model.update = torch.no_grad()(lambda m: m.blocks[0].down.weight.mul_(2))
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    model(batch(0)).sum().backward()

    ranks(2, body)


def a_row_for_each_rank(model):
    model.blocks[1].up.weight[dist.get_rank()] = 0


def a_column_for_each_rank(model):
    model.blocks[1].up.weight.data.zero_()[:, dist.get_rank()] = 1


def on_one_rank(model):
    if dist.get_rank() == 0:
        model.blocks[1].up.weight.mul_(2)


def on_a_rank_that_does_not_own_the_row(model):
    if dist.get_rank() == 0:
        model.blocks[1].up.weight[-1] = 0


def test_writes_that_differ_between_ranks_are_refused_on_all(ranks):
    def body():
        updates = a_row_for_each_rank, a_column_for_each_rank, on_one_rank
        for update in (*updates, on_a_rank_that_does_not_own_the_row):
            model, _ = sharded_twins(make=partial(Distilling, update))
            with pytest.raises(
                FSDPError, match=r"wrote to blocks\.1\.up\.weight, but not the same"
            ):
                model(batch(0))
                model.state_dict()  # on a device, the verdict comes later

    ranks(2, body)


def test_a_write_to_a_rounded_copy_is_found_in_any_forward_whoever_makes_it(ranks):
    def body():
        model, _ = sharded_twins(mp_policy=MixedPrecision(torch.float32))
        model.head.register_forward_pre_hook(lambda m, _: setattr(m.bias, "data", m.bias + 0))
        for _ in range(2):  # the same values are no write
            model(batch(0))
        spelling = "da" + "ta"
        model.first.register_forward_hook(lambda m, *_: getattr(m.weight, spelling).zero_()[0])
        with pytest.raises(FSDPError, match=r"wrote to first\.weight, and the shards cannot"):
            model(batch(0))
            model.state_dict()

    ranks(2, body)


def through_numpy(weight):
    weight.detach().numpy()[-1, -1] += 1


def through_a_views_data(weight):
    torch.narrow(weight, 0, 0, 1).data.neg_()


def through_dlpack(weight):
    torch.from_dlpack(weight.detach())[3, 3] = 0


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_write_that_leaves_no_trace_is_found_in_any_pass(ranks, in_backward):
    def body():
        on_cpu = torch.get_default_device().type == "cpu"
        for write in [through_a_views_data, *[through_numpy, through_dlpack] * on_cpu]:
            model, _ = sharded_twins()
            for index in range(4):
                model(batch(index)).sum().backward()

            def hook(layer, _, output, write=write):
                weight = layer.weight
                output.register_hook(lambda _: write(weight)) if in_backward else write(weight)

            model.blocks[1].up.register_forward_hook(hook)
            with pytest.raises(FSDPError) as raised:
                model(batch(0)).sum().backward()  # the fifth, which is not among those sampled
                model(batch(0))
                model.state_dict()
            yield str(raised.value)

    for messages in zip(*ranks(2, lambda: list(body())), strict=True):
        assert any("wrote to blocks.1.up.weight" in message for message in messages)


def test_writes_in_a_backward_that_differ_between_ranks_are_refused_on_all(ranks):
    def body():
        def hook(layer, _, output):
            bias = layer.bias
            output.register_hook(lambda _: bias.data.add_(dist.get_rank()) is None or None)

        model, _ = sharded_twins()
        model.blocks[1].up.register_forward_hook(hook)
        model(batch(0)).sum().backward()
        with pytest.raises(FSDPError, match="not the same on every rank"):
            model(batch(0))
            model.state_dict()

    ranks(2, body)
