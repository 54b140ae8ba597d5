"""How a transformers decoder maps to an architecture of llama.cpp: its metadata and its tensors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from secateur.core.errors import ModelError

ARCHITECTURES = {
    **dict.fromkeys(["llama", "mistral", "qwen2"], "llama"),
    **{"qwen3": "qwen3", "gemma": "gemma", "gemma2": "gemma2", "gemma3_text": "gemma3"},
}
"""By `model_type`. Only the graph of `llama` also exists with per-layer widths, as `deci`."""
_LAYER_COUNTS_WITH_OTHER_SCALE = {"gemma2": 46, "gemma3": 62}
"""At these depths llama.cpp scales attention by the hidden size per head, not by the head size."""


def get_architecture(model: nn.Module) -> str:
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type not in ARCHITECTURES or not hasattr(model, "lm_head"):
        raise ModelError(
            f"runtime='llama.cpp' needs a transformers causal language model of type {', '.join(ARCHITECTURES)}, "
            f"not a {type(model).__name__}."
        )
    return ARCHITECTURES[model_type]


def _interleave_rotary_pairs(rows: Tensor, head_size: int) -> Tensor:
    """transformers rotates channel i with i + head_size / 2, and the `llama` graph with its neighbour."""
    return rows.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


@dataclass(frozen=True, eq=False)
class Decoder:
    """Widths are read from the tensors, since the config of a pruned model may still hold the dense ones."""

    model: Any

    @property
    def _family(self) -> str:
        return get_architecture(self.model)

    @property
    def layers(self) -> Any:
        return self.model.model.layers

    @property
    def _head_size(self) -> int:
        return self.layers[0].self_attn.head_dim

    def _list_widths(self) -> dict[str, list[int]]:
        try:
            return {
                "feed_forward_length": [len(layer.mlp.up_proj.weight) for layer in self.layers],
                "attention.head_count": [len(x.self_attn.q_proj.weight) // self._head_size for x in self.layers],
                "attention.head_count_kv": [len(x.self_attn.k_proj.weight) // self._head_size for x in self.layers],
            }
        except AttributeError as error:
            raise ModelError(f"A GGUF file needs the attention and the MLP of every layer, but {error}.") from error

    @property
    def architecture(self) -> str:
        if all(len(set(widths)) == 1 for widths in self._list_widths().values()):
            return self._family
        if self._family != "llama":
            raise ModelError(f"llama.cpp's {self._family} architecture needs the same widths in every layer.")
        return "deci"

    def _get_rope(self, layer_type: str = "full_attention") -> dict[str, Any]:
        parameters = self.model.config.rope_parameters
        rope = parameters.get(layer_type, parameters)
        supported = ("default", "linear", "llama3", "yarn") if self._family == "llama" else ("default", "linear")
        if rope["rope_type"] not in supported or rope.get("partial_rotary_factor", 1) != 1:
            raise ModelError(f"The rotary embedding {rope} cannot be written for llama.cpp's {self._family}.")
        return rope

    def _describe_windows(self) -> dict[str, Any]:
        config = self.model.config
        window, layer_types = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
        if not window or (layer_types and "sliding_attention" not in layer_types):
            return {}
        if self._family not in ("gemma2", "gemma3"):  # these graphs have no window, and are exact within one
            return {"context_length": min(window, config.max_position_embeddings)}
        is_full = [layer_type == "full_attention" for layer_type in config.layer_types]
        period = [*is_full, True].index(True) + 1
        if is_full != [(index + 1) % period == 0 for index in range(len(is_full))]:
            raise ModelError("llama.cpp needs the layers of full attention at regular intervals.")
        return {
            "attention.sliding_window": window,
            "attention.sliding_window_pattern": period,
            "rope.freq_base_swa": float(self._get_rope("sliding_attention")["rope_theta"]),
        }

    def describe_hyperparameters(self) -> dict[str, Any]:
        """The metadata under the architecture's prefix."""
        config, rope, (vocabulary_size, hidden_size) = (
            self.model.config,
            self._get_rope(),
            self.model.lm_head.weight.shape,
        )
        widths = self._list_widths()
        entries = {
            "context_length": config.max_position_embeddings,
            "vocab_size": vocabulary_size,
            "embedding_length": hidden_size,
            "block_count": len(self.layers),
            **(widths if self.architecture == "deci" else {key: values[0] for key, values in widths.items()}),
            **dict.fromkeys(
                ["attention.key_length", "attention.value_length", "rope.dimension_count"], self._head_size
            ),
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            "rope.freq_base": float(rope["rope_theta"]),
            **self._describe_windows(),
        }
        if rope["rope_type"] == "linear" and self._family != "llama":
            entries |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
        caps = {name: getattr(config, name, None) for name in ("attn_logit_softcapping", "final_logit_softcapping")}
        return entries | {name: float(cap) for name, cap in caps.items() if cap}

    def compute_rope_factors(self) -> Tensor | None:
        """The divisor of each rotary frequency, which expresses any fixed scaling in the `llama` graph."""
        if self._family != "llama" or (rope := self._get_rope())["rope_type"] == "default":
            return None
        exponents = torch.arange(0, self._head_size, 2) / self._head_size
        return rope["rope_theta"] ** -exponents / self.model.model.rotary_emb.inv_freq.float().cpu()

    def _compute_query_gain(self) -> float:
        """The model's attention scale over the one that llama.cpp applies."""
        width: float = self._head_size
        if _LAYER_COUNTS_WITH_OTHER_SCALE.get(self._family) == len(self.layers):
            width = self.model.lm_head.weight.shape[1] // self._list_widths()["attention.head_count"][0]
        rotary_gain = getattr(self.model.model.rotary_emb, "attention_scaling", 1.0) ** 2
        return self.layers[0].self_attn.scaling * rotary_gain * width**0.5

    def convert_parameter(self, name: str) -> Tensor:
        """The parameter in float32, as llama.cpp computes with it."""
        tensor, module = self.model.get_parameter(name).detach().to(torch.float32, copy=True), name.split(".")[-2]
        if self._family.startswith("gemma") and module.endswith("norm"):
            tensor = tensor + 1
        if module == ("q_norm" if hasattr(self.layers[0].self_attn, "q_norm") else "q_proj"):
            tensor = tensor * self._compute_query_gain()
        if self._family == "llama" and module in ("q_proj", "k_proj"):
            tensor = _interleave_rotary_pairs(tensor, self._head_size)
        return tensor
