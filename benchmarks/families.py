"""One small model, with random weights, of every timm family and of the common transformers families.

As a script, it compares Secateur's MAC count of each with FlopCounterMode's, and exits with 1 if any differs.
"""

import argparse
import math
import re
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import data
import timm
import torch
import transformers

from secateur.calibration.reader import BatchReader
from secateur.cost.coverage import find_uncounted_operators
from secateur.graph.label_propagation import LabelPropagator, Trace
from secateur.graph.record import record_tape

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import oracles

_SMALL_MODEL_PATTERN = re.compile(
    r"zepto|atto|femto|pico|nano|xxs|xs|micro|mini|tiny|_ti|small|lite|slim|[bmstnl]0|[smtl]1|_[st]$|s12|0[0-5]|1[0-8]|26"
)


def _count_parameters(name, **options):
    try:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in timm.create_model(name, **options).parameters())
    except Exception:
        return 10**9  # it needs real tensors to be built, or lacks the option


def _build_timm_model(family):
    names = [name for name in timm.list_models(module=family) if not name.startswith("test_")]
    name = min(
        sorted(names, key=lambda name: (not _SMALL_MODEL_PATTERN.search(name), len(name)))[:6], key=_count_parameters
    )
    depth_options = {"depth": 2} if _count_parameters(name, depth=2) < _count_parameters(name) > 2e7 else {}
    native_size = timm.get_pretrained_cfg(name).input_size[-1] if timm.get_pretrained_cfg(name) else 224
    for size, options in (64, {}), (64, {"img_size": 64}), (128, {}), (native_size, {}):
        with suppress(Exception), torch.no_grad():
            model = timm.create_model(name, **options, **depth_options).eval()
            model(torch.randn(1, 3, size, size))
            break
    return f"{name}, depth 2" if depth_options else name, model, lambda count: torch.randn(count, 3, size, size)


def _make_text_inputs(count, length=12):
    ids = torch.randint(5, 200, (count, length + count))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _make_decoder_inputs(count):
    return {"decoder_input_ids": torch.randint(5, 200, (count, 6))}


def _make_image_inputs(count):
    return {"pixel_values": torch.randn(count, 3, 64, 64)}


_CONFIG_SIZES = {
    "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size": 128,
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers": 2,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": 8,
    "intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim d_inner": 384,
    "num_key_value_heads": 4,
    "head_dim d_kv d_head": 16,
    "rotary_dim": 8,
    "vocab_size": 200,
    "pad_token_id decoder_start_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "image_size": 64,
    "window_size": 2,
    "max_source_positions": 30,
}
_TRANSFORMERS = [
    (
        "AutoModelForCausalLM",
        "bloom codegen cohere falcon gemma gemma2 gemma3_text glm gpt2 gpt_bigcode gpt_neox gptj granite "
        "llama mamba mistral mixtral mpt olmo olmo2 opt phi phi3 qwen2 qwen3 smollm3 stablelm starcoder2",
        _make_text_inputs,
    ),
    (
        "AutoModelForSequenceClassification",
        "albert bert convbert deberta deberta-v2 distilbert electra modernbert mpnet roberta "
        "roformer xlm-roberta xlnet",
        _make_text_inputs,
    ),
    (
        "AutoModelForSeq2SeqLM",
        "bart blenderbot m2m_100 marian mbart mt5 pegasus t5",
        lambda n: _make_text_inputs(n) | _make_decoder_inputs(n),
    ),
    (
        "AutoModelForImageClassification",
        "beit convnext convnextv2 dinov2 mobilenet_v2 mobilevit poolformer regnet resnet segformer swin swinv2 vit",
        _make_image_inputs,
    ),
    ("AutoModel", "clip_vision_model siglip_vision_model", _make_image_inputs),
    ("AutoModelForCTC", "hubert wav2vec2 wavlm", lambda n: {"input_values": torch.randn(n, 6000)}),
    (
        "AutoModelForSpeechSeq2Seq",
        "whisper",
        lambda n: {"input_features": torch.randn(n, 80, 60)} | _make_decoder_inputs(n),
    ),
]


def _build_transformers_model(auto_class, model_type, make_batch):
    defaults = transformers.AutoConfig.for_model(model_type).to_dict()
    has_stages = "depths" in defaults or "hidden_sizes" in defaults
    settings = {
        name: size
        for names, size in _CONFIG_SIZES.items()
        for name in names.split()
        if name in defaults
        and not isinstance(defaults[name], list)
        and (name in ("image_size", "window_size") or not has_stages)
    }
    model = getattr(transformers, auto_class).from_config(transformers.AutoConfig.for_model(model_type, **settings))
    return type(model).__name__, model.eval(), make_batch


def list_families():
    """{family: () -> (model name, model, batch size -> batch)}"""
    builders = {
        f"timm/{family}": partial(_build_timm_model, family)
        for family in timm.list_modules()
        if timm.list_models(module=family)
    }
    for auto_class, model_types, make_batch in _TRANSFORMERS:
        builders |= {
            f"transformers/{name}": partial(_build_transformers_model, auto_class, name, make_batch)
            for name in model_types.split()
        }
    return builders


def _compare_mac_counts(model, inputs):
    """Return Secateur's MAC count, FlopCounterMode's, and the weight operators that have no cost formula."""
    oracles.count_macs(model, inputs)  # fills caches, as the untraced call before each trace does
    batch = BatchReader(model).convert_batch(inputs)
    trace = Trace(batch, False, record_tape(model, batch))
    LabelPropagator(model).add_trace(trace)
    mac_count = sum(math.prod(map(len, term)) for link in trace.op_contexts for term in link.macs)
    uncounted = {str(op.target) for op, _ in find_uncounted_operators(model, trace)}
    return mac_count, oracles.count_macs(model, inputs), sorted(uncounted)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    pattern, mismatch_count = parser.parse_args().only, 0
    data.print_header("Family", "Secateur", "FlopCounterMode", "Difference", "Operators without a formula")
    for family, build in list_families().items():
        if re.search(pattern, family):
            torch.manual_seed(0)
            _, model, make_batch = build()
            actual, expected, uncounted = _compare_mac_counts(model, make_batch(1))
            mismatch_count += actual != expected or bool(uncounted)
            data.print_row(family, actual, expected, actual - expected, ", ".join(uncounted))
    return int(mismatch_count > 0)


if __name__ == "__main__":
    sys.exit(main())
