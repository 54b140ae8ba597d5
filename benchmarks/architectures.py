"""Prune many architectures to 75% of their MACs with no configuration, and check each result."""

import argparse
import re
import runpy
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import data
import torch
from families import list_families

import secateur
from secateur.core.errors import describe_error
from secateur.core.nested import list_tensors, map_tensors

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import oracles

_MAX_RECOVERY_PARAMETERS = 6e6
"""Smaller models also go through the default recovery. For larger ones that would take most of the time."""


def _build_zoo_model(build):
    model, args, kwargs = build()
    return (type(model).__name__, model, lambda count: map_tensors(lambda t: torch.cat([t] * count), kwargs or args))


def _check_pruning(dense, make_batch):
    """The fraction of MACs kept, by PyTorch's counter, and how the result compares with the masked model."""
    example = make_batch(1)
    pruned = secateur.prune(dense, [example], max_macs=0.75, recover="none").model
    mac_fraction = oracles.count_macs(pruned, example) / oracles.count_macs(dense, example)
    try:
        oracles.assert_same_outputs(pruned, oracles.build_masked_dense(dense, pruned), make_batch(2), tolerance=1e-3)
        comparison = "equal"
    except AssertionError:
        comparison = "DIFFERS"
    with tempfile.TemporaryDirectory() as directory:
        secateur.save(pruned, directory)
        try:
            loaded, load_method = secateur.load(directory), "by itself"
        except secateur.CheckpointError:
            loaded, load_method = secateur.load(directory, model=dense), "with model="
    oracles.assert_same_outputs(loaded, pruned, example, tolerance=0)
    if oracles.count_params(dense) < _MAX_RECOVERY_PARAMETERS:
        secateur.prune(dense, [example], max_macs=0.75)
    outputs = list_tensors(oracles.call_with_batch(pruned.train(), make_batch(2)))
    sum(output.sum() for output in outputs if output.requires_grad).backward()
    return f"{mac_fraction:.1%}", comparison, load_method


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument(
        "--zoo", help="instead of the families: a Python file with ZOO[name]() -> (model, args, kwargs)"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.zoo:
        zoo = runpy.run_path(arguments.zoo)["ZOO"]
        builders = {name: partial(_build_zoo_model, build) for name, build in zoo.items()}
    else:
        builders = list_families()
    data.print_header("Family", "Member", "Groups", "Floor", "Tracing, s", "MACs kept", "Masked model", "Reloads")
    for family, build in builders.items():
        if not re.search(arguments.only, family):
            continue
        torch.manual_seed(0)
        cells = []
        try:
            model_name, model, make_batch = build()
            cells.append(model_name)
            inspection, seconds = data.time_call(secateur.inspect, oracles.randomize_constants(model), [make_batch(1)])
            cells += len(inspection.groups), f"{inspection.floor.macs / inspection.dense.macs:.0%}", f"{seconds:.1f}"
            cells += _check_pruning(model, make_batch)
        except secateur.SecateurError as error:
            cells.append(f"refused: {error}")
        except Exception as error:
            cells.append(f"FAILED: {describe_error(error)}")
        data.print_row(family, *cells)


if __name__ == "__main__":
    main()
