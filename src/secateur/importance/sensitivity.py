"""One backward pass: the sensitivity of the model's outputs to each channel, wherever channels are mixed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from secateur.core.batch import Batch
from secateur.core.distributed import get_distributed_context
from secateur.core.progress import track_progress
from secateur.core.streaming import store_tensor
from secateur.graph.autograd import DifferentiableInterpreter
from secateur.graph.layers import Convolution, ExpertLayer, Layer, LayerKey
from secateur.graph.rules.contract import DEFORMABLE_CONVOLUTION
from secateur.graph.rules.experts import GROUPED_PRODUCTS
from secateur.graph.segments import Segment, split_into_segments
from secateur.graph.tape import Op, OpKey, Value, flatten_items, map_argument
from secateur.graph.tape_cache import TapeCache
from secateur.importance.gradients import OutputGradients
from secateur.importance.probing import draw_output_direction

_HELD_OUT_INTERVAL = 4
_PROFILE_POWERS = 0.5, 1, 2


@dataclass(eq=False)
class Site:
    """Channels as one operator reads them, with each sample's sum of gradient times activation."""

    key: OpKey
    operand: int
    """Its index among the operator's inputs, followed by its outputs."""
    dims: list[int]
    channels: int
    kind: str
    products: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)

    def compute_effects(self, mean: Tensor | None = None, channels: slice = slice(None)) -> Tensor:
        """(samples, channels): the first-order effect of replacing a channel by zero, or by `mean`."""
        if not sum(map(len, self.products)):
            return torch.zeros(1, self.channels)[:, channels]
        products = torch.cat(self.products)[:, channels]
        return products if mean is None else products - torch.cat(self.gradients)[:, channels] * mean.cpu()

    def add_observation(self, batch: Batch, activation: Tensor, gradient: Tensor) -> None:
        activation, gradient = (_group_by_sample(t, self.dims, len(batch)) for t in (activation, gradient))
        if self.kind == "mean":
            activation = activation - activation.mean(-1, keepdim=True)
        self.products.append((gradient * activation).sum(1).cpu())
        self.gradients.append(gradient.sum(1).cpu())

    def add_norm_observation(self, batch: Batch, source: Tensor, output: Tensor, gradient: Tensor) -> None:
        """Removing a channel changes the variance, and so rescales all the others."""
        source, output, gradient = (_group_by_sample(t, self.dims, len(batch)) for t in (source, output, gradient))
        fraction = source.square() / (source.square().sum(-1, keepdim=True) + 1e-12) - 1 / self.channels
        self.products.append(((gradient * output).sum(-1, keepdim=True) * fraction).sum(1).cpu() / 2)

    def reduce_across_ranks(self) -> None:
        """Gather the observations of all ranks."""
        parts = zip(*get_distributed_context().all_gather_object((self.products, self.gradients)), strict=True)
        self.products, self.gradients = ([*chain(*by_rank)] for by_rank in parts)


class Projections(NamedTuple):
    """Each is (samples, profiles, channels), where a sample's profiles are orthonormal over its positions."""

    activations: Tensor
    gradients: Tensor
    ones: Tensor


def _project_onto_profiles(activation: Tensor, gradient: Tensor) -> Projections:
    """Project (samples, positions, channels) tensors, to estimate the effect of errors correlated across positions.

    The profiles are powers of the gradient norm, which distinguish a class token from the patches it attends to.
    """
    norms = normalize(torch.linalg.vector_norm(gradient, dim=2, keepdim=True).nan_to_num(0, 0, 0), dim=1)
    powers = torch.cat([norms**power for power in _PROFILE_POWERS], 2)
    profiles = torch.linalg.qr(powers).Q.mT
    profiles = pad(profiles, (0, 0, 0, len(_PROFILE_POWERS) - profiles.shape[1]))
    return Projections(*((profiles @ tensor).cpu() for tensor in (activation, gradient, torch.ones_like(norms))))


