"""Writing a model as ONNX or as a torch.export program, once the file is known to give the same outputs."""

import warnings
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import sympy  # type: ignore[import-untyped]
import torch
from torch import nn

from secateur.core.batch import Batch, Runner
from secateur.core.batching import accepts_batch, run_forward
from secateur.core.errors import CheckpointError, ModelError, SecateurError
from secateur.core.files import PathLike, stage_file
from secateur.core.model_validation import unwrap_model
from secateur.core.nested import list_tensors
from secateur.core.settings import use_export_precision
from secateur.export.formats import FORMATS
from secateur.export.generation import (
    GraphTransform,
    check_generation_export,
    check_unused_paths,
    stage_client_configs,
    write_generation_graphs,
)
from secateur.export.guards import (
    Condition,
    collect_guards,
    derive_condition,
    list_boundary_batches,
    satisfies_condition,
)
from secateur.export.onnx import make_portable, require_onnx, use_portable_defaults, wrap_export_errors
from secateur.export.program import ExportWrapper, Program, capture_program, use_symbolic_recurrence
from secateur.export.shapes import (
    Lengths,
    add_image_extents,
    find_dynamic_lengths,
    find_other_image_lengths,
    list_check_batches,
    resize_batch,
)
from secateur.graph.output_comparison import compute_output_error, get_tolerance
from secateur.graph.variants import mask_last_token
from secateur.sparse.layers import BlockSparse, densify


def check_export_path(path: PathLike) -> Path:
    """Validate and expand `path`. This needs no model, so it can run before one is loaded."""
    target = Path(path).expanduser()
    if target.suffix.lower() not in FORMATS:
        raise SecateurError(f"The format follows the suffix, so '{path}' must end in .onnx or .pt2.")
    if target.is_dir():
        raise CheckpointError(f"'{path}' is a directory. Give the path of a file.")
    if target.suffix.lower() == ".onnx":
        require_onnx()
        if (weights_path := target.with_name(f"{target.name}.data")).exists():
            raise CheckpointError(
                f"'{weights_path}' belongs to an earlier export, and two files cannot be replaced in one step. "
                "Choose another name, or remove them."
            )
    return target


def _format_shapes(program: Program, batch: Batch) -> str:
    return ", ".join(str(tuple(tensor.shape)) for tensor in program.call.build_feeds(batch).values())


def _verify_outputs(run: Runner, program: Program, batch: Batch, target: str) -> None:
    model, shapes = program.call.model, _format_shapes(program, batch)
    expected = list_tensors(run_forward(model, batch))
    if not expected:
        raise ModelError("The model returns no tensors, so there is nothing to export.")
    with wrap_export_errors(f"{target} that runs on inputs of shape {shapes}"), torch.no_grad():
        error = compute_output_error(run(batch), expected)
    if error > get_tolerance(model):
        raise ModelError(
            f"As {target}, the model's outputs differ from PyTorch's by {error:.2%} on inputs of shape "
            f"{shapes}, so nothing was written. Its forward may be random, or keep state between calls."
        )


def _matches_model(run: Runner, program: Program, batch: Batch) -> bool:
    try:
        for example in (batch, mask_last_token(batch)) if batch.get_token_masks() else (batch,):
            _verify_outputs(run, program, example, "a file")
    except ModelError:
        return False
    return True


def _check_image_lengths(program: Program, condition: Condition, image_lengths: Lengths) -> None:
    """Raise if the graph is not valid at `image_lengths`. It would then only be slower than a static one."""
    batch = resize_batch(program.call.batch, program.lengths | image_lengths)
    is_dynamic = image_lengths.keys() <= program.lengths.keys()
    if image_lengths and not (is_dynamic and satisfies_condition(condition, program, batch)):
        raise ModelError(f"The file would reject inputs of shape {_format_shapes(program, batch)}.")


def _write_guarded(
    model: nn.Module, batch: Batch, lengths: Lengths, image_lengths: Lengths, suffix: str, path: Path
) -> tuple[Program, Condition, Runner]:
    """Write a file that raises at the input shapes where its graph is not known to be valid."""
    with wrap_export_errors(FORMATS[suffix].description), use_symbolic_recurrence():
        program = capture_program(model, batch, lengths)
        _check_image_lengths(program, collect_guards(program), image_lengths)  # before the slower steps
        writer = FORMATS[suffix](program)
        run = writer.write_file(path)
        condition = derive_condition(program, partial(_matches_model, run, program))
        _check_image_lengths(program, condition, image_lengths)  # conversion can add guards
        if condition is not sympy.true:
            del run  # a session maps the files that are about to be replaced
            writer.add_guards(condition)
            run = writer.write_file(path)
    return program, condition, run


