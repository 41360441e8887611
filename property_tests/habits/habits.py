"""What layers of real models do with their weights. Each is right in one process.

A habit takes a layer and its input. The layer's `w` and `gain` are open to all habits. A weight
with the name of a habit is for that habit alone. Some are right in one process only for a single
use in a backward. Unless `layer.shared` is given, those take the plain way to the same value.
"""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

HABITS = {}


def habit(function):
    HABITS[function.__name__] = function
    return function


def once(layer, name, make):
    if name not in layer.notes:
        layer.notes[name] = make()
    return layer.notes[name]


class Product(Function):
    """`x @ weight.T`. `deliver` says what becomes of the weight's gradient."""

    @staticmethod
    def forward(ctx, x, weight, saves, deliver):
        ctx.save_for_backward(x, *[weight] * saves)
        ctx.weight, ctx.deliver = None if saves else weight, deliver
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight, *_ = *ctx.saved_tensors, ctx.weight
        of_weight = ctx.deliver(weight, gradient.T @ x) if ctx.needs_input_grad[1] else None
        return gradient @ weight, of_weight, None, None


@habit
def linear(layer, x):
    return F.linear(x, layer.w, layer.gain)


@habit
def function_saves_it(layer, x):
    return Product.apply(x, layer.w, True, lambda weight, gradient: gradient)


@habit
def function_keeps_it(layer, x):
    return Product.apply(x, layer.w, False, lambda weight, gradient: gradient)


@habit
def function_fills_a_shared_buffer(layer, x):
    def deliver(weight, gradient):
        if layer.shared is None:
            return gradient
        return layer.shared.setdefault("buffer", gradient.clone()).copy_(gradient)

    return Product.apply(x, layer.function_fills_a_shared_buffer, True, deliver)


@habit
def function_adds_to_grad(layer, x):
    def deliver(weight, gradient):
        weight.grad = gradient if weight.grad is None else weight.grad + gradient

    return Product.apply(x, layer.function_adds_to_grad, False, deliver)


class _Extension(Function):
    """Hands the weight on `ctx` to C++, which knows no `__torch_function__`."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x.detach(), weight
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        with torch._C.DisableTorchFunction():
            return gradient @ ctx.weight, gradient.T @ ctx.x


@habit
def extension_keeps_it(layer, x):
    """Outside a unit `w` may be tied to an inner unit's weight, which C++ may not be handed."""
    return _Extension.apply(x, layer.w if layer.spec.is_unit else layer.plain.weight)


class _InTiles(Function):
    """Runs a backward of its own for each tile. `around` says what is done for each."""

    @staticmethod
    def forward(ctx, function, around, x):
        ctx.function, ctx.around = function, around
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        tiles = [tile.detach().requires_grad_() for tile in ctx.saved_tensors[0].chunk(3)]
        for tile, slope in zip(ctx.around(tiles), gradient.chunk(3), strict=True):
            with torch.enable_grad():
                ctx.function(tile).backward(slope)
        return None, None, torch.cat([tile.grad for tile in tiles])


@habit
def hooks_add_up_its_tiles(layer, x):
    weight = layer.hooks_add_up_its_tiles

    def add_up(terms, is_last, gradient):
        terms.append(gradient.clone())
        if is_last:
            weight.grad = None
            return sum(terms)

    def with_hooks(tiles):
        terms = []
        for tile in tiles:
            with weight.register_hook(partial(add_up, terms, tile is tiles[-1])):
                yield tile

    around = with_hooks if layer.shared is not None and weight.requires_grad else iter
    return _InTiles.apply(lambda tile: tile @ layer.hooks_add_up_its_tiles, around, x)


