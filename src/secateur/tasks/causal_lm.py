"""Next-token prediction, for which the input is its own label."""

import torch
from torch import Tensor, nn

from secateur.core.batch import IGNORE_INDEX, Batch, Metric
from secateur.core.nested import list_named_tensors
from secateur.tasks.generic import GenericTask
from secateur.tasks.metrics import Perplexity, RelativeError


class CausalLMTask(GenericTask):
    def matches_model(self, model: nn.Module) -> bool:
        can_generate = getattr(model, "can_generate", bool)
        return bool(can_generate()) and not getattr(model.config, "is_encoder_decoder", False)

    def get_prompt(self, batch: Batch) -> Tensor | None:
        inputs = list_named_tensors(batch.inputs)
        candidates = (tensor for _, tensor in inputs if tensor.ndim == 2 and tensor.dtype == torch.long)
        return dict(inputs).get("input_ids", next(candidates, None))

    def get_labels(self, batch: Batch) -> Tensor | None:
        if (labels := super().get_labels(batch)) is not None or isinstance(batch.labels, Tensor):
            return labels
        tokens = self.get_prompt(batch)
        if tokens is not None and (masks := batch.get_token_masks()):
            return torch.where(masks[0] & masks[0].roll(1, 1), tokens, IGNORE_INDEX)
        return tokens

    def _pair_positions(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return logits[:, :-1], labels[:, 1:]

    def create_metric(self, batch: Batch) -> Metric:
        return RelativeError() if self.get_labels(batch) is None else Perplexity()
