"""Operators for which no CPU kernel will do, in terms of those for which one will."""

import torch

_library = torch.library.Library("aten", "IMPL")


def register():
    kernels = {
        "_thnn_fused_lstm_cell": _lstm,
        "_thnn_fused_gru_cell": _gru,
        # The device has no sparse tensors, so it gives the same values in a dense one.
        "embedding_sparse_backward": torch.ops.aten.embedding_dense_backward,
    }
    for name, kernel in kernels.items():
        for key in "PrivateUse1", "AutogradPrivateUse1":
            _library.impl(name, kernel, key)
    _library.impl("histc", _histogram, "PrivateUse1")


def _histogram(values, *options):
    """Unlike the CPU, a GPU counts integers too."""
    counts = values.new_empty(0, dtype=torch.float64)
    return torch.histc(values.double(), *options, out=counts).to(values.dtype)


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    new = _biased(input_gates, input_bias).chunk(3, 1)
    old = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    return torch.lerp((new[2] + reset * old[2]).tanh(), hidden, keep), keep
