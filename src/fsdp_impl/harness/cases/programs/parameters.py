"""Parameters that are shared, oddly shaped, or read and written outside their module."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fsdp_impl.harness.cases.catalogue import case
from fsdp_impl.harness.cases.programs import kit
from fsdp_impl.harness.cases.programs.kit import data, error, module, net, shard, train
from fsdp_impl.harness.cases.run import CaseRun

ONE_UNIT_PER_TIE = "a shared parameter must sit in one unit"
INSIDE_FORWARD = "a unit's weights are whole only inside its own forward"
NO_DEEPCOPY = "refuses deepcopy"


def _language_model(**options: Any) -> Any:
    embedding, head = nn.Embedding(7, kit.WIDTH, **options), nn.Linear(kit.WIDTH, 7, bias=False)
    return module(kit.chain, a=embedding, b=kit.block(), head=head)


def _train_on_tokens(run: CaseRun, model: Any) -> None:
    train(run, model, lambda rank, step: error(model(kit.tokens(rank, step))) / 10)


def _tied() -> Any:
    model = _language_model()
    model.head.weight = model.a.weight
    return model


@case()
def tie_inside_a_unit(run: CaseRun) -> None:
    model = _tied()
    _train_on_tokens(run, run.shard(model, model.b))


@case()
def tie_inside_a_list_unit(run: CaseRun) -> None:
    model = _tied()
    _train_on_tokens(run, run.shard(model, model.b, [model.a, model.head]))


@case(fsdp2_limit=ONE_UNIT_PER_TIE)
def tie_across_two_units(run: CaseRun) -> None:
    model = _tied()
    _train_on_tokens(run, run.shard(model, model.a, model.b, model.head))


@case(fsdp2_limit=ONE_UNIT_PER_TIE)
def tie_between_a_unit_and_the_root(run: CaseRun) -> None:
    _train_on_tokens(run, shard(run, _tied()))


@case(fsdp2_limit=ONE_UNIT_PER_TIE)
def layer_shared_by_two_units(run: CaseRun) -> None:
    model = net()
    model.b[2] = model.a[2]
    train(run, shard(run, model))


@case(fsdp2_limit=ONE_UNIT_PER_TIE)
def tie_made_after_sharding(run: CaseRun) -> None:
    model = shard(run, _language_model())
    model.head.weight = model.a.weight
    _train_on_tokens(run, model)


@case(fsdp2_limit="refuses 0-dim parameters")
def scalar_temperature(run: CaseRun) -> None:
    model = net(lambda self, x: kit.chain(self, x) * self.heat.tanh(), heat=kit.weight())
    train(run, shard(run, model))


# The float32 half is rounded in another order on each mesh: 100 times its precision.
@case(tolerance=100 * 2**-24, fsdp2_limit="a unit's trainable parameters must share a dtype")
def two_dtypes_in_one_unit(run: CaseRun) -> None:
    mixed = module(
        lambda self, x: self.g(self.f(x.float()).double()), f=kit.linear().float(), g=kit.linear()
    )
    train(run, shard(run, net(a=mixed)))


@case()
def fewer_rows_than_ranks_and_no_rows(run: CaseRun) -> None:
    thin = module(
        lambda self, x: x * self.row + self.none.sum(),
        row=kit.weight(1, kit.WIDTH),
        none=kit.weight(0, kit.WIDTH),
    )
    train(run, shard(run, net(a=thin)))


@case()
def frozen_integer_parameter(run: CaseRun) -> None:
    codes = nn.Parameter(torch.arange(kit.WIDTH, dtype=torch.int8), requires_grad=False)
    unit = module(lambda self, x: self.f(x) * self.codes / 4, f=kit.block(), codes=codes)
    train(run, shard(run, net(a=unit)))


@case(fsdp2_limit="refuses parameters that are not contiguous")
def channels_last_convolution(run: CaseRun) -> None:
    convolution = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    unit = module(
        lambda self, x: self.f(x[None, :, :, None] * x[None, :, None]).mean((2, 3)), f=convolution
    )
    train(run, shard(run, net(a=unit)))


@case()
def embedding_with_sparse_gradients(run: CaseRun) -> None:
    model = shard(run, _language_model(sparse=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    run.loss(lambda rank: error(model(kit.tokens(rank)))).backward()
    optimizer.step()
    run.record_weights(model)


@case()
def parametrized_weight(run: CaseRun) -> None:
    train(run, shard(run, net(a=nn.utils.parametrizations.weight_norm(kit.linear()))))


@case(fsdp2_limit=INSIDE_FORWARD)
def parent_reads_a_childs_weight(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        x = kit.chain(self, x + self.a[2].bias)
        return x @ self.a[0].weight.T

    train(run, shard(run, net(forward)))


@case(fsdp2_limit=INSIDE_FORWARD)
def attention_reads_its_sharded_projection(run: CaseRun) -> None:
    model = net(
        lambda self, x: self.head(self.a(x, x, x)[0]), a=nn.MultiheadAttention(kit.WIDTH, 1)
    )
    train(run, run.shard(model, model.a.out_proj, model.a))


@case(fsdp2_limit=INSIDE_FORWARD)
def recomputation_reads_a_childs_weight(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        def project(x: Tensor) -> Tensor:
            return F.linear(x, self.a.weight).tanh()

        x = checkpoint(project, self.head(x), use_reentrant=False)
        return checkpoint(project, self.b(x), use_reentrant=True)

    train(run, shard(run, net(forward, a=kit.linear())))


@case(fsdp2_limit=INSIDE_FORWARD)
def forward_loops_over_all_parameters(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        return kit.chain(self, x) + sum(p.square().sum() for p in self.parameters()) / 100

    train(run, shard(run, net(forward)))


@case(fsdp2_limit=INSIDE_FORWARD)
def parent_calls_a_part_of_a_unit(run: CaseRun) -> None:
    train(run, shard(run, net(lambda self, x: self.head(self.b.forward(self.a[2](self.a[0](x)))))))


@case(refused="A gradient reached w as it was before sharding", fsdp2_limit=INSIDE_FORWARD)
def weights_held_in_a_plain_list(run: CaseRun) -> None:
    unit = module(lambda self, x: x * self.held[0], w=kit.weight(kit.WIDTH))
    unit.held = [unit.w]
    train(run, shard(run, net(a=unit)))


@kit.case_on_net()
def inner_unit_called_on_its_own(run: CaseRun, model: Any) -> None:
    train(run, model, lambda rank, step: error(model.a(model(data(rank, step)))))


@case()
def attribute_on_a_parameter(run: CaseRun) -> None:
    model = net(a=module(lambda self, x: x * self.w * getattr(self.w, "gain", 1), w=kit.ones()))
    model.head.bias.no_decay = True
    model.a.w.gain = 2
    train(run, shard(run, model))
    run.record("no_decay", getattr(model.head.bias, "no_decay", None))


@kit.case_on_net(fsdp2_limit=NO_DEEPCOPY)
def average_of_weights_in_a_deep_copy(run: CaseRun, model: Any) -> None:
    average = torch.optim.swa_utils.AveragedModel(model)
    train(run, model, after_step=lambda step: average.update_parameters(model))
    kit.evaluate(run, average, "of the average")


@case(fsdp2_limit=NO_DEEPCOPY)
def deep_copy_trains_on_its_own(run: CaseRun) -> None:
    model = _tied()
    run.shard(model, model.b)
    run.loss(lambda rank: error(model(kit.tokens(rank)))).backward()
    model.zero_grad()
    _train_on_tokens(run, copy.deepcopy(model))
    run.record_weights(model, "of the original")
    run.record_gradients(model, "of the original")


@kit.case_on_net(fsdp2_limit="plain tensors are loaded by set_model_state_dict")
def load_state_dict_of_plain_tensors(run: CaseRun, model: Any) -> None:
    train(run, model, after_step=lambda step: model.load_state_dict(net().state_dict()))


@kit.case_on_net()
def load_state_dict_that_assigns(run: CaseRun, model: Any) -> None:
    model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}, assign=True)
    train(run, model)


@case()
def embedding_renormalises_its_weight(run: CaseRun) -> None:
    model = shard(run, _language_model(max_norm=1.0))
    with torch.no_grad():
        for rank in run.ranks:
            model(kit.tokens(0))
            run.record(f"output for rank {rank}", model(kit.tokens(0)))
    run.record_weights(model)


@case(refused="a.weight, but not the same on every rank")
def embedding_renormalises_other_rows_on_each_rank(run: CaseRun) -> None:
    model = shard(run, _language_model(max_norm=1.0))
    with torch.no_grad():
        for rank in run.ranks:
            model(torch.tensor([6 - rank]))
    run.record_weights(model)


@case()
def forward_clamps_its_weight_through_data(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        self.w.data.clamp_(-0.1, 0.1)
        return x * self.w

    train(run, shard(run, net(a=module(forward, w=kit.weight(kit.WIDTH)))))


@kit.case_on_net()
def data_of_a_parameter_is_replaced(run: CaseRun, model: Any) -> None:
    def halve(step: int) -> None:
        for parameter in model.parameters():
            parameter.data = parameter.data / 2

    train(run, model, after_step=halve)


@kit.case_on_net()
def weights_initialised_and_clamped_after_sharding(run: CaseRun, model: Any) -> None:
    nn.init.constant_(model.a[0].weight, 0.3)
    clamp = torch.no_grad()(lambda step: [p.clamp_(-0.2, 0.2) for p in model.parameters()])
    train(run, model, after_step=clamp)


def _clip_thin(run: CaseRun, order: float) -> None:
    model = shard(run, net(head=nn.Linear(kit.WIDTH, 1), c=kit.block()))
    train(run, model, before_step=lambda step: kit.clip(run, model, step, order))


@case()
def infinity_norm_with_an_empty_shard(run: CaseRun) -> None:
    _clip_thin(run, math.inf)


@case()
def one_norm_with_an_empty_shard(run: CaseRun) -> None:
    _clip_thin(run, 1.0)


@case()
def forward_resets_its_weight_in_one_step_only(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor, reset: bool) -> Tensor:
        if reset:
            self.w.data[0] = 0
        return x * self.w

    unit = module(forward, w=kit.weight(kit.WIDTH))
    model = shard(run, net(lambda self, x, reset: self.head(self.a(x, reset)), a=unit))
    train(run, model, lambda rank, step: error(model(data(rank, step), step == 2)))


@case()
def forward_replaces_the_data_of_its_weight(run: CaseRun) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        self.w.data = self.w.data.clamp(-0.1, 0.1)
        return x + self.w

    train(run, shard(run, net(a=module(forward, w=kit.weight(kit.WIDTH)))))


@case()
def root_returns_its_weight_for_the_loss(run: CaseRun) -> None:
    model = shard(run, net(lambda self, x: (self.b(self.a(x)), self.head.weight)))
    train(run, model, lambda rank, step: error(F.linear(*model(data(rank, step)))))


@case(fsdp2_limit="a unit belongs to one root")
def unit_shared_by_two_models(run: CaseRun) -> None:
    first = net()
    second = net(a=first.a)
    shard(run, first)
    run.shard(second, second.b)
    train(run, nn.Sequential(first, second))
