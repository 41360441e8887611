"""Parameters on meshes of their own, as in expert parallelism, and on a full mesh."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import fsdp_impl
from fsdp_impl import FSDPError, clip_grad_norm_, fully_shard
from support import wires
from support.engine import (
    WIDTH,
    Block,
    Stack,
    accumulate_both,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    batch,
    each_path,
    make_mesh,
    sgd,
    train_both,
    twins,
    whole,
)

try:
    from torch.distributed.fsdp import DataParallelMeshDims
    from torch.distributed.fsdp._fully_shard._fsdp_common import ShardPlacementResult
    from torch.distributed.fsdp._fully_shard._fsdp_init import _get_mesh_info
except ImportError:
    pytestmark = pytest.mark.skip("this torch has neither option")

EXPERTS = 4


class Mixture(nn.Module):
    """Row i of a batch goes to expert i, which with a `group` may be on another rank."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, WIDTH)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 3)
        self.register_buffer("gains", torch.arange(1.0, EXPERTS + 1), persistent=False)
        self.group, self.idle = None, ()

    def forward(self, x):
        rows, experts = self.swap(self.gate(x)), self.experts
        experts = experts.to_local() if isinstance(experts, DTensor) else experts
        rows = rows.view(-1, len(experts), WIDTH)
        outputs = [
            row if int(gain) - 1 in self.idle else gain * (row @ experts[index]).tanh()
            for index, (row, gain) in enumerate(zip(rows.unbind(1), self.gain_list, strict=True))
        ]
        return x + self.swap(torch.stack(outputs, 1).view(-1, WIDTH))

    @property
    def gain_list(self):
        return self.gains.tolist()

    def swap(self, rows):
        if self.group is None:
            return rows
        return all_to_all_single(torch.empty_like(rows), rows.contiguous(), group=self.group)


def expert_twins(dense, sparse, shard=fully_shard, dim=0, **options):
    """The last dimension of `sparse` divides the experts. The others are data-parallel."""
    model, plain = twins(lambda: Stack(depth=2, block=Mixture))
    among, info = sparse["ep"], _get_mesh_info(sparse[sparse.mesh_dim_names[:-1]])
    for block in model.blocks:
        block.experts = nn.Parameter(distribute_tensor(block.experts, among, [Shard(0)]))
        block.gains = block.gains.chunk(among.size())[among.get_local_rank()].clone()
        block.group = among.get_group()

    def place(param):
        return ShardPlacementResult(Shard(dim), info) if param.ndim == 3 else None

    for module in (*model.blocks, model):
        shard(
            module, mesh=dense, shard_placement_fn=place if module is not model else None, **options
        )
        module.set_gradient_divide_factor(dense.size())  # an expert has rows of several ranks
    return model, plain


def assert_same_shards(ours, theirs):
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert (a.device_mesh, a.placements) == (b.device_mesh, b.placements)
        assert a.device_mesh.mesh_dim_names == b.device_mesh.mesh_dim_names
        assert torch.equal(a.to_local(), b.to_local())


def expert_meshes(dense_shape, sparse_shape):
    world = make_mesh((dist.get_world_size(),), ("world",))
    dense = world._unflatten(0, dense_shape, ("replicate", "shard")[-len(dense_shape) :])
    names = ("replicate", "efsdp", "ep")[-len(sparse_shape) :]
    return dense, world._unflatten(0, sparse_shape, names)


def test_expert_parallelism_equals_one_process(ranks, tmp_path):
    def body():
        layouts = [((4,), (2, 2), 0), ((4,), (1, 4), 0), ((2, 2), (2, 1, 2), 0), ((4,), (2, 2), 1)]
        meshes = [(*expert_meshes(dense, sparse), dim) for dense, sparse, dim in layouts]
        for dense, sparse, dim in meshes:
            for _ in each_path():
                model, plain = expert_twins(dense, sparse, dim=dim)
                train_both(model, plain, steps=2)
            with model.no_sync():
                backward_both(model, plain)
            backward_both(model, plain, 1)
            norm = clip_grad_norm_(model.parameters(), 0.1)
            torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
            assert_same_gradients(model, plain)
            if not dim:  # FSDP2 needs other dimensions to divide evenly
                both = (expert_twins(dense, sparse, s)[0] for s in (fully_shard, fsdp.fully_shard))
                assert_same_shards(*both)

        optimizers = [torch.optim.AdamW(each.parameters(), 0.01) for each in (model, plain)]
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
        fsdp_impl.save_checkpoint(tmp_path / "saved", model, optimizers[0])
        model, _ = expert_twins(*meshes[1][:2])
        optimizers[0] = torch.optim.AdamW(model.parameters(), 0.01)
        fsdp_impl.load_checkpoint(tmp_path / "saved", model, optimizers[0])
        backward_both(model, plain, 2)
        for optimizer in optimizers:
            optimizer.step()
        assert_same_weights(model, plain)

    ranks(4, body, timeout=240)


