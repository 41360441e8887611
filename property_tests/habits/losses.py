"""What losses do with the head's weight, after the forward. Each sums over the output's rows."""

from functools import cache

import torch
from torch.autograd import Function
from torch.distributed.tensor import DTensor

from fsdp_impl.harness.cases.programs.kit import error
from property_tests.habits.habits import Product

LOSSES = {}


def loss(function):
    LOSSES[function.__name__] = function
    return function


@loss
def reads_no_weight(model, y, run, seed):
    return error(y)


@loss
def multiplies_by_it(model, y, run, seed):
    return error(y @ model.head.weight.T)


@loss
def function_saves_it(model, y, run, seed):
    return error(Product.apply(y, model.head.weight, True, lambda weight, gradient: gradient))


class _KeepsAClone(Function):
    @staticmethod
    def forward(ctx, y, weight):
        ctx.y, ctx.weight = y.detach(), weight.clone()
        return y @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight, gradient.T @ ctx.y


@loss
def function_keeps_a_clone(model, y, run, seed):
    return error(_KeepsAClone.apply(y, model.head.weight))


class _Boxed(Function):
    boxed_grads_call = True

    @staticmethod
    def forward(ctx, y, weight):
        ctx.save_for_backward(y, weight)
        return y @ weight.T

    @staticmethod
    def backward(ctx, box):
        (y, weight), gradient = ctx.saved_tensors, box if torch.is_tensor(box) else box.pop()
        return gradient @ weight, gradient.T @ y  # older torch knows no box


@loss
def function_takes_boxed_gradients(model, y, run, seed):
    return error(_Boxed.apply(y, model.head.weight))


@loss
def ranks_take_it_whole_unequally_often(model, y, run, seed):
    def whole(weight):
        return weight.full_tensor() if isinstance(weight, DTensor) else weight

    return sum(error(rows @ whole(model.head.weight).T) for rows in y.chunk(run.rank + 1))


def _product(y: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return y @ weight.t()


@loss
def torchscript_takes_it(model, y, run, seed):
    return error(_scripted()(y, model.head.weight))


_scripted = cache(
    lambda: getattr(torch.jit, "script", lambda plain: plain)(_product)
)  # gone in 2.16


@loss
def the_first_rank_logs_it(model, y, run, seed):
    if run.rank == 0:
        run.record(f"norm of the head {seed}", torch.tensor(model.head.weight.norm().item()))
    return multiplies_by_it(model, y, run, seed)
