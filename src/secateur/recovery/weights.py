"""Writing a layer's effective weight, whether it is a parameter, a view of one, or computed from several."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from secateur.core.statistics import mirror_lower_triangle
from secateur.graph.interpreter import recompute_value
from secateur.graph.layers import Layer, find_source_names, is_parameter_view
from secateur.recovery.spectral_norm import find_spectral_norm

_LBFGS_STEPS = 20


def _get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def write_matrix(layer: Layer, matrix: Tensor, get_gram: Callable[[], Tensor], state: Mapping[str, Tensor]) -> None:
    """Set the weight of `layer` to `matrix`. If that is not representable, minimize the error under `get_gram()`."""
    if norm := find_spectral_norm(layer.weight):
        norm.write_weight(layer.to_weight(matrix), state)
        return
    names = find_source_names(layer.weight)
    current = recompute_value(layer.weight, state)
    if is_parameter_view(layer.weight) and _get_address(current) in {_get_address(state[name]) for name in names}:
        # Most layouts can be written through a view, without the index of every weight.
        if _get_address(view := layer.to_matrix(current)) == _get_address(current):
            view.copy_(matrix)
        else:
            current.copy_(layer.to_weight(matrix))
        return
    # The weight is computed, as under weight normalization, so its source parameters are optimized.
    gram = mirror_lower_triangle(get_gram())
    sources = {name: state[name].detach().clone() for name in sorted(names) if isinstance(state[name], nn.Parameter)}
    if not sources:
        return

    def compute_error() -> Tensor:
        difference = layer.to_matrix(recompute_value(layer.weight, {**state, **sources})).float() - matrix
        return (difference @ gram * difference).sum()

    initial_error = compute_error() + 1e-30
    parameters = [tensor.requires_grad_() for tensor in sources.values()]
    optimizer = torch.optim.LBFGS(parameters, max_iter=_LBFGS_STEPS, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = compute_error() / initial_error
        if loss.requires_grad:
            loss.backward()
        return loss

    optimizer.step(closure)
    if compute_error() < initial_error:
        for name, tensor in sources.items():
            state[name].copy_(tensor)