def _write_verified(model: nn.Module, batch: Batch, suffix: str, path: Path) -> tuple[Program, list[str]]:
    """Write and verify the file, and describe each restriction that it adds to the model's input shapes."""
    lengths = find_dynamic_lengths(model, batch)
    run_forward(model, resize_batch(batch, lengths))
    if image_lengths := find_other_image_lengths(model, batch, lengths):
        with suppress(ModelError):  # images then keep the example's size
            return _write_at_lengths(model, batch, suffix, path, lengths, image_lengths)
    return _write_at_lengths(model, batch, suffix, path, lengths, {})


def _write_at_lengths(
    model: nn.Module, batch: Batch, suffix: str, path: Path, sequence_lengths: Lengths, image_lengths: Lengths
) -> tuple[Program, list[str]]:
    dynamic_lengths = add_image_extents(batch, sequence_lengths, image_lengths)
    program, condition, run = _write_guarded(model, batch, dynamic_lengths, image_lengths, suffix, path)
    if not satisfies_condition(condition, program, batch):
        # The traced sizes take another branch than the example's sizes do.
        del run
        lengths = {extent: extent.size for extent in dynamic_lengths if extent.size > 1}
        program, condition, run = _write_guarded(model, batch, lengths, image_lengths, suffix, path)
    _verify_outputs(run, program, resize_batch(batch, program.lengths), FORMATS[suffix].description)
    restrictions, rejected_batch = [], None
    check_batches = list_check_batches(batch, program.lengths, image_lengths)
    for variant in *check_batches, *list_boundary_batches(program, condition):
        is_valid = satisfies_condition(condition, program, variant)
        if (is_valid or rejected_batch is None) and accepts_batch(model, variant):
            if is_valid:
                _verify_outputs(run, program, mask_last_token(variant), FORMATS[suffix].description)
            else:
                rejected_batch = variant
    if static_dims := sorted({extent.dim for extent in dynamic_lengths.keys() - program.lengths.keys()}):
        restrictions.append(
            f"The model's code fixes axis {' and '.join(map(str, static_dims))} of its inputs, as a Python loop "
            "does, so the exported file takes only the example's length there."
        )
    if rejected_batch is not None:
        restrictions.append(
            f"The model's code branches on the shape of its inputs, so the file requires {condition}. "
            f"It raises an error at other shapes, such as {_format_shapes(program, rejected_batch)}."
        )
    return program, restrictions


def export_model(
    model: nn.Module,
    batch: Batch,
    path: PathLike,
    *,
    dense: bool = False,
    kv_cache: bool = False,
    transform: GraphTransform | None = None,
) -> None:
    """Write `model`, as it is called on `batch`, to an .onnx or .pt2 file. See docs/deployment.md.

    With `kv_cache`, `transform` rewrites each graph after that is verified.
    """
    target, model = check_export_path(path), unwrap_model(model)
    suffix = target.suffix.lower()
    if kv_cache:
        check_generation_export(model, target)
    if any(isinstance(module, BlockSparse) for module in model.modules()):
        if suffix == ".onnx" and not dense:
            raise SecateurError(
                "ONNX has no block-sparse layers, so the file would be as large and slow as a dense model's. "
                "Export to .pt2 to keep them, or pass dense=True (--dense) to write zeros in their place."
            )
        model = densify(model) if dense else model
    if suffix == ".onnx":
        model = make_portable(model)
    defaults = use_portable_defaults() if suffix == ".onnx" else nullcontext()
    with torch.inference_mode(False), use_export_precision(), defaults, stage_file(target) as staging:
        if kv_cache:
            messages = write_generation_graphs(model, batch, staging, transform)
            messages += stage_client_configs(model, staging.parent, target.parent)
            check_unused_paths(target.with_name(file.name) for file in staging.parent.iterdir() if file != staging)
        else:
            messages = _write_verified(model, batch, suffix, staging)[1]
    for message in messages:
        warnings.warn(message, stacklevel=3)


def write_verified_onnx(model: nn.Module, batch: Batch, path: Path) -> tuple[ExportWrapper, list[str]]:
    """Write the file that `export_model` would. Return the call that builds its feeds, and its shape restrictions."""
    with torch.inference_mode(False), use_export_precision(), use_portable_defaults():
        program, restrictions = _write_verified(make_portable(model), batch, ".onnx", path)
    return program.call, restrictions