class LayerSite(Site):
    """A layer's input channels, with the gradients at its output.

    Given `batch_indices`, some samples of each batch are held out of all statistics that set the pruning order.
    """

    def __init__(
        self, key: LayerKey, layer: Layer, device: torch.device, batch_indices: Mapping[Batch, int] | None = None
    ) -> None:
        operand = (layer.op.inputs + layer.op.outputs).index(layer.input)
        super().__init__(key[0], operand, layer.dims, layer.channels, "layer")
        # With at most `layer.width` outputs, their gradient covariance takes no more memory than the weight.
        is_linear = not isinstance(layer, Convolution | ExpertLayer)
        full_covariance = bool(batch_indices) and is_linear and layer.outputs <= layer.width
        self.outputs, self.batch_indices = OutputGradients(layer.outputs, device, full_covariance), batch_indices
        self.held_out_projections: dict[Batch, Projections] = {}
        """Of the held-out samples of this rank's batches."""

    def is_held_out(self, batch: Batch, sample_count: int) -> Tensor:
        if not self.batch_indices:
            return torch.zeros(sample_count, dtype=torch.bool)
        return (self.batch_indices[batch] * sample_count + torch.arange(1, sample_count + 1)) % _HELD_OUT_INTERVAL == 0

    def add_observation(self, batch: Batch, activation: Tensor, gradient: Tensor) -> None:
        super().add_observation(batch, activation, gradient)
        if (held_out := self.is_held_out(batch, len(self.products[-1]))).any():
            self.products[-1], self.gradients[-1] = self.products[-1][~held_out], self.gradients[-1][~held_out]
            activation, gradient = (
                _group_by_sample(t, self.dims, len(batch))[held_out] for t in (activation, gradient)
            )
            self.held_out_projections[batch] = _project_onto_profiles(activation, gradient)

    def add_output_gradient(self, batch: Batch, dim: int, gradient: Tensor) -> None:
        # A convolution's positions are too many to store, and of similar importance.
        rows = _group_by_sample(gradient, [dim], len(batch))
        self.outputs.add_gradients(batch, rows, dim == gradient.ndim - 1, self.is_held_out(batch, len(rows)))

    def reduce_across_ranks(self) -> None:
        super().reduce_across_ranks()
        self.outputs.reduce_across_ranks()


def _group_by_sample(tensor: Tensor, dims: list[int], sample_count: int) -> Tensor:
    channels = prod(tensor.shape[dim] for dim in dims)
    rows = tensor.movedim(dims, list(range(-len(dims), 0))).reshape(-1, channels).float()
    return rows.view(sample_count if len(rows) % sample_count == 0 else 1, -1, channels)


def _register_gradient_hook(tensor: Tensor, observe: Callable[..., None], *args: Any) -> None:
    # An operator with several outputs, such as a fused LSTM, passes None for one that nothing reads.
    tensor.register_hook(lambda gradient: None if gradient is None else observe(*args, gradient))


