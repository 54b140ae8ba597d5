"""The importance of single weights."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from secateur.core.batch import Batch
from secateur.core.batching import can_split_batch, split_into_microbatches, take_leading_batches
from secateur.core.distributed import get_distributed_context
from secateur.core.errors import DataError, SecateurError
from secateur.core.progress import track_progress
from secateur.graph.autograd import DifferentiableInterpreter
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.interpreter import recompute_value
from secateur.graph.layers import Layer, LayerKey, find_source_names, get_weight_identity
from secateur.graph.layerwise import LayerwiseRunner
from secateur.graph.tape import Op, Value
from secateur.graph.tape_cache import TapeCache
from secateur.graph.units import IntArray

type WeightMetric = str | Mapping[str, Tensor] | Callable[[str, Tensor], Tensor]
NAMED_METRICS = "magnitude", "gradient", "taylor", "fisher", "activation", "mask"
NEED_LABELS = "gradient", "taylor", "fisher"
_MAX_SAMPLES = 256


@dataclass(frozen=True, eq=False)
class Producer:
    """A weight that produces channels: a layer's, or an embedding table."""

    weight: Value
    units: IntArray
    """The unit of each output channel."""
    key: LayerKey | None = None
    layer: Layer | None = None

    @property
    def name(self) -> str:
        return self.weight.name or max(find_source_names(self.weight))

    def group_by_channel(self, tensor: Tensor) -> Tensor:
        """A tensor of the weight's shape as (output channels, weights of each)."""
        return self.layer.to_matrix(tensor).flatten(0, 1) if self.layer else tensor.T


def find_producers(graph: DependencyGraph) -> list[Producer]:
    tape = graph.trace.tape
    producers: dict[Hashable, Producer] = {}
    for key, layer in graph.layers.items():
        if output_dims := layer.order[: -len(layer.dims)]:
            units = graph.get_units_along(layer.weight, output_dims)
        else:
            units = graph.get_units_along(layer.op.outputs[0], layer.dims)
        producers.setdefault(get_weight_identity(layer.weight), Producer(layer.weight, units, key, layer))
    for op in tape.ops[: tape.end]:
        table = op.arguments["weight"] if op.family in ("embedding", "embedding_bag") else None
        if table is not None and find_source_names(table) and not table.from_input:
            # A separate key, since a tied output layer reads the same table along its other axis.
            producer = Producer(table, graph.get_units_along(table, [1]))
            producers.setdefault(("table", get_weight_identity(table)), producer)
    return [producer for producer in producers.values() if producer.units.any()]


class _WeightGradientInterpreter(DifferentiableInterpreter):
    """Reads the weights from `leaves`, so that gradients can be taken with respect to them."""

    def __init__(self, tapes: TapeCache, batch: Batch, leaves: Mapping[Hashable, Tensor]) -> None:
        state = {name: tensor.detach() for name, tensor in tapes.state.items()}
        super().__init__(tapes[batch][0], state, tapes.copy_inputs(batch))
        self.leaves = leaves

    def execute_op(self, op: Op, arguments: dict[str, Any]) -> Any:
        def read_value(value: Value) -> Tensor:
            return self[value] if value.from_input else self.leaves.get(get_weight_identity(value), self[value])

        if any(value.from_input for value in op.inputs):
            arguments = op.resolve_arguments(read_value)
        return super().execute_op(op, arguments)


def _compute_gradients(tapes: TapeCache, batches: Sequence[Batch], weights: list[Value], squared: bool) -> list[Tensor]:
    """The mean gradient of the task loss, or the mean of each sample's squared gradient."""
    leaves = {get_weight_identity(w): recompute_value(w, tapes.state).detach().requires_grad_() for w in weights}
    totals = {key: torch.zeros_like(leaf, dtype=torch.float32) for key, leaf in leaves.items()}
    if squared and can_split_batch(tapes.model, batches[0]):
        batches = split_into_microbatches(take_leading_batches(batches, _MAX_SAMPLES), 1)
    sample_count, distributed = sum(map(len, batches)), get_distributed_context()
    for batch in track_progress(batches[distributed.rank :: distributed.size], "Measuring gradients"):
        with torch.enable_grad():
            outputs = _WeightGradientInterpreter(tapes, batch, leaves).run_to_end()
            loss = batch.task.compute_loss([{key: tensor} for key, tensor in outputs], batch)
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        for key, gradient in zip(leaves, gradients, strict=True):
            gradient = gradient.float().nan_to_num(0)
            totals[key] += len(batch) / sample_count * (gradient.square() if squared else gradient)
    distributed.all_reduce_sum(*totals.values())
    return [totals[get_weight_identity(weight)] for weight in weights]


