"""Loading a model from a hub name, a torchvision name, a directory or a factory."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from secateur.checkpoint.io import load
from secateur.checkpoint.manifest import MANIFEST, read_manifest
from secateur.checkpoint.preprocessing import PREPROCESSOR_CONFIGS, has_preprocessor, load_preprocessor
from secateur.checkpoint.sentence_models import LIBRARY, MODEL_CONFIG_FILE, is_sentence_model
from secateur.core.errors import ModelError, SecateurError, describe_error, import_optional
from secateur.core.model_validation import unwrap_model
from secateur.core.models import seed_generators
from secateur.data.factories import call_factory, is_factory
from secateur.data.hub import explain_hub_error, read_model_json
from secateur.data.options import warn
from secateur.data.weights import Weights, find_pretrained_file
from secateur.graph.output_comparison import suppress_warnings

_TORCHVISION_NAME = re.compile(r"(torchvision[/:])?(\w+)")


class MissingPreprocessorError(ModelError):
    """The model's origin was read, and has no tokenizer or image processor."""


def get_input_weight(model: Any) -> Tensor:
    """The token embeddings of a transformers model that reads text, or else its first parameter."""
    input_layer = model.get_input_embeddings() if model.main_input_name == "input_ids" else model
    return next(input_layer.parameters()).detach()


@dataclass
class LoadedModel:
    """A model, with the preprocessing metadata of its origin."""

    model: nn.Module
    torchvision_weights: Any = None
    trust_remote_code: bool = False
    origin: str | None = None
    """The hub name or directory that has the model's preprocessor, at `revision`. None for a factory."""
    revision: str | None = None
    loaded_preprocessor: Any = None
    factory_input_weight: Tensor | None = None
    """The input layer's weight of a transformers model from a factory, before `--weights` is applied."""

    def _check_factory_origin(self, name: str) -> None:
        """Raise unless the model stored at a factory's `name_or_path` has the same input layer.

        `name_or_path` records neither `revision`, `subfolder` nor added tokens.
        """
        model: Any = self.model
        weight, is_same = self.factory_input_weight, False
        if weight is not None:
            with suppress(OSError, ValueError, TypeError, RuntimeError), suppress_warnings(), seed_generators(0):
                is_same = get_input_weight(type(model).from_pretrained(name)).to(weight).equal(weight)
        if not is_same:
            raise ModelError(
                f"The model's name_or_path={name!r} does not identify its tokenizer or image processor. "
                "Return both from the factory: `return model, tokenizer`."
            )

    def get_preprocessor(self) -> Any:
        """The model's tokenizer or image processor, which is loaded once."""
        if is_sentence_model(self.model):
            return self.model.processor
        if self.loaded_preprocessor is None:
            self.loaded_preprocessor = self._load_preprocessor()
        return self.loaded_preprocessor

    def _load_preprocessor(self) -> Any:
        name, hub_configs = self.origin or str(getattr(self.model, "name_or_path", "")), []
        try:
            if self.origin is None:
                self._check_factory_origin(name)
            if not Path(name).is_dir():
                # Fetched here, since transformers treats a failed download as an absent file.
                hub_configs = [read_model_json(name, file, self.revision) for file in PREPROCESSOR_CONFIGS]
            return load_preprocessor(name, self.trust_remote_code, self.revision)
        except (OSError, ValueError, ImportError) as error:
            if any(hub_configs) and not isinstance(error, ImportError):
                fallback = ModelError(f"Cannot load the preprocessor of '{name}'. {describe_error(error)}")
            else:
                fallback = MissingPreprocessorError(
                    f"'{name}' has no usable tokenizer or image processor. In Python, store one with "
                    f"save(..., preprocessor=tokenizer). {describe_error(error)}"
                )
            raise explain_hub_error(error, name, self.revision) or fallback from error

    def find_preprocessor(self) -> Any:
        """The preprocessor to save: the one in use, or else that of `origin`, if it has one."""
        if self.origin:
            with suppress(MissingPreprocessorError):
                return self.get_preprocessor()
        return self.loaded_preprocessor


