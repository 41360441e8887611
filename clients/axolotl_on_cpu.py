"""What axolotl needs to run on CPUs, for both engines."""

import sys
import types

import torch
import torch.nn.functional as F
from accelerate import ParallelismConfig
from axolotl.kernels import lora
from axolotl.monkeypatch.tiled_mlp import base as tiles

_build = ParallelismConfig.build_device_mesh
ParallelismConfig.build_device_mesh = lambda config, device_type: _build(config, "cpu")


def _swiglu(gate, up):
    return F.silu(gate) * up


def _swiglu_with_gradients(gradient, gate, up):
    with torch.enable_grad():
        inputs = gate.detach().requires_grad_(), up.detach().requires_grad_()
        output = _swiglu(*inputs)
    return output.detach(), *torch.autograd.grad(output, inputs, gradient)


lora.swiglu_forward, lora.swiglu_backward = _swiglu, _swiglu_with_gradients  # Triton's otherwise

# The tiled MLP imports DeepSpeed's class, which it uses only under DeepSpeed.
sys.modules["deepspeed.runtime.sequence_parallel.ulysses_sp"] = types.SimpleNamespace(TiledMLP=None)


def _find_without_adopting(module, find=tiles._find_fsdp2_module):
    """It caches an MLP's unit as an attribute, which would make the unit that MLP's child too."""
    owner = find(module)
    module._modules.pop("_axolotl_fsdp2_owner", None)
    return owner


tiles._find_fsdp2_module = _find_without_adopting
