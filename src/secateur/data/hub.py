"""Files of a Hugging Face model, on the hub or in a directory, and the hub's errors."""

import json
import sys
from pathlib import Path
from typing import Any

from secateur.core.errors import ModelError, describe_error, import_optional

_LOGIN = "run `hf auth login` or set HF_TOKEN"


def read_model_json(name: str, filename: str, revision: str | None) -> Any:
    """The parsed content of one of the model's files, or None if it has no such file."""
    path = Path(name) / filename
    if not Path(name).is_dir():
        hub = import_optional("huggingface_hub", "timm" if name.startswith("timm/") else "transformers")
        try:
            path = Path(hub.hf_hub_download(name, filename, revision=revision))
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except hub.errors.LocalEntryNotFoundError:
            # The request failed, so the file is only known to be absent if the cache records that.
            is_absent = hub.try_to_load_from_cache(name, filename, revision=revision) is not None
            if is_absent or (hub.is_offline_mode() and filename != "config.json"):
                return None
            raise
    return json.loads(path.read_bytes()) if path.is_file() else None


def explain_hub_error(error: BaseException | None, name: str, revision: str | None) -> ModelError | None:
    """The error to raise if a failed hub request caused `error`. Libraries wrap those in their own errors."""
    errors = sys.modules.get("huggingface_hub.errors")
    if errors is None or error is None or isinstance(error, errors.RemoteEntryNotFoundError):
        return None
    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"'{name}' is a gated model. Request access at https://huggingface.co/{name}, then {_LOGIN}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"--revision {revision or 'main'} is not a branch, tag or commit of '{name}'.")
    status_code = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.RepositoryNotFoundError) or status_code in (401, 403):
        return ModelError(
            f"'{name}' is not a local directory, and the Hugging Face Hub has no model of that name that you "
            f"may read. Check the spelling, as in timm/resnet18.a1_in1k. If it is private, {_LOGIN}."
        )
    explained = explain_hub_error(error.__cause__, name, revision)
    if explained is None and isinstance(error, errors.HfHubHTTPError | errors.LocalEntryNotFoundError):
        return ModelError(
            f"Cannot download '{name}' from the Hugging Face Hub. To use only cached files, set "
            f"HF_HUB_OFFLINE=1. {describe_error(error)}"
        )
    return explained
