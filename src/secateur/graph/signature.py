"""Einsum-style signatures, which say how an operator's axes correspond."""

from collections.abc import Sequence

type Subscripts = list[str]


class UnsupportedOperatorError(Exception):
    """A rule does not cover this use of its operator."""


def _expand_ellipsis(term: str, rank: int) -> Subscripts:
    before, ellipsis, after = term.partition("...")
    ellipsis_rank = rank - len(before) - len(after)
    if ellipsis_rank < 0 or (ellipsis_rank and not ellipsis):
        raise UnsupportedOperatorError
    # Numbered from the right, as broadcasting aligns them.
    return [*before, *(str(index) for index in reversed(range(ellipsis_rank))), *after]


def parse_signature(
    signature: str, input_ranks: Sequence[int], output_ranks: Sequence[int]
) -> tuple[list[Subscripts], list[Subscripts]]:
    """Return one symbol per axis, for the inputs and for the outputs. Surplus input terms are ignored."""
    left, arrow, right = signature.replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(sorted(s for s in set(left) if s.isalpha() and left.count(s) == 1))
    inputs, outputs = left.split(","), right.split(",")
    if len(inputs) < len(input_ranks) or len(outputs) != len(output_ranks):
        raise UnsupportedOperatorError
    return (
        [_expand_ellipsis(term, rank) for term, rank in zip(inputs, input_ranks, strict=False)],
        [_expand_ellipsis(term, rank) for term, rank in zip(outputs, output_ranks, strict=True)],
    )