def _read_config(name: str, revision: str | None) -> dict[str, Any]:
    path = Path(name)
    if path.is_file():
        raise ModelError(
            f"'{name}' is a file, not a model directory. If it contains weights, name the model and add "
            f"--weights {name}. The model may be your own: file.py:factory."
        )
    is_path = name.startswith((".", "/")) and not path.exists()
    if is_path or (config := read_model_json(name, "config.json", revision)) is None:
        raise ModelError(f"'{name}' is not a model directory: it has no config.json or {MANIFEST}.")
    return config


def _is_sentence_transformer(name: str, revision: str | None) -> bool:
    if read_model_json(name, "modules.json", revision) is None:
        return False
    model_type = (read_model_json(name, MODEL_CONFIG_FILE, revision) or {}).get("model_type")
    # A CrossEncoder is its transformers model. Any other type would lose modules if it were loaded as one.
    if model_type not in (None, "SentenceTransformer", "CrossEncoder"):
        raise ModelError(f"'{name}' has model_type={model_type!r}. Build it in a file.py:factory.")
    return model_type != "CrossEncoder"


def _load_sentence_transformer(name: str, revision: str | None, trust_remote_code: bool) -> nn.Module:
    library = import_optional("sentence_transformers", LIBRARY)
    import_optional("transformers", "transformers").logging.disable_progress_bar()
    return library.SentenceTransformer(name, device="cpu", revision=revision, trust_remote_code=trust_remote_code)


def _load_transformers(name: str, config: dict[str, Any], revision: str | None, trust_remote_code: bool) -> nn.Module:
    transformers = import_optional("transformers", "transformers")
    transformers.logging.disable_progress_bar()
    class_name = (config.get("architectures") or ["AutoModel"])[0]
    auto_names = [key for key, value in config.get("auto_map", {}).items() if str(value).endswith(f".{class_name}")]
    model_class: Any = getattr(transformers, auto_names[0] if auto_names and trust_remote_code else class_name, None)
    if not hasattr(model_class, "from_pretrained"):
        hint = (
            "It comes with its own code, which runs only with --trust-remote-code."
            if auto_names
            else "Upgrade transformers, or build the model in a file.py:factory."
        )
        raise ModelError(f"'{name}' is a {class_name}, which is not part of transformers. {hint}")
    options = {"revision": revision, "trust_remote_code": trust_remote_code, "output_loading_info": True}
    model, loading_info = model_class.from_pretrained(name, **options)
    if not loading_info["missing_keys"]:
        return model
    if model.base_model is not model:
        # `architectures` can name the head that a base model was trained with, and saved without.
        base_model, base_info = type(model.base_model).from_pretrained(name, **options)
        if not base_info["missing_keys"] and not base_info["unexpected_keys"]:
            warn(f"'{name}' stores no {class_name} head, so it is loaded as {type(base_model).__name__}.")
            return base_model
    raise ModelError(f"'{name}' has no weights for '{min(loading_info['missing_keys'])}'.")


def _build_for_weights(build: Callable[..., nn.Module], weights: Weights | None) -> nn.Module:
    """Call `build`, with the class count of `weights` if that differs from the default."""
    model = build()
    class_count = weights and weights.count_classes(model)
    return build(num_classes=class_count) if class_count else model


def _get_torchvision_weights(name: str) -> Any:
    """The default weights of a torchvision classifier, which describe its preprocessing and classes."""
    models = import_optional("torchvision.models", "torchvision")
    return models.get_model_weights(name).DEFAULT if name in models.list_models(module=models) else None


def _load_torchvision_model(name: str, weights: Weights | None, pretrained: bool) -> LoadedModel:
    if (default_weights := _get_torchvision_weights(name)) is None:
        raise ModelError(f"torchvision has no image classifier named '{name}'. Use a file.py:factory.")
    build = partial(import_optional("torchvision.models", "torchvision").get_model, name)
    if pretrained:
        return LoadedModel(build(weights=default_weights), default_weights)
    model = _build_for_weights(build, weights)
    if hasattr(model, "transform_input"):
        raise ModelError(f"Weights do not record {name}'s transform_input. Build it in a file.py:factory.")
    return LoadedModel(model, default_weights)