@habit
def shares_a_gradient_that_is_scaled(layer, x):
    position, h = layer.shares_a_gradient_that_is_scaled, x * 2
    if h.requires_grad:
        h.register_hook(lambda g: g * 3 if layer.shared is None else g.mul_(3))
    return h + (
        position if h.shape == position.shape else position.repeat(len(h) // len(position), 1)
    )


@habit
def takes_a_gradient(layer, x):
    return torch.func.grad(lambda h: (h @ layer.w).sin().sum())(x.detach())


@habit
def maps_over_rows(layer, x):
    return torch.vmap(lambda row: layer.w @ row)(x)


@habit
def hooks_it_once(layer, x):
    if layer.w.requires_grad:
        once(layer, "hook", lambda: layer.w.register_hook(lambda g: g if g is None else g.tril()))
    return x @ layer.w


@habit
def marks_it_once(layer, x):
    once(layer, "mark", lambda: setattr(layer.gain, "factor", 1.5))
    return x * layer.gain.factor


@habit
def asks_for_its_type(layer, x):
    gain = layer.gain
    return x * gain if isinstance(gain, nn.Parameter) and gain.is_leaf else x


@habit
def finds_it_by_identity(layer, x):
    return x @ next(each for each in layer.parameters() if each is layer.w)


@habit
def sums_all_parameters(layer, x):
    return x + sum(each.mean() for name, each in layer.named_parameters() if "_" not in name)


@habit
def caches_by_version(layer, x):
    return x + once(layer, layer.gain._version, lambda: layer.gain.detach().cos())


@habit
def keeps_a_reference(layer, x):
    return x * once(layer, "reference", lambda: layer.gain)


@habit
def keeps_an_alias(layer, x):
    return x + once(layer, "alias", lambda: layer.w.detach()[1]).clone()


@habit
def reads_a_neighbour(layer, x):
    return x @ layer.neighbour().w.T


@habit
def keeps_a_neighbours_weight(layer, x):
    return x * once(layer, "neighbour", lambda: layer.neighbour().gain)


@habit
def freezes_it_for_one_call(layer, x):
    weight = layer.freezes_it_for_one_call
    trainable, x = weight.requires_grad, x @ weight.clone()
    x = x @ weight.requires_grad_(False).clone()
    return x @ weight.requires_grad_(trainable).clone()


@habit
def copies_it(layer, x):
    return x + copy.deepcopy(layer.gain).detach()


@habit
def calls_a_parametrized_child(layer, x):
    return layer.child(x)


class _Shifted(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = [shift]

    def forward(self, weight):
        return weight + self.shift[0]


@habit
def parametrizes_for_one_call(layer, x):
    parametrize.register_parametrization(layer.shifted, "weight", _Shifted(layer.gain), unsafe=True)
    try:
        return layer.shifted(x)
    finally:
        parametrize.remove_parametrizations(layer.shifted, "weight", leave_parametrized=False)


@habit
def swaps_it_for_one_call(layer, x):
    return torch.func.functional_call(layer.plain, {"weight": layer.w * layer.plain.weight}, x)


@habit
def runs_a_neighbours_child_with_it(layer, x):
    return torch.func.functional_call(layer.neighbour().plain, {"weight": layer.w}, x)


@habit
def swaps_its_data_for_one_call(layer, x):
    weight = layer.swaps_its_data_for_one_call
    values, weight.data = weight.data, weight.data.sign()
    y = x + weight.mean(0)
    weight.data = values
    return y


@habit
def clamps_it(layer, x):
    layer.clamps_it.data.clamp_(-0.3, 0.3)
    return x @ layer.clamps_it


@habit
def decays_it_in_a_backward(layer, x):
    weight, x = layer.decays_it_in_a_backward, x * 1
    if x.requires_grad:
        x.register_hook(torch.no_grad()(lambda _: (weight.mul_(0.9), None)[1]))
    return x + weight.mean(0)


@habit
def writes_without_a_trace(layer, x):
    """Only in a forward after the training, which must raise."""
    if layer.is_trained:
        row = layer.writes_without_a_trace[1].data
        (torch.from_numpy(row.numpy()) if row.is_cpu else row).fill_(0.25)
    return x + layer.writes_without_a_trace.mean(0)


@habit
def makes_a_teacher_follow(layer, x):
    with torch.no_grad():
        layer.neighbour().teacher.copy_(layer.gain).mul_(0.5)
    return x + layer.neighbour().teacher


class _Recompute(Function):
    """A hand-written checkpoint, which takes the parameters as inputs."""

    @staticmethod
    def forward(ctx, function, saves, x, *params):
        ctx.function, ctx.params = function, () if saves else params
        ctx.save_for_backward(x, *params * saves)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x, *params = *ctx.saved_tensors, *ctx.params
        with torch.enable_grad():
            y = ctx.function(x := x.detach().requires_grad_())
        return None, None, *torch.autograd.grad(y, [x, *params], gradient, allow_unused=True)


def _by_hand(saves):
    def wrapper(layer, function, x):
        other = layer.neighbour()
        reachable = dict.fromkeys([*layer.parameters(), other.w, other.gain, other.plain.weight])
        return _Recompute.apply(function, saves, x, *(p for p in reachable if p.requires_grad))

    return wrapper


WRAPPERS = {
    "nothing": lambda layer, function, x: function(x),
    "checkpoint": lambda layer, function, x: checkpoint(function, x, use_reentrant=False),
    "reentrant": lambda layer, function, x: checkpoint(function, x, use_reentrant=True),
    "by_hand_keeping": _by_hand(False),
    "by_hand_saving": _by_hand(True),
    "tiled": lambda layer, function, x: _InTiles.apply(function, iter, x),
}

# How the model is called. Each gives a row for each row of `x`.
# Derivatives are scaled down, or training on them would be chaotic and amplify rounding.
TRANSFORMS = {
    "nothing": lambda model, x: model(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (torch.ones_like(x),))[1] / 10,
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).sum())(x) / 10,
    "vjp": lambda model, x: torch.func.vjp(model, x)[1](x)[0] / 10,
    "vmap": lambda model, x: torch.vmap(model)(x[:, None])[:, 0],
}