class _SensitivityInterpreter(DifferentiableInterpreter):
    def __init__(self, tapes: TapeCache, batch: Batch, sites: Sequence[Site]) -> None:
        tape, layers = tapes[batch]
        super().__init__(tape, tapes.state, tapes.copy_inputs(batch))
        self.batch = batch
        self.layers = {layer.op: layer for layer in layers.values()}
        self.sites: dict[Op, list[Site]] = {}
        for site in sites:
            if op := tape.ops_by_key.get(site.key):
                shape = (op.inputs + op.outputs)[site.operand].shape
                if prod(shape[dim] for dim in site.dims) == site.channels:
                    self.sites.setdefault(op, []).append(site)
        self.extra_outputs: list[Tensor] = []
        tapes.restore_state(self, batch)
        self.leaves = {
            value: tensor.requires_grad_()
            for value, tensor in self.environment.items()
            if value.from_input and tensor.is_floating_point()
        }
        """The activations at which a resumed replay starts."""
        self.environment |= {value: leaf.clone() for value, leaf in self.leaves.items()}

    def load_value(self, value: Value) -> Tensor:
        return super().load_value(value).detach()

    def execute_op(self, op: Op, arguments: dict[str, Any]) -> Any:
        if op.family == "detach":
            return arguments["self"]
        if op.target.namespace != "aten" and op.family not in (DEFORMABLE_CONVOLUTION, *GROUPED_PRODUCTS):
            # It may have no derivative, so its inputs count as outputs.
            self.extra_outputs += flatten_items(list(arguments.values()), Tensor)
            return op.call(**{name: map_argument(item, Tensor, Tensor.detach) for name, item in arguments.items()})
        sites = self.sites.get(op, [])
        # Copies, so that only the gradient through this operator arrives at them.
        observed = [op.inputs[site.operand if site.operand < len(op.inputs) else 0] for site in sites]
        copies = {value: self[value].clone().requires_grad_() for value in observed}
        arguments = op.resolve_arguments(lambda value: copies.get(value, self[value]))
        result = super().execute_op(op, arguments)
        for site, source in zip(sites, map(copies.__getitem__, observed), strict=True):
            output = next(flatten_items(result, Tensor))
            if not output.requires_grad:
                continue
            if site.kind == "norm":
                _register_gradient_hook(
                    output, site.add_norm_observation, self.batch, source.detach(), output.detach().clone()
                )
            elif site.operand >= len(op.inputs):
                _register_gradient_hook(output, site.add_observation, self.batch, output.detach().clone())
            else:
                _register_gradient_hook(source, site.add_observation, self.batch, source.detach())
                if isinstance(site, LayerSite) and (dim := self.layers[op].output_dim) is not None:
                    _register_gradient_hook(output, site.add_output_gradient, self.batch, dim)
        return result


class BackwardPass:
    """`segments` must be measured in order, which is from the outputs to the inputs."""

    def __init__(self, tapes: TapeCache, batches: Sequence[Batch], seed: int) -> None:
        is_assigned = get_distributed_context().is_assigned
        self._seeds = {batch: hash((seed, index)) for index, batch in enumerate(batches) if is_assigned(index)}
        self._gradients: dict[Batch, dict[Value, Tensor]] = {}
        self.segments = split_into_segments(tapes, batches, list(self._seeds))[::-1]

    def _measure_batch(self, segment: Segment, batch: Batch, sites: Sequence[Site]) -> None:
        generator, pairs = torch.Generator().manual_seed(self._seeds[batch]), []
        with torch.enable_grad():
            interpreter = _SensitivityInterpreter(segment.tapes, batch, sites)
            if segment.end is None:
                outputs = interpreter.run_to_end()
            else:
                interpreter.run_to(segment.get_op_range(interpreter.tape).stop)
                gradients = self._gradients[batch].items()
                outputs, pairs = [], [(interpreter[value], gradient.clone()) for value, gradient in gradients]
        for key, tensor in outputs + [("", tensor) for tensor in interpreter.extra_outputs]:
            if tensor.requires_grad:
                pairs.append((tensor, draw_output_direction(key, tensor, batch, generator).to(tensor.dtype)))
        if pairs := [pair for pair in pairs if pair[0].requires_grad]:
            torch.autograd.backward([tensor for tensor, _ in pairs], [gradient for _, gradient in pairs])
        leaves = interpreter.leaves.items()
        self._gradients[batch] = {value: store_tensor(leaf.grad) for value, leaf in leaves if leaf.grad is not None}

    def measure_segment(self, segment: Segment, sites: Sequence[Site]) -> None:
        """Add this rank's observations to those of `sites` that lie in `segment`."""
        for batch in track_progress(self._seeds, "Measuring sensitivity"):
            self._measure_batch(segment, batch, sites)


def measure_sites(tapes: TapeCache, batches: Sequence[Batch], sites: Sequence[Site], seed: int) -> None:
    backward_pass = BackwardPass(tapes, batches, seed)
    for segment in backward_pass.segments:
        backward_pass.measure_segment(segment, sites)
    for site in sites:
        site.reduce_across_ranks()