def _load_checkpoint(directory: str) -> LoadedModel:
    source = read_manifest(Path(directory)).source
    if source is None:
        raise ModelError(
            f"Secateur cannot build the model in '{directory}' by itself. Name the dense model, such as "
            f"file.py:factory, and add --weights {directory}."
        )
    weights = _get_torchvision_weights(source.name) if source.library == "torchvision" else None
    return LoadedModel(load(directory), weights, origin=directory if source.library == "transformers" else None)


def _load_factory_model(name: str) -> LoadedModel:
    returned = call_factory(name)
    model, preprocessor = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)
    if not isinstance(model, nn.Module) or not (preprocessor is None or hasattr(preprocessor, "save_pretrained")):
        raise ModelError(
            f"'{name}' must return a torch.nn.Module, or one and its transformers tokenizer or processor, "
            f"not {type(returned).__name__}."
        )
    loaded = LoadedModel(model := unwrap_model(model), loaded_preprocessor=preprocessor)
    if preprocessor is None and hasattr(model, "main_input_name") and vars(model).get("name_or_path"):
        with suppress(NotImplementedError):  # from get_input_embeddings
            loaded.factory_input_weight = get_input_weight(model).clone()
    return loaded


def _build_model(
    name: str, weights: Weights | None, pretrained: bool, revision: str | None, trust_remote_code: bool
) -> LoadedModel:
    is_local = is_factory(name) or Path(name).exists()
    match = None if is_local else _TORCHVISION_NAME.fullmatch(name)
    is_torchvision = match and (match[1] or (find_spec("torchvision") and _get_torchvision_weights(name)))
    if revision and (is_local or is_torchvision):
        raise ModelError(f"--revision {revision} needs a Hugging Face model name, which '{name}' is not.")
    if is_factory(name):
        return _load_factory_model(name)
    if (Path(name) / MANIFEST).exists():
        return _load_checkpoint(name)
    if match and is_torchvision:
        return _load_torchvision_model(match[2], weights, pretrained)
    config = _read_config(name, revision)
    if "architecture" in config and config.get("model_type") in (None, "timm_wrapper"):
        location = f"local-dir:{name}" if is_local else f"hf-hub:{name}{f'@{revision}' if revision else ''}"
        build = partial(import_optional("timm", "timm").create_model, location, pretrained=pretrained)
        return LoadedModel(_build_for_weights(build, weights))
    if _is_sentence_transformer(name, revision):
        return LoadedModel(_load_sentence_transformer(name, revision, trust_remote_code))
    model = _load_transformers(name, config, revision, trust_remote_code)
    return LoadedModel(model, origin=name, revision=revision)


def open_model(
    name: str, weights: str | None = None, trust_remote_code: bool = False, revision: str | None = None
) -> LoadedModel:
    """`weights` is a weights file, a `save_pretrained` directory, or a checkpoint pruned from this model."""
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    checkpoint = Path(weights).expanduser() if weights and Path(weights).expanduser().is_dir() else None
    if checkpoint and not (checkpoint / MANIFEST).exists() and (weights_file := find_pretrained_file(checkpoint)):
        weights, checkpoint = str(weights_file), None
    stored = Weights(weights) if weights and not checkpoint else None
    try:
        with seed_generators(0):
            loaded = _build_model(name, stored, weights is None, revision, trust_remote_code)
    except SecateurError:
        raise
    except Exception as error:
        raise explain_hub_error(error, name, revision) or ModelError(
            f"Cannot load '{name}' as a directory, or as a name such as timm/resnet18.a1_in1k or "
            f"torchvision/resnet18. {describe_error(error)}"
        ) from error
    if stored:
        stored.load_into(loaded.model)
    if checkpoint and has_preprocessor(checkpoint) and loaded.loaded_preprocessor is None:
        loaded = replace(loaded, origin=str(checkpoint), revision=None)
    model = load(checkpoint, loaded.model) if checkpoint else loaded.model.eval()
    return replace(loaded, model=model, trust_remote_code=trust_remote_code)
