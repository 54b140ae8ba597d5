"""A simulated machine, so that tests of latency budgets never depend on real time."""

from contextlib import ExitStack, contextmanager
from math import ceil, prod

import numpy as np

from secateur.calibration.reader import BatchReader
from secateur.export.timing import prepare_eager_call
from secateur.sparse.layers import BlockSparse, get_weight_matrix


class Clock:
    """A layer costs its MACs at widths rounded up to `width_multiple`, plus `overhead`. Smaller blocks cost more."""

    width_multiple = 1
    overhead = sparse_overhead = 0
    pruned_slowdown = 0.0
    """Extra latency of a pruned model, as a fraction, that per-layer measurements do not predict."""
    measurement_count = 0

    def compute_cost(self, module, output):
        if isinstance(module, BlockSparse):
            rows = output.numel() / module.shape[0]
            return self.sparse_overhead + rows * module.values.numel() * (1 + 0.8 / prod(module.block))
        outputs, inputs = get_weight_matrix(module).shape
        padded = prod(ceil(side / self.width_multiple) * self.width_multiple for side in (outputs, inputs))
        return output.numel() / outputs * padded

    @contextmanager
    def prepare_call(self, model, batch, decoding=False):
        """Yield a call that returns its simulated latency in milliseconds."""
        costs = []
        layers = [m for m in model.modules() if isinstance(m, BlockSparse) or get_weight_matrix(m) is not None]
        pruned = "_secateur_history" in vars(model) or any(isinstance(m, BlockSparse) for m in layers[1:])
        with ExitStack() as hooks, prepare_eager_call(model, batch, decoding) as call:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(lambda m, _, y: costs.append(self.compute_cost(m, y))))
            call()
        yield lambda: (sum(costs) + self.overhead * len(costs)) * (1 + self.pruned_slowdown * pruned) / 1e6

    def measure_interleaved(self, calls, device, seconds, rounds):
        self.measurement_count += 1
        return np.array([[call() for call in calls]] * rounds)

    def measure_ms(self, model, batch, decoding=False):
        with self.prepare_call(model, BatchReader(model).convert_batch(batch), decoding) as call:
            return call()
