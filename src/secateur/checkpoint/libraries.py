"""Describing a timm, torchvision or transformers model well enough to build it again."""

import copy
import inspect
import json
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

from torch import nn

from secateur.checkpoint import sentence_models
from secateur.checkpoint.history import extract_history
from secateur.checkpoint.manifest import History, ModelSource
from secateur.core.errors import CheckpointError, import_optional
from secateur.graph.configs import set_entry, write_settings

_TIMM_OPTIONS = {"num_classes", "in_chans", "img_size", "global_pool", "pretrained_cfg"}
_TIMM_CONFIG = {
    *("input_size", "test_input_size", "fixed_input_size", "interpolation", "crop_pct", "test_crop_pct"),
    *("crop_mode", "mean", "std", "num_classes", "label_names", "first_conv", "classifier"),
}
_TORCHVISION_OPTIONS = {"num_classes", "image_size", "aux_logits", "aux_loss", "transform_input"}
# Prefixes of the config keys that make transformers download files or import code.
_UNSAFE_PREFIXES = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config", "custom_")
_FLOAT_TAG = "__float__"
"""transformers writes a non-finite float as {"__float__": "Infinity"}, since JSON has none."""


def _decode_floats(settings: dict[str, Any]) -> dict[str, Any]:
    def decode_float(entries: dict[str, Any]) -> Any:
        return float(entries[_FLOAT_TAG]) if entries.keys() == {_FLOAT_TAG} else entries

    return json.loads(json.dumps(settings), object_hook=decode_float)


def _round_trip_json(value: Any) -> Any:
    return json.loads(json.dumps(value))


def _strip_unsafe_settings(settings: Any) -> Any:
    if not isinstance(settings, dict) or settings.keys() == {_FLOAT_TAG}:
        return settings
    unsafe_keys = {key for key in settings if key.startswith("__") or key.lstrip("_").startswith(_UNSAFE_PREFIXES)}
    return {key: _strip_unsafe_settings(value) for key, value in settings.items() if key not in unsafe_keys}


def _get_dense_shapes(model: nn.Module, history: History) -> list[list[int]]:
    """The shapes that the model's weight matrices and kernels had before pruning."""
    shapes = []
    for name, module in model.named_modules():
        sizes = {axis.dim: axis.size for axis in history.tensors.get(f"{name}.weight", [])}
        if len(shape := getattr(getattr(module, "weight", None), "shape", ())) > 1:
            shapes.append([sizes.get(dim, size) for dim, size in enumerate(shape)])
    return shapes


