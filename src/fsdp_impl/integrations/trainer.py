"""`transformers.Trainer`, on a sharded model."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import accelerate
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fsdp_impl.api.auto import auto_shard
from fsdp_impl.api.clip import clip_grad_norm_
from fsdp_impl.comm.handshake import copy_first_rank
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.errors import FSDPError
from fsdp_impl.integrations._arguments import join_ranks, refuse_unsupported
from fsdp_impl.integrations._checkpoints import Checkpointing
from fsdp_impl.integrations._preemption import Preemptible
from fsdp_impl.model.masters import warn_of_half_precision
from fsdp_impl.model.unit import unit_of, units_in
from fsdp_impl.optim.sharding import shard_if_known
from fsdp_impl.state.huggingface import architecture

__all__ = ["Seq2SeqTrainer", "Trainer"]


class Trainer(Preemptible, Checkpointing):
    """Takes the stock Trainer's arguments, and gives the results that it gives under DDP.

    Every rank calls `train`, `evaluate`, `predict` and `save_model`.

    Args:
        sharding: Options for `auto_shard`, such as `mesh`, `policy`, `weights` and `mp_policy`.
            A model that is sharded already is taken as it is.
    """

    def __init__(
        self, *args: Any, sharding: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        if not isinstance(sharding, Mapping | None):
            raise FSDPError(f"sharding must be a dict of auto_shard's options, not {sharding!r}.")
        self._sharding = dict(sharding or {})
        super().__init__(*args, **kwargs)
        if self.optimizer is not None and unit_of(self.model) is None:
            raise FSDPError(
                "The optimizer was built before the model was sharded, and would train nothing. "
                "Give optimizer_cls_and_kwargs instead, or call auto_shard before building it."
            )
        if self.model_init is None:
            self._shard(self.model)
        is_causal = architecture(self.model) in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        if self.label_smoother is not None and is_causal:  # type: ignore[has-type]
            # The stock Trainer goes by the name of the model's class, which sharding changes.
            self.label_smoother = partial(self.label_smoother, shift_labels=True)  # type: ignore[has-type]

    def create_accelerator_and_postprocess(self) -> None:
        refuse_unsupported(self.args)
        join_ranks(self.args)
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = _Accelerator
        self.accelerator.before_preparing = self._shard_if_reference

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self._shard(super().call_model_init(trial))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        has_policy = any(unit.precision.param_dtype for unit in units_in(self.model))  # it warns
        if (self.args.bf16 or self.args.fp16) and not has_policy:
            under = "bf16=True" if self.args.bf16 else "fp16=True"
            warn_of_half_precision(self.model.named_parameters(), under)
        return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """All ranks evaluate the model that would be saved: the one with the first's buffers."""
        saved = self.model.state_dict().keys()
        for name, buffer in self.model.named_buffers():
            if name in saved:
                copy_first_rank(buffer, units_in(self.model)[0].mesh, name)
        return super().evaluation_loop(*args, **kwargs)

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise FSDPError(
            "hyperparameter_search is not supported, because every rank must run the same trial. "
            "Start one torchrun job for each."
        )

    def _shard(self, model: nn.Module) -> nn.Module:
        options = self._sharding
        if unit_of(model) is not None and options:
            raise FSDPError(
                f"The model is sharded already, so sharding={{{min(options)!r}: ...}} would have "
                "no effect. Give the options to auto_shard, or the Trainer an unsharded model."
            )
        units = units_in(model)
        if options.get("grad_reduction") == "sum" or any(
            unit.grad_reduction == "sum" or unit.divide_factor for unit in units
        ):
            raise FSDPError(
                "The Trainer scales its loss for a mean over ranks. Leave grad_reduction and the "
                "divide factor as they are; average_tokens_across_devices weighs tokens equally."
            )
        meshes = [unit.mesh for unit in units if unit.storage != "per_rank"]
        if unit_of(model) is None:
            meshes.append(DataMesh.of(self._mesh()))
        for mesh in meshes:
            if (mesh.size, mesh.device.type) != (self.args.world_size, self.args.device.type):
                raise FSDPError(
                    f"The Trainer gives each of {self.args.world_size} ranks its own batch on "
                    f"{self.args.device.type}, but the mesh is {mesh.size} on {mesh.device.type}. "
                    "Shard over all of them."
                )
        return model if unit_of(model) is not None else auto_shard(model, **options)

    def _mesh(self) -> DeviceMesh:
        options = self._sharding
        if options.get("mesh") is None:  # `auto_shard` would take a GPU despite use_cpu
            options["mesh"] = init_device_mesh(self.args.device.type, (self.args.world_size,))
        return options["mesh"]

    def _shard_if_reference(self, model: nn.Module) -> None:
        """TRL's `ref_model` is sharded like the model, so that `sync_ref_model` can mix the two."""
        if model is not getattr(self, "ref_model", None) or units_in(model):
            return
        options = dict(self._sharding)
        if root := unit_of(self.model):
            options["mesh"] = root.mesh.device_mesh
            options.setdefault("mp_policy", root.precision)
            if root.offload:
                options["offload_policy"] = CPUOffloadPolicy(root.pin_memory)
        else:
            options["mesh"] = self._mesh()
        options.pop("ignored_params", None)
        if not any(param.is_meta for param in model.parameters()):  # it has weights of its own
            options.update(weights=None, revision=None)
        auto_shard(model, **options)

    def _move_model_to_device(self, model: nn.Module, device: Any) -> None:
        """Sharding moves each rank's part; the whole model might not fit."""
        if getattr(self.args, "precompute_ref_log_probs", False) and not units_in(model):
            super()._move_model_to_device(model, device)  # TRL runs it before it is sharded

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        """The stock Trainer has a clipping of its own for that case. Ours serves all."""
        return False


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with `predict_with_generate`, on a sharded model."""


class _Accelerator(accelerate.Accelerator):
    """An accelerator that leaves a sharded model as it is."""

    before_preparing: Callable[[nn.Module], None]

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """A sharded model gets autocast and compilation, once, and no DDP around it."""
        self.before_preparing(model)
        if not units_in(model):
            return super().prepare_model(model, device_placement, evaluation_mode)
        known = self.__dict__.setdefault("_prepared", [])
        if not any(model is each for each in known):
            known[:] = model, super().prepare_model(model, False, evaluation_mode=True)
        return known[1]

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        """Every optimizer comes this way, whoever has built it."""
        shard_if_known(optimizer)
        return super().prepare_optimizer(optimizer, device_placement)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        self.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)
