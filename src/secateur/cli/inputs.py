"""The flags that select the model and configure the data readers."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from secateur.core.errors import CheckpointError
from secateur.data.options import ReaderOptions

if TYPE_CHECKING:
    from secateur.config import PruneConfig
    from secateur.data.loader import DatasetLoader


def _make_option(metavar: str, help_text: str) -> Any:
    return Option(metavar=metavar, help=help_text, show_default=False)


@dataclass(frozen=True)
class InputOptions:
    name: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A timm, transformers or sentence-transformers hub name or directory, torchvision/NAME, "
            "file.py:factory, or a Secateur output directory.",
        ),
    ]
    weights: Annotated[
        str | None, _make_option("PATH", "A safetensors file, a state dict, a shard index, or a checkpoint of MODEL.")
    ] = None
    revision: Annotated[str | None, _make_option("NAME", "The branch, tag or commit of a hub model.")] = None
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the code that comes with a transformers model.")
    ] = False
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        Option(help="By default as stored, or float32 on a CPU that lacks the stored type.", show_default=False),
    ] = None
    forward: Annotated[str | None, _make_option("FILE.py:FUNCTION", "Maps (model, batch) to the outputs.")] = None
    batch_size: Annotated[int, Option(min=1, help="Samples per batch.")] = ReaderOptions.batch_size
    image_column: Annotated[str | None, _make_option("NAME", "The column of images, or of their paths.")] = None
    text_column: Annotated[list[str] | None, _make_option("NAME", "The column of texts. Twice for a pair.")] = None
    input_column: Annotated[str | None, _make_option("NAME", "The array of inputs in an .npz file.")] = None
    label_column: Annotated[str | None, _make_option("NAME", "The column or array of labels.")] = None
    labels: Annotated[bool, Option(help="Without labels, outputs are compared with the dense model's.")] = True
    classes: Annotated[
        str | None, _make_option("A,B,...", "The class names in the model's order, or a file with one on each line.")
    ] = None
    encoding: Annotated[str, _make_option("NAME", "The encoding of text files, if not UTF-8.")] = ReaderOptions.encoding
    max_length: Annotated[
        int | None, Option(min=2, help="Tokens per sample. By default up to 512, or 128 for a language model.")
    ] = None
    image_size: Annotated[str | None, _make_option("SIZE", "Resize and crop images, as in 224 or 64x128.")] = None
    mean: Annotated[str | None, _make_option("R,G,B", "The normalisation mean, for pixels from 0 to 1.")] = None
    std: Annotated[str | None, _make_option("R,G,B", "The normalisation standard deviation.")] = None

    def open_loader(
        self, device: str | None = None, keeps_dtype: bool = False, config: PruneConfig | None = None
    ) -> DatasetLoader:
        """A model that `config` will stream keeps its dtype, and is never in memory as a whole."""
        import torch

        from secateur.core.arithmetic import is_slow_dtype
        from secateur.core.models import cast_model, get_float_dtype
        from secateur.data.loader import DatasetLoader
        from secateur.data.models import open_model
        from secateur.pipeline.source_model import get_scratch_directory, should_stream

        reader_options = ReaderOptions(**{field.name: getattr(self, field.name) for field in fields(ReaderOptions)})
        loaded = open_model(self.name, self.weights, self.trust_remote_code, self.revision)
        directory = get_scratch_directory(config) if config and should_stream(loaded.model, config) else None
        if self.dtype:
            cast_model(loaded.model, getattr(torch, self.dtype), directory)
        elif not (keeps_dtype or directory) and is_slow_dtype(get_float_dtype(loaded.model), device or "cpu"):
            cast_model(loaded.model, torch.float32)
        return DatasetLoader(loaded, reader_options)

    def resolve_forward(self, model: Any) -> Any:
        from secateur.checkpoint.sentence_models import is_sentence_model
        from secateur.data.factories import find_function
        from secateur.data.texts import embed_sentences

        if self.forward:
            return find_function(self.forward)
        return embed_sentences if is_sentence_model(model) else None

    def check_output_file(self, output_path: Path, data: str) -> None:
        """Raise if `output_path` is the same file as one of the command's inputs."""
        sources = {"MODEL": self.name, "--data": data}
        sources |= {f"--{name}": getattr(self, name) or "" for name in ("weights", "forward", "classes")}
        target = output_path.expanduser()
        for flag, source in sources.items():
            # A source may also be FILE:KEY or file.py:function.
            paths = (Path(name).expanduser() for name in (source, source.rpartition(":")[0]) if name)
            if target.exists() and any(path.exists() and path.samefile(target) for path in paths):
                raise CheckpointError(
                    f"--out {output_path} would replace the input {flag} {source}. Choose another path."
                )
