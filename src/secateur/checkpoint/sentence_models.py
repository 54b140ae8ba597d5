"""Describing and rebuilding a sentence-transformers model: a transformers backbone, then pooling modules."""

from pathlib import Path
from typing import Any

from torch import nn

from secateur.core.errors import CheckpointError, import_optional

LIBRARY = "sentence-transformers"
MODEL_CONFIG_FILE = "config_sentence_transformers.json"
_MODULE_CLASSES = "Pooling", "Normalize", "Dense", "LayerNorm", "Dropout"
_MODEL_OPTIONS = "prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim"
_TRANSFORMER_OPTIONS = (
    *("max_seq_length", "query_length", "document_length", "do_lower_case"),
    *("processing_kwargs", "modality_config", "module_output_name", "unpad_inputs"),
)


def is_sentence_model(model: nn.Module) -> bool:
    """Whether `model` is a SentenceTransformer, or a sibling such as CrossEncoder."""
    return isinstance(model, nn.Sequential) and hasattr(type(model), "transformers_model")


def find_backbone_name(model: Any) -> str:
    """The module name of the transformers model inside a sentence-transformers model, or "" for any other."""
    backbone = model.transformers_model if is_sentence_model(model) else None
    return next((name for name, module in model.named_modules() if module is backbone), "")


def get_backbone(model: nn.Module) -> Any:
    """The transformers model inside a sentence-transformers model. Any other model is returned as it is."""
    return model.get_submodule(find_backbone_name(model))


def describe_modules(model: Any) -> dict[str, Any]:
    """The constructor arguments of everything but the backbone."""
    (_, transformer), *heads = model.named_children()
    return {
        "model": {key: getattr(model, key) for key in _MODEL_OPTIONS},
        "transformer": {key: getattr(transformer, key) for key in _TRANSFORMER_OPTIONS},
        "modules": [{"class": type(module).__name__, "config": module.get_config_dict()} for _, module in heads],
    }


def _build_module(modules: Any, class_name: str, config: dict[str, Any]) -> nn.Module:
    if class_name not in _MODULE_CLASSES:
        raise CheckpointError(f"The module class {class_name!r} is not part of the format.")
    if activation_name := config.get("activation_function"):
        activation = getattr(nn, activation_name.rpartition(".")[2], None)
        if not (activation_name.startswith("torch.nn.") and isinstance(activation, type)):
            raise CheckpointError(f"activation_function={activation_name!r} is not part of the format.")
        config = config | {"activation_function": activation()}
    return getattr(modules, class_name)(**config)


def build_sentence_model(backbone: Any, options: dict[str, Any], directory: Path) -> nn.Module:
    """A SentenceTransformer around `backbone`, with the tokenizer that is stored in `directory`."""
    library = import_optional("sentence_transformers", LIBRARY)
    modules: Any = import_optional("sentence_transformers.sentence_transformer.modules", LIBRARY)
    transformer_options = {key: options["transformer"][key] for key in _TRANSFORMER_OPTIONS}
    for modality in transformer_options["modality_config"].values():
        if modality["method"] != "forward":  # the library calls the backbone's method of this name
            raise CheckpointError(f"method={modality['method']!r} is not part of the format.")

    class PrebuiltTransformer(modules.Transformer):  # type: ignore[misc]
        """Transformer's constructor takes only a path, and `directory` has no dense weights."""

        def _load_config(self, *_: Any, **__: Any) -> tuple[Any, bool]:
            return backbone.config, False

        def _load_model(self, *_: Any, **__: Any) -> Any:
            return backbone

    offline = {"trust_remote_code": False, "local_files_only": True}
    transformer = PrebuiltTransformer(str(directory), processor_kwargs=offline, **transformer_options)
    transformer.__class__ = modules.Transformer
    heads = [_build_module(modules, module["class"], module["config"]) for module in options["modules"]]
    return library.SentenceTransformer(
        modules=[transformer, *heads],
        device=str(backbone.device),
        local_files_only=True,
        **{key: options["model"][key] for key in _MODEL_OPTIONS},
    )