@pytest.mark.parametrize("world", [4, pytest.param(8, marks=pytest.mark.slow)])
def test_expert_parallelism_across_hosts(ranks, world):
    """On eight ranks the experts have columns too. On four, each of their shards has a host."""

    def body():
        wires.use(host_of=lambda rank: 2 * rank // world)
        meshes = expert_meshes((world,), (world // 2, 2))
        for _ in each_path():
            for keep in (None, 2000):
                model, plain = expert_twins(*meshes, keep_gathered=keep)
                accumulate_both(model, plain)
        with model.no_sync():
            backward_both(model, plain)
        assert type(model.blocks[0].gate.weight.grad).__name__ == "ColumnGradient"

    ranks(world, body, timeout=240)


def test_a_rank_whose_experts_get_no_rows(ranks):
    """It is in the model's own all-to-all while the others want those experts' weights."""

    def body():
        for shape in ((2, 2), (1, 4)):
            meshes = expert_meshes((4,), shape)
            for reshard in (True, False):
                model, plain = expert_twins(*meshes, reshard_after_forward=reshard)
                for step, idle in enumerate([(2, 3), (0, 1, 2, 3), (0, 1), ()]):
                    model.zero_grad(), plain.zero_grad()
                    for block in (*model.blocks, *plain.blocks):
                        block.idle = idle
                    backward_both(model, plain, step)
                    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                        if ours.grad is None and theirs.grad is not None:
                            ours.grad = torch.zeros_like(ours)  # no rank with these shards used it
                    assert_same_gradients(model, plain)

    ranks(4, body, group_timeout=20)


def test_plain_experts_with_other_names_on_each_rank(ranks):
    def body():
        dense, sparse = expert_meshes((4,), (2, 2))
        own, info = sparse["ep"].get_local_rank(), _get_mesh_info(sparse["efsdp"])

        def make(widths):
            torch.manual_seed(0)
            first, experts = nn.Linear(WIDTH, WIDTH), [nn.Linear(WIDTH, each) for each in widths]
            return nn.Sequential(first).double(), [each.double() for each in experts]

        def shard(model, expert):
            model.add_module(f"expert{own}", expert)
            mine = set(expert.parameters())
            return fully_shard(
                model,
                mesh=dense,
                shard_placement_fn=lambda p: (
                    ShardPlacementResult(None, info) if p in mine else None
                ),
            )

        (model, experts), (plain, plain_experts) = make((3, 5)), make((3, 5))
        shard(model, experts[own])(batch(dist.get_rank())).square().mean().backward()
        for rank in range(4):
            (plain_experts[rank % 2](plain(batch(rank))).square().mean() / 4).backward()
        for param in plain_experts[own].parameters():
            param.grad *= 2  # the mean is over the two ranks that hold it
        plain.add_module(f"expert{own}", plain_experts[own])
        assert_same_gradients(model, plain)
        with pytest.raises(FSDPError, match="lies on only some of its unit's ranks"):
            clip_grad_norm_(model.parameters(), 1)
        with pytest.raises(FSDPError, match="lies on only some of its unit's ranks"):
            fsdp_impl.full_state_dict(model)

        model, experts = make((3, 6 if dist.get_rank() == 3 else 5))
        with pytest.raises(FSDPError, match=r"(?s)the ranks disagree.*expert1\.weight"):
            shard(model, experts[own])
        assert not isinstance(model[0].weight, DTensor)

    ranks(4, body, group_timeout=20)


def on_full_mesh(mesh, dims, shard=fully_shard):
    """Every parameter and activation is a DTensor on `mesh`, whose "tp" splits the hidden layer."""
    model, plain = twins(lambda: Stack(depth=2, block=lambda: Block(hidden=12)))
    model.head = plain.head = nn.Identity()
    split = {"up.weight": Shard(0), "up.bias": Shard(0), "down.weight": Shard(1)}
    for path, param in list(model.named_parameters()):
        placement = split.get(path.split(".", 2)[-1], Replicate())
        placements = [placement if name == "tp" else Replicate() for name in mesh.mesh_dim_names]
        owner, _, name = path.rpartition(".")
        distributed = nn.Parameter(distribute_tensor(param, mesh, placements))
        setattr(model.get_submodule(owner), name, distributed)
    for module in (*model.blocks, model):
        shard(module, mesh=mesh, dp_mesh_dims=dims)
        module.set_gradient_divide_factor(1)  # the loss is the whole batch's
    return model, plain


FULL_MESHES = [
    ({"dp": 2, "tp": 2}, {"shard": "dp"}),
    ({"tp": 2, "dp": 2}, {"shard": "dp"}),
    ({"dp": 2, "tp": 2}, {"replicate": "dp"}),
    ({"copies": 2, "dp": 2}, {"replicate": "copies", "shard": "dp"}),
    ({"dp": 2, "cp": 2, "tp": 1}, {"shard": ("dp", "cp")}),
    ({"copies": 2, "dp": 1, "cp": 2, "tp": 1}, {"replicate": "copies", "shard": ("dp", "cp")}),
]


def test_dp_mesh_dims_equals_one_process(ranks):
    def body():
        same_mesh = functools.cache(make_mesh)  # FSDP2 tells equal ones apart, and DTensor does not
        for sizes, names in FULL_MESHES:
            mesh, dims = same_mesh((*sizes.values(),), (*sizes,)), DataParallelMeshDims(**names)
            model, plain = on_full_mesh(mesh, dims)
            assert_same_shards(model, on_full_mesh(mesh, dims, fsdp.fully_shard)[0])
            rows = [Replicate() if name == "tp" else Shard(0) for name in sizes]
            optimizers = [sgd(each.parameters()) for each in (model, plain)]
            for step in range(3):
                model.set_requires_gradient_sync(step > 0)
                x = batch(step)
                model(distribute_tensor(x, mesh, rows)).square().sum().backward()
                plain(x).square().sum().backward()
                if step:
                    norm = clip_grad_norm_(model.parameters(), 1)
                    torch.testing.assert_close(
                        norm, nn.utils.clip_grad_norm_(plain.parameters(), 1)
                    )
                for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                    torch.testing.assert_close(whole(ours.grad), theirs.grad)
                for optimizer in optimizers * bool(step):
                    optimizer.step(), optimizer.zero_grad()
            torch.testing.assert_close(
                fsdp_impl.full_state_dict(model, rank0_only=False),
                plain.state_dict(),
                check_device=False,
            )

    ranks(4, body, timeout=240)


def test_dp_mesh_dims_refuses_what_has_no_meaning(ranks):
    def body():
        mesh = make_mesh((2, 1), ("dp", "tp"))
        layer, dims = nn.Linear(4, 4, bias=False), DataParallelMeshDims(shard="dp")
        with pytest.raises(FSDPError, match="dp_mesh_dims names 'data'"):
            fully_shard(layer, mesh=mesh, dp_mesh_dims=DataParallelMeshDims(shard="data"))
        with pytest.raises(FSDPError, match="dp_mesh_dims must be a DataParallelMeshDims"):
            fully_shard(layer, mesh=mesh, dp_mesh_dims="dp")
        with pytest.raises(FSDPError, match="weight must be a DTensor on the whole mesh"):
            fully_shard(layer, mesh=make_mesh((1, 2), ("dp", "tp")), dp_mesh_dims=dims)
        layer.weight = nn.Parameter(distribute_tensor(layer.weight, mesh, [Shard(0), Replicate()]))
        with pytest.raises(FSDPError, match="replicated over its data-parallel dimensions"):
            fully_shard(layer, mesh=mesh, dp_mesh_dims=dims)

    ranks(2, body)