def _list_option_subsets(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    items = [(name, value) for name, value in options.items() if value is not None]
    for count in range(len(items) + 1):
        yield from map(dict, combinations(items, count))


def _list_timm_sources(model: Any) -> Iterator[ModelSource]:
    config = model.pretrained_cfg
    pool = getattr(model, "global_pool", None)
    required = {
        "num_classes": getattr(model, "num_classes", None),
        "pretrained_cfg": {k: v for k, v in config.items() if k in _TIMM_CONFIG},
    }
    channels = next((m.in_channels for m in model.modules() if hasattr(m, "padding_mode")), 3)
    sizes = (getattr(module, "img_size", None) for module in model.modules())
    optional = {
        "img_size": next((size for size in sizes if size), None),
        "in_chans": channels if channels != 3 else None,
        "global_pool": pool if isinstance(pool, str) else getattr(pool, "pool_type", None),
    }
    for options in _list_option_subsets(optional):
        yield ModelSource(library="timm", name=config["architecture"], options=_round_trip_json(required | options))


def _list_torchvision_sources(model: nn.Module, history: History) -> Iterator[ModelSource]:
    models = import_optional("torchvision.models", "torchvision")
    classes = {"num_classes": _get_dense_shapes(model, history)[-1][0]}
    options = classes | {name: getattr(model, name) for name in _TORCHVISION_OPTIONS if hasattr(model, name)}
    if hasattr(model, "aux_classifier"):
        options["aux_loss"] = model.aux_classifier is not None
    for name in models.list_models():
        if models.get_model_builder(name).__module__ == type(model).__module__:
            yield ModelSource(library="torchvision", name=name, options=options)


def _list_sentence_sources(model: Any, history: History) -> Iterator[ModelSource]:
    name = sentence_models.find_backbone_name(model)
    for backbone in list_candidate_sources(model.get_submodule(name), extract_history(history, name)):
        try:
            options = _round_trip_json(sentence_models.describe_modules(model))
        except AttributeError, TypeError:  # a custom module, which needs `model=` to load
            return
        yield ModelSource(
            library="sentence-transformers", name=backbone.name, options=options | {"backbone": backbone.options}
        )


def list_candidate_sources(model: Any, history: History) -> Iterator[ModelSource]:
    """Sources that may build the dense form of `model`. The caller verifies each by building it."""
    library = type(model).__module__.partition(".")[0]
    if library == "timm" and "architecture" in getattr(model, "pretrained_cfg", {}):
        yield from _list_timm_sources(model)
    elif library == "torchvision":
        yield from _list_torchvision_sources(model, history)
    elif library == "sentence_transformers" and sentence_models.find_backbone_name(model):
        yield from _list_sentence_sources(model, history)
    elif library == "transformers" and hasattr(model, "save_pretrained"):
        dense = copy.deepcopy(model.config)
        write_settings(dense, {path: setting.dense for path, setting in history.config.items()})
        for path, value in (entry for stack in history.layers.values() for entry in stack.config.items()):
            set_entry(dense, path, value)
        config = _strip_unsafe_settings(json.loads(dense.to_json_string(use_diff=False)))
        config |= {
            size.name.removeprefix("config."): size.dense
            for size in history.sizes
            if not size.module
            and size.name.startswith("config.")
            and size.item is None
            and size.name.removeprefix("config.") not in history.config
        }
        options = {"config": config, "eager_attention": model.config._attn_implementation == "eager"}
        if getattr(model, "generation_config", None):
            options["generation"] = _strip_unsafe_settings(json.loads(model.generation_config.to_json_string()))
        yield ModelSource(library="transformers", name=type(model).__name__, options=options)


def _validate_options(options: dict[str, Any], allowed: set[str]) -> dict[str, Any]:
    if unknown := sorted(options.keys() - allowed):
        raise CheckpointError(f"The checkpoint sets '{unknown[0]}', which is not part of the format.")
    return options


def build_dense_model(source: ModelSource, directory: Path) -> nn.Module:
    """The dense model, with arbitrary weights. A name is only looked up among the library's own models.

    `directory` is the checkpoint's, from which a sentence-transformers model takes its tokenizer.
    """
    if source.library == sentence_models.LIBRARY:
        backbone = ModelSource(library="transformers", name=source.name, options=source.options["backbone"])
        return sentence_models.build_sentence_model(build_dense_model(backbone, directory), source.options, directory)
    library = import_optional(source.library, source.library)
    if source.library == "timm":
        if source.name not in library.list_models():
            raise CheckpointError(f"This version of timm has no model named '{source.name}'.")
        options = dict(_validate_options(source.options, _TIMM_OPTIONS))
        overlay = _validate_options(options.pop("pretrained_cfg"), _TIMM_CONFIG)
        overlay = {key: tuple(v) if isinstance(v, list) else v for key, v in overlay.items()}
        return library.create_model(source.name, pretrained=False, pretrained_cfg_overlay=overlay, **options)
    if source.library == "torchvision":
        builder = library.models.get_model_builder(source.name)
        offline = {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
        skip_init = {"init_weights": False} if "aux_logits" in source.options else {}
        return builder(**_validate_options(source.options, _TORCHVISION_OPTIONS), **offline, **skip_init)
    model_class = getattr(library, source.name, None)
    if not isinstance(model_class, type) or not issubclass(model_class, library.PreTrainedModel):
        raise CheckpointError(f"This version of transformers has no model class named '{source.name}'.")
    return _build_transformer(library, model_class, source.options)


def _check_self_contained(settings: dict[str, Any]) -> None:
    """Some configs name another model, which transformers would fetch, or pass to timm with arbitrary options."""
    wraps_timm = settings.get("model_type") in ("timm_backbone", "timm_wrapper")
    for key, value in settings.items():
        if key in ("backbone", "architecture") and isinstance(value, str):
            fetches = ":" in value if wraps_timm else key == "backbone" and not settings.get("backbone_config")
        else:
            fetches = key in ("checkpoint_path", "pretrained", "pretrained_cfg_overlay") and bool(value)
        if fetches:
            raise CheckpointError(f"The checkpoint's config sets {key}={value!r}, which is not part of the format.")
        if isinstance(value, dict):
            _check_self_contained(value)


def _build_transformer(library: Any, model_class: Any, options: dict[str, Any]) -> nn.Module:
    _check_self_contained(options["config"])
    config = model_class.config_class.from_dict(_decode_floats(_strip_unsafe_settings(options["config"])))
    config._attn_implementation = "eager" if options["eager_attention"] else None
    model = model_class(config)
    if "generation" in options:
        model.generation_config = library.GenerationConfig.from_dict(_strip_unsafe_settings(options["generation"]))
    return model


def save_stock_config(model: Any, directory: Path) -> None:
    """Write the config files that `from_pretrained` reads."""
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(directory)
    if model.can_generate():
        model.generation_config.to_json_file(directory / "generation_config.json")
