"""The operations, each a function of two tensors and a small number."""

import copy

import torch
from torch.nn import functional as F
from torch.nn import init


def plain(*shape):
    """The same plain tensor on all ranks."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).reshape(shape) % 5 - 1.5


def mask(x):
    return plain(*x.shape) > 0


def rows(x, n):
    return torch.tensor([len(x) - 1, n % (len(x) - 1)] if len(x) > 1 else [0])


def assign(x, index, value):
    x[index] = value


def add_to_row(x, y, n):
    x[n % len(x)] += 1


def scale_each_row(x, y, n):
    for row in x:
        row.div_(row.abs().sum() + 1)


def swap_rows(x, y, n):
    x[0], x[-1] = x[-1].clone(), x[0].clone()


def add_at(x, y, n):
    x[rows(x, n)] += 2


# Views that keep every shard where it is, and so follow each later write.
ALIASES = {
    "data": lambda x, y, n: x.data,
    "detach": lambda x, y, n: x.detach(),
    "t": lambda x, y, n: x.t(),
    "transpose": lambda x, y, n: x.transpose(0, -1),
    "unsqueeze": lambda x, y, n: x.unsqueeze(0),
}

VIEWS = {
    "row": lambda x, y, n: x[n % len(x)],
    "last row": lambda x, y, n: x[-1],
    "first rows": lambda x, y, n: x[:n],
    "last rows": lambda x, y, n: x[-n:],
    "every other row": lambda x, y, n: x[n % 2 :: 2],
    "all rows": lambda x, y, n: x[:],
    "column": lambda x, y, n: x[..., n % x.shape[-1]],
    "columns": lambda x, y, n: x[:, : n + 1],
    "block": lambda x, y, n: x[1:, :2],
    "element": lambda x, y, n: x[(0,) * x.ndim],
    "narrow": lambda x, y, n: x.narrow(0, 1, n),
    "chunk": lambda x, y, n: x.chunk(3)[n % 3],
    "split": lambda x, y, n: x.split(2, -1)[n % 2],
    "unbind": lambda x, y, n: x.unbind()[n % len(x)],
    "diagonal": lambda x, y, n: x.diagonal(),
    "view flat": lambda x, y, n: x.view(-1),
    "view in two": lambda x, y, n: x.view(2, -1),
    "flatten": lambda x, y, n: x.flatten(),
    "reshape": lambda x, y, n: x.reshape(x.shape[::-1]),
    "squeeze": lambda x, y, n: x.squeeze(),
}

# No later step is given these, since one that made them negative in place would be refused.
NORMS = {
    "norm": lambda x, y, n: x.norm(),
    "norm along": lambda x, y, n: x.norm(dim=n % x.ndim),
    "other norms": lambda x, y, n: torch.linalg.vector_norm(x, (1, 3, torch.inf)[n % 3]),
}

RESULTS = NORMS | {
    "clone": lambda x, y, n: x.clone(),
    "deepcopy": lambda x, y, n: copy.deepcopy(x.detach()),
    "contiguous": lambda x, y, n: x.contiguous(),
    "zeros_like": lambda x, y, n: torch.zeros_like(x),
    "ones_like": lambda x, y, n: torch.ones_like(x),
    "new_ones": lambda x, y, n: x.new_ones(x.shape),
    "randn_like": lambda x, y, n: torch.randn_like(x),
    "dropout": lambda x, y, n: F.dropout(x, 0.5),
    "bernoulli": lambda x, y, n: torch.bernoulli(x.sigmoid()),
    "plus": lambda x, y, n: x + y,
    "times": lambda x, y, n: x * y,
    "plus a number": lambda x, y, n: 1 - x + n,
    "tanh": lambda x, y, n: x.tanh(),
    "clamp": lambda x, y, n: x.clamp(-0.3, 0.4),
    "where": lambda x, y, n: torch.where(x > 0.371, x, 0.0),
    "times plain": lambda x, y, n: x * plain(*x.shape),
    "plain minus": lambda x, y, n: plain(*x.shape[-1:]) - x,
    "plain scalar": lambda x, y, n: x * plain(),
    "where plain": lambda x, y, n: torch.where(mask(x), x, plain(*x.shape)),
    "masked_fill": lambda x, y, n: x.masked_fill(mask(x), n),
    "copy to plain": lambda x, y, n: plain(*x.shape).copy_(x),
    "add to plain": lambda x, y, n: plain(*x.shape).add_(x),
    "cat plain": lambda x, y, n: torch.cat([x, plain(*x.shape)]),
    "matmul plain": lambda x, y, n: x @ plain(x.shape[-1], 2),
    "linear": lambda x, y, n: F.linear(plain(2, x.shape[-1]), x),
    "embedding": lambda x, y, n: F.embedding(rows(x, n), x),
    "gram": lambda x, y, n: x @ x.t(),
    "cat": lambda x, y, n: torch.cat([x, y]),
    "stack": lambda x, y, n: torch.stack([x, y]),
    "list of rows": lambda x, y, n: x[[0, -1]],
    "tensor of rows": lambda x, y, n: x[rows(x, n)],
    "index_select": lambda x, y, n: x.index_select(0, rows(x, n)),
    "plain mask": lambda x, y, n: x[mask(x)],
    "own mask": lambda x, y, n: x[x > 0.371],
    "flip": lambda x, y, n: x.flip(0),
    "roll": lambda x, y, n: x.roll(n, 0),
    "repeat": lambda x, y, n: x.repeat(2, *[1] * (x.ndim - 1)),
    "pad": lambda x, y, n: F.pad(x, (1, 0) * x.ndim),
    "tril": lambda x, y, n: x.tril(),
    "cumsum": lambda x, y, n: x.cumsum(0),
    "sort": lambda x, y, n: x.sort(0).values,
    "topk": lambda x, y, n: x.flatten().topk(2).values,
    "softmax": lambda x, y, n: x.softmax(0),
    "normalize": lambda x, y, n: F.normalize(x, dim=n % x.ndim, eps=1e-3),
    "sum": lambda x, y, n: x.sum(),
    "sum along": lambda x, y, n: x.sum(n % x.ndim, keepdim=n > 2),
    "mean": lambda x, y, n: x.mean(),
    "mean along": lambda x, y, n: x.mean(n % x.ndim, keepdim=n > 2),
    "var": lambda x, y, n: x.var(correction=0),
    "max": lambda x, y, n: x.max(),
    "min": lambda x, y, n: x.min(),
    "amax along": lambda x, y, n: x.amax(n % x.ndim),
    "max along": lambda x, y, n: x.max(n % x.ndim).values,
    "argmax": lambda x, y, n: (
        (x + plain(x.numel()).cumsum(0).sin().view(x.shape)).argmax().double()
    ),
    "median": lambda x, y, n: x.median(),
    "logsumexp": lambda x, y, n: x.logsumexp(0),
    "any": lambda x, y, n: (x > 0.371).any().double(),
    "all": lambda x, y, n: (x > -0.371).all().double(),
    "count": lambda x, y, n: (x > 0.371).count_nonzero().double(),
    "equal": lambda x, y, n: torch.equal(x > 0.371, y > 0.371),
    "allclose": lambda x, y, n: torch.allclose(x, y),
    "allclose to plain": lambda x, y, n: torch.allclose(x, plain(*x.shape)),
}

WRITES = {
    "zero_": lambda x, y, n: x.zero_(),
    "fill_": lambda x, y, n: x.fill_(n),
    "mul_": lambda x, y, n: x.mul_(0.5),
    "add_ a number": lambda x, y, n: x.add_(n),
    "clamp_": lambda x, y, n: x.clamp_(-0.3, 0.4),
    "add_": lambda x, y, n: x.add_(y, alpha=0.5),
    "sub_": lambda x, y, n: x.sub_(y),
    "mul_ by a tensor": lambda x, y, n: x.mul_(y),
    "lerp_": lambda x, y, n: x.lerp_(y, 0.25),
    "copy_": lambda x, y, n: x.copy_(y),
    "out=": lambda x, y, n: torch.mul(y.expand(x.shape), 2, out=x),
    "divide by the norm": lambda x, y, n: x.div_(x.norm() + 1),
    "centre": lambda x, y, n: x.sub_(x.mean(n % x.ndim, keepdim=True)),
    "copy_ plain": lambda x, y, n: x.copy_(plain(*x.shape)),
    "mul_ plain": lambda x, y, n: x.mul_(mask(x)),
    "add_ a plain row": lambda x, y, n: x.add_(plain(*x.shape[-1:])),
    "masked_fill_": lambda x, y, n: x.masked_fill_(mask(x), n),
    "addmm_ plain": lambda x, y, n: x.addmm_(plain(len(x), 2), plain(2, x.shape[-1])),
    "set a row": lambda x, y, n: assign(x, n % len(x), n),
    "set a row to another": lambda x, y, n: assign(x, n % len(x), y),
    "set last rows": lambda x, y, n: assign(x, slice(-2, None), plain(*x.shape[1:])),
    "set columns": lambda x, y, n: assign(x, (..., slice(2)), 0),
    "set all": lambda x, y, n: assign(x, ..., y),
    "set listed rows": lambda x, y, n: assign(x, [0, -1], n),
    "set by a plain mask": lambda x, y, n: assign(x, mask(x), n),
    "set by its own mask": lambda x, y, n: assign(x, x > 0.371, 0.0),
    "add to a row": add_to_row,
    "add at": add_at,
    "scale each row": scale_each_row,
    "swap rows": swap_rows,
    "index_fill_": lambda x, y, n: x.index_fill_(0, rows(x, n), n),
    "index_add_": lambda x, y, n: x.index_add_(0, rows(x, n)[:1], plain(1, *x.shape[1:])),
    "fill_diagonal_": lambda x, y, n: x.fill_diagonal_(n),
    "triu_": lambda x, y, n: x.triu_(),
    "cumsum_": lambda x, y, n: x.cumsum_(0),
    "renorm_": lambda x, y, n: x.renorm_(2, n % 2, 0.5),
    "normal_": lambda x, y, n: x.normal_(),
    "uniform_": lambda x, y, n: x.uniform_(),
    "bernoulli_": lambda x, y, n: x.bernoulli_(0.5),
    "init.constant_": lambda x, y, n: init.constant_(x, n),
    "init.normal_": lambda x, y, n: init.normal_(x, std=0.1),
    "init.trunc_normal_": lambda x, y, n: init.trunc_normal_(x, a=-0.5, b=0.1 + n),
    "init.kaiming_uniform_": lambda x, y, n: init.kaiming_uniform_(x),
    "init.kaiming_normal_": lambda x, y, n: init.kaiming_normal_(x),
    "init.xavier_uniform_": lambda x, y, n: init.xavier_uniform_(x),
    "init.orthogonal_": lambda x, y, n: init.orthogonal_(x),
    "init.eye_": lambda x, y, n: init.eye_(x),
    "init.dirac_": lambda x, y, n: init.dirac_(x),
    "init.sparse_": lambda x, y, n: init.sparse_(x, 0.4),
}

ALL = ALIASES | VIEWS | RESULTS | WRITES
