"""Finishing a candidate in the target, and the checks and size limits that depend on the finished file."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from secateur.context import PruningContext
from secateur.core.errors import BudgetError
from secateur.core.models import get_state
from secateur.cost.budget import to_absolute_limit
from secateur.cost.floor import explain_floor
from secateur.structures.protocol import Candidate
from secateur.targets.protocol import Artifact


def _is_unchanged(context: PruningContext, candidate: Candidate) -> bool:
    dense, state = get_state(context.dense_model), get_state(candidate.model)
    return dense.keys() == state.keys() and all(torch.equal(tensor, state[name]) for name, tensor in dense.items())


def finish_candidate(context: PruningContext, candidate: Candidate, template: Artifact | None = None) -> Candidate:
    """`candidate` with its artifact, which is built like `template` unless it exists."""
    if candidate.artifact is not None:
        return candidate
    if _is_unchanged(context, candidate):
        return replace(candidate, artifact=context.builder.unpruned)
    return replace(candidate, artifact=candidate.get_context(context).builder.build_artifact(candidate.model, template))


def get_artifact(candidate: Candidate) -> Artifact:
    assert candidate.artifact is not None
    return candidate.artifact


def get_file_limit(context: PruningContext, sizes: Mapping[str, float]) -> float | None:
    """`max_bytes` in bytes, if it applies to a file."""
    if "bytes" not in sizes or (file := context.builder.original.file) is None:
        return None
    return to_absolute_limit(sizes["bytes"], file.byte_count)


def convert_sizes(context: PruningContext, sizes: Mapping[str, float]) -> dict[str, float]:
    """`sizes` as limits on the `nn.Module`, whose tensors are taken to shrink in proportion to the file's."""
    if (limit := get_file_limit(context, sizes)) is None:
        return dict(sizes)
    space, file = context.space, context.builder.unpruned.file
    assert file is not None
    if file.byte_count <= limit:
        return {**sizes, "bytes": 1.0}
    dense, floor = (space.compute_costs(widths)["bytes"] for widths in (space.dense_widths, space.floor_widths))
    weight_bytes = file.count_weight_bytes()
    fraction = 1 - (file.byte_count - limit) / max(weight_bytes, 1)
    if fraction <= 0 or (context.config.prunes_only_channels and fraction * dense < floor):
        raise BudgetError(
            f"max_bytes={sizes['bytes']:.10g} is out of reach: it allows {limit:,.0f} bytes, and the smallest file "
            f"would have about {file.byte_count - weight_bytes * (1 - floor / dense):,.0f}. "
            + explain_floor(context.graph, space.floor_widths, "bytes")
        )
    return {**sizes, "bytes": fraction}