def _compute_input_norms(tapes: TapeCache, batches: Sequence[Batch], producers: Sequence[Producer]) -> list[Tensor]:
    """In each weight's shape, the root mean square of the input channel that it multiplies."""
    runner, norms = LayerwiseRunner([tapes], batches), []
    for producer in track_progress(producers, "Measuring inputs"):
        norm = torch.ones((), device=recompute_value(producer.weight, tapes.state).device)
        key, layer = producer.key, producer.layer
        if key and layer and (layer_batches := runner.advance_to_layer(key, _MAX_SAMPLES)):
            counts = {batch: paused.input.numel() // layer.channels for batch, (paused,) in layer_batches}
            sampled_rows = runner.sample_rows(counts, math.inf, norm.device)
            squares = norm.new_zeros(layer.channels)
            for (_, (paused,)), rows in zip(layer_batches, sampled_rows, strict=True):
                squares += paused.layer.to_channel_rows(paused.input)[rows].float().square().sum(0)
            get_distributed_context().all_reduce_sum(squares)
            count = sum(get_distributed_context().all_gather_status(sum(map(len, sampled_rows))))
            per_feature = (squares / max(count, 1)).sqrt().view(layer.groups, 1, -1).repeat(1, 1, layer.taps)
            norm = layer.to_weight(per_feature.expand(-1, len(producer.units) // layer.groups, -1))
        norms.append(norm)
    return norms


def resolve_mask_names(masks: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Masks by their parameter's name. A key may be `conv`, `conv.weight` or `conv.weight_mask`."""
    resolved = {}
    for key, mask in masks.items():
        name = next((n for n in (key, str(key).removesuffix("_mask"), f"{key}.weight") if n in state), None)
        if name is None:
            raise SecateurError(f"The mask {key!r} in `metric` names no parameter of the model.")
        if not isinstance(mask, Tensor) or mask.shape != state[name].shape:
            actual = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
            raise SecateurError(f"The mask {key!r} in `metric` is {actual}, but should be {tuple(state[name].shape)}.")
        resolved[name] = mask.to(state[name])
    if not resolved:
        raise SecateurError("metric='mask' needs a model with torch.nn.utils.prune masks, or a dict of masks.")
    return resolved


def compute_weight_importances(
    metric: WeightMetric, producers: Sequence[Producer], tapes: TapeCache, batches: Sequence[Batch]
) -> list[Tensor | None]:
    """Each producer's importances, in its weight's shape. None where a weight has no mask."""
    values = [producer.weight for producer in producers]
    if isinstance(metric, Mapping):
        masks = resolve_mask_names(metric, tapes.state)
        return [
            recompute_value(value, tapes.state | masks) if find_source_names(value) & masks.keys() else None
            for value in values
        ]
    weights = [recompute_value(value, tapes.state).detach() for value in values]
    if not isinstance(metric, str):
        return [_call_user_metric(metric, producer.name, w) for producer, w in zip(producers, weights, strict=True)]
    if metric == "magnitude":
        return [*weights]
    if metric == "activation":
        return list(map(torch.mul, weights, _compute_input_norms(tapes, batches, producers), strict=True))
    if any(batch.class_labels is None for batch in batches):
        raise DataError(f"metric={metric!r} needs class labels, and `data` has none.")
    power = {"gradient": 0, "taylor": 1, "fisher": 2}[metric]
    gradients = _compute_gradients(tapes, batches, values, squared=metric == "fisher")
    return [weight.float() ** power * gradient for weight, gradient in zip(weights, gradients, strict=True)]


def _call_user_metric(metric: Callable[[str, Tensor], Tensor], name: str, weight: Tensor) -> Tensor:
    importance = metric(name, weight.clone())
    if not isinstance(importance, Tensor) or importance.shape != weight.shape or not importance.isfinite().all():
        raise SecateurError(f"`metric` must return a finite tensor of shape {tuple(weight.shape)} for '{name}'.")
    return importance
