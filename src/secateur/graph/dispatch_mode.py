"""Running a model eagerly while every ATen operator that it calls passes through one method."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import HigherOrderOperator, OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from secateur.core.batch import Batch
from secateur.core.models import preserve_model_state
from secateur.core.settings import use_caller_defaults
from secateur.graph.rules import has_rule
from secateur.graph.rules.recurrent import is_stacked, run_layer_by_layer

_ESCAPE_FUNCTIONS = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__}


class _EscapeInterceptor(TorchFunctionMode):
    """Intercepts the calls that bypass the dispatcher. Any function mode also disables fused transformer layers."""

    def __init__(self, on_escape: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.on_escape = on_escape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ESCAPE_FUNCTIONS:
            self.on_escape(args[0])
        return func(*args, **(kwargs or {}))


class OpInterceptor(TorchDispatchMode):
    """Passes each operator to `on_op`. An operator without a rule is decomposed first, if PyTorch can do so."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and importing the compiler takes seconds

    def on_start(self, model: nn.Module, inputs: Any) -> None: ...

    def on_escape(self, tensor: Tensor) -> None: ...

    def on_higher_order_op(self, name: str) -> Any:
        raise NotImplementedError(f"the higher-order operator {name} cannot be traced")

    def on_op(self, target: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, HigherOrderOperator):
            return self.on_higher_order_op(func.name())
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:
            # Whether a layer is dropped at random must not depend on the size of earlier dropout masks.
            torch.default_generator.manual_seed(0)
        if is_stacked(func, args):
            with self:
                return run_layer_by_layer(func, *args)
        if not has_rule(func, args):
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return self.on_op(func, args, kwargs)

    def run_model(self, model: nn.Module, batch: Batch, training: bool = False) -> Any:
        # Without autograd, composite operators such as `linear` reach a dispatch mode undecomposed.
        with preserve_model_state(model, training), torch.inference_mode():
            inputs = batch.copy_to_model(model).inputs
            self.on_start(model, inputs)
            with use_caller_defaults(), _EscapeInterceptor(self.on_escape), self:
                return batch.forward(model, inputs)
