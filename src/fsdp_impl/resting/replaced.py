"""Parameters that sharding has replaced. They can be read, but a write would reach no model."""

from typing import Any

from torch import Tensor, nn

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.resting.calls import Call, Kind, tensors_in

_NAME = "_fsdp_impl_replaced"


def refuse_writes(param: Tensor, name: str) -> None:
    if type(param) is nn.Parameter:
        vars(param)[_NAME], param.__class__ = name, _ReplacedParameter


class _Replaced(Tensor):
    """Such a parameter's `.data`, or a view of it."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = Call(function, args, kwargs or {})
        with internals.without_subclass_functions():
            is_batched = call.kind is Kind.BATCHED and call.target is not None
            for target in tensors_in(args[0] if is_batched else call.target):
                if isinstance(target, _Replaced):
                    raise FSDPError(
                        f"{call.name} would write to {vars(target)[_NAME]} as it was before "
                        "sharding, which the model no longer uses. Read the parameter from its "
                        "module again."
                    )
            result = call.run()
            if call.kind in (Kind.ALIAS, Kind.VIEW) and isinstance(old := args[0], _Replaced):
                for view in tensors_in(result):
                    shares = internals.storage_key(view) == internals.storage_key(old)
                    if shares and type(view) is Tensor:
                        vars(view)[_NAME], view.__class__ = vars(old)[_NAME], _Replaced
            return result

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._plain().__deepcopy__(memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def _plain(self) -> Tensor:
        with internals.without_subclass_functions():
            values, trainable = self.detach(), self.requires_grad
        return nn.Parameter(values, trainable) if isinstance(self, nn.Parameter) else values


class _ReplacedParameter(_Replaced, nn.Parameter):
    pass
