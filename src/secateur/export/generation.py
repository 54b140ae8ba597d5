"""Writing a generative model as ONNX graphs with a key-value cache, once they are known to generate as it does."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.errors import CheckpointError, ModelError, SecateurError
from secateur.core.models import preserve_model_state
from secateur.export.generation_graphs import name_axes, write_graph
from secateur.export.generation_prompts import (
    Continuation,
    generate_greedily,
    read_prompt,
    resize_prompt,
    select_sequences,
)
from secateur.export.generation_steps import DecoderInterface, Feeds, GraphRunner, run_decoder, run_encoder
from secateur.export.onnx import wrap_export_errors
from secateur.export.session import open_session, run_session
from secateur.graph.output_comparison import compute_output_error, get_tolerance, suppress_warnings
from secateur.tasks.metrics import MAX_DIVERGENCE

type GraphTransform = Callable[[Path, Callable[[Batch], Iterable[Feeds]]], None]
"""Rewrites the graph at a path in place, given a function from a batch to realistic feeds of that graph."""

_TARGET = "ONNX with a key-value cache"
_FUNCTIONS = {"encoder": run_encoder, "decoder": run_decoder}
_CHECK_SHAPES = (3, 7, 9, 3), (1, 5, 6, 2), (2, 1, 1, 0), (1, 1, 1, 0)
"""Batch size, prompt length, encoder length and split index. They cover each size at 1 and above, and a cache of 0."""
_CHECK_STEP_COUNT = 4
_TRACED_CROSS_LENGTH = 2
"""The cross-attention cache is traced partly filled, so that the graph is valid both when it is empty and full."""
_MAX_PROMPT_LENGTH = 64
_SCORED_SEQUENCE_COUNT, _SCORED_STEP_COUNT = 4, 16


def _list_graph_paths(model: Any, path: Path) -> dict[str, Path]:
    """For `model.onnx`, the names that transformers.js loads."""
    if not model.config.is_encoder_decoder:
        return {"decoder": path}
    return {"encoder": path.with_stem(f"encoder_{path.stem}"), "decoder": path.with_stem(f"decoder_{path.stem}_merged")}


def check_unused_paths(paths: Iterable[Path]) -> None:
    if existing := next((path for path in paths if path.exists(follow_symlinks=False)), None):
        raise CheckpointError(
            f"'{existing}' already exists, and several files cannot be replaced in one step. "
            "Choose another name or directory, or remove it."
        )


def check_generation_export(model: nn.Module, path: Path) -> None:
    """Raise the errors that need no run of the model."""
    if path.suffix.lower() != ".onnx":
        raise SecateurError(f"kv_cache=True writes ONNX only, so '{path}' must end in .onnx.")
    if not getattr(model, "can_generate", bool)():
        raise ModelError(f"kv_cache=True needs a transformers model that can generate, not {type(model).__name__}.")
    check_unused_paths(graph_path for graph_path in _list_graph_paths(model, path).values() if graph_path != path)


def stage_client_configs(model: Any, staging_directory: Path, output_directory: Path) -> list[str]:
    """Write the configs that transformers.js reads, unless they exist. Describe each existing one that differs."""
    conflicts = []
    for name, config in {"config.json": model.config, "generation_config.json": model.generation_config}.items():
        content, existing = config.to_json_string().encode(), output_directory / name
        if not existing.exists(follow_symlinks=False):
            (staging_directory / name).write_bytes(content)
        elif not existing.is_file() or existing.read_bytes() != content:
            conflicts.append(f"'{existing}' was kept, although it differs from the exported model's {name}.")
    return conflicts


def _open_runner(path: Path) -> GraphRunner:
    session = open_session(path)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, run_session(session, feeds), strict=True))


@contextmanager
def _use_generation_mode(model: nn.Module) -> Iterator[None]:
    with wrap_export_errors(_TARGET), preserve_model_state(model), torch.no_grad(), suppress_warnings():
        yield


class _GenerationExport:
    def __init__(self, model: Any, batch: Batch, path: Path) -> None:
        self.model, self.batch, self.paths = model, batch, _list_graph_paths(model, path)
        self.eager_runners = {role: partial(_FUNCTIONS[role], model) for role in self.paths}
        prompt = read_prompt(model, batch, _MAX_PROMPT_LENGTH)
        self.interface = DecoderInterface(model, resize_prompt(prompt, 1, 2, 2))
        self.checks = [
            generate_greedily(model, resize_prompt(prompt, *sizes), _CHECK_STEP_COUNT, split_index)
            for *sizes, split_index in _CHECK_SHAPES
        ]

    def _list_feeds(self, role: str, continuation: Continuation) -> list[Feeds]:
        if role == "encoder":
            return [continuation.prompt.encoder_feeds]
        steps = self.interface.iterate_steps(self.eager_runners, continuation.prompt, continuation.chunks)
        return [feeds for feeds, _ in steps]

    def write_graph(self, role: str) -> list[str]:
        """Write one graph, and describe each restriction that it adds to the model's input shapes."""
        verified_feeds = [feeds for check in self.checks for feeds in self._list_feeds(role, check)]
        # The second step of a split prompt has no size below 2, so it takes the general path through `forward`.
        traced_feeds = verified_feeds[1 if role == "decoder" else 0]
        example = {
            name: tensor[:, :, :_TRACED_CROSS_LENGTH].clone() if ".encoder." in name else tensor
            for name, tensor in traced_feeds.items()
        }
        axis_names = name_axes(example, role == "encoder", "attention_mask" in self.checks[0].prompt.encoder_feeds)
        batch = Batch(example, _FUNCTIONS[role], self.batch.task)
        output_names = list(self.eager_runners[role](example))
        return write_graph(self.model, batch, axis_names, output_names, verified_feeds, self.paths[role])

    def _compute_logits(self, runners: Mapping[str, GraphRunner], continuation: Continuation) -> Tensor:
        """The logits of the files along PyTorch's tokens, so that a near-tie cannot make the sequences diverge."""
        steps = self.interface.iterate_steps(runners, continuation.prompt, continuation.chunks)
        logits = [outputs["logits"][:, -1].float() for _, outputs in steps]
        return torch.stack(logits[-continuation.logits.shape[1] :], 1)

    def _open_runners(self) -> dict[str, GraphRunner]:
        return {role: _open_runner(path) for role, path in self.paths.items()}

    def verify_generation(self) -> None:
        runners = self._open_runners()
        for check in self.checks:
            logits = self._compute_logits(runners, check)
            error = compute_output_error(list(logits.flatten(0, 1)), list(check.logits.flatten(0, 1)))
            if error > get_tolerance(self.model):
                raise ModelError(
                    f"As {_TARGET}, the model's logits differ from those of `generate` by {error:.2%} on a prompt "
                    f"of shape {tuple(check.prompt.tokens.shape)}, so nothing was written."
                )

    def _continue_batch(self, batch: Batch, sequence_count: int, step_count: int) -> Continuation:
        """Half of a text is the prompt, which leaves positions for the generated tokens."""
        length = read_prompt(self.model, batch, 2 * _MAX_PROMPT_LENGTH).tokens.shape[1]
        prompt = select_sequences(read_prompt(self.model, batch, max(1, length // 2)), sequence_count)
        return generate_greedily(self.model, prompt, max(2, min(step_count, length // 2)))

    def list_calibration_feeds(self, role: str, batch: Batch) -> list[Feeds]:
        """The feeds come from PyTorch, so they do not depend on which graphs are transformed already."""
        with _use_generation_mode(self.model):
            return self._list_feeds(role, self._continue_batch(batch, len(batch), _CHECK_STEP_COUNT))

    def measure_divergence(self) -> float:
        """The mean KL divergence of the files from PyTorch, along PyTorch's greedy tokens."""
        runners = self._open_runners()
        for check in self.checks:
            self._compute_logits(runners, check)
        continuation = self._continue_batch(self.batch, _SCORED_SEQUENCE_COUNT, _SCORED_STEP_COUNT)
        expected, actual = (
            continuation.logits.log_softmax(-1),
            self._compute_logits(runners, continuation).log_softmax(-1),
        )
        terms = torch.where(expected.isfinite(), expected.exp() * (expected - actual), 0.0)
        return float(terms.sum(-1).mean().nan_to_num(torch.inf, torch.inf))


def write_generation_graphs(model: nn.Module, batch: Batch, path: Path, transform: GraphTransform | None) -> list[str]:
    """Write and verify the graphs, then apply `transform` to each. Return the shape restrictions."""
    with _use_generation_mode(model):
        export = _GenerationExport(model, batch, path)
        restrictions = [restriction for role in export.paths for restriction in export.write_graph(role)]
        export.verify_generation()
    if transform is None:
        return restrictions
    for role, graph_path in export.paths.items():
        with wrap_export_errors(_TARGET):
            transform(graph_path, partial(export.list_calibration_feeds, role))
    with _use_generation_mode(model):
        if (divergence := export.measure_divergence()) > MAX_DIVERGENCE:
            raise ModelError(
                f"As quantised {_TARGET}, the model's predictions diverge from PyTorch's by {divergence:.3g}, "
                "so nothing was written."
            )
    return restrictions
