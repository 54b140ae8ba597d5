"""Secateur's defaults beside its peers, on the same models, data and budgets, with no training."""

import json
import math
import traceback
from itertools import groupby

import data
import peers
import publish
import torch

import secateur
from secateur.calibration.reader import BatchReader
from secateur.core.arithmetic import use_fast_matmul
from secateur.core.batching import take_leading_batches
from secateur.tasks.causal_lm import CausalLMTask

ROWS = [f"{name}:{percent}" for name, (_, _, budgets) in data.MODELS.items() for percent in budgets]
_KNOWN_FAILURES = {
    "NOT all constraints": "cannot reach the budget",
    "not contain any configurable": "finds nothing to prune",
}
_TRIAL_DIVISOR = 6
"""A peer's settings are compared on one in this many of the calibration batches."""


def list_secateur_settings(_):
    def prune_model(model, batches, budget, _):
        return secateur.prune(model, batches, max_macs=budget, progress=False).model

    yield "defaults", prune_model


TOOLS = {
    "secateur": list_secateur_settings,
    "torch-pruning": peers.list_torch_pruning_settings,
    "fastnas": peers.list_fastnas_settings,
}


def _run_settings(tool, model, calibration, budget, cache):
    """For each setting, the pruned model with its result fields, or None with the failure."""
    example = BatchReader(model).convert_batch(calibration[0]).select_samples(slice(1))
    dense_macs = peers.count_macs(model, example)
    for name, prune_model in TOOLS[tool](model):
        cache.saved_seconds = 0
        try:
            pruned, seconds = data.time_call(prune_model, model, calibration, budget, cache)
            mac_fraction = peers.count_macs(pruned, example) / dense_macs
        except Exception as error:
            traceback.print_exc(-1)
            yield None, {"failed": _summarize_error(error)}
            continue
        result = {"setting": name, "macs": round(mac_fraction, 3), "seconds": round(seconds + cache.saved_seconds, 1)}
        if mac_fraction <= 1.01 * budget:
            yield pruned, result
        else:
            yield None, {"failed": f"keeps {mac_fraction:.0%} of the MACs"}


def _summarize_error(error):
    summaries = (summary for fragment, summary in _KNOWN_FAILURES.items() if fragment in str(error))
    return next(summaries, " ".join(f"{type(error).__name__}: {error}".split())[:120])


@use_fast_matmul()  # for the peers too
def _select_best_setting(tool, model, calibration, budget, cache):
    trial, sign = calibration[: len(calibration) // _TRIAL_DIVISOR], -1 if CausalLMTask().matches_model(model) else 1

    def compute_signed_score(outcome):
        return -math.inf if outcome[0] is None else sign * data.compute_score(outcome[0], trial)

    outcomes = _run_settings(tool, model, calibration, budget, cache)
    return next(outcomes) if tool == "secateur" else max(outcomes, key=compute_signed_score)


def measure_tool(tool, model, calibration, evaluation, budget, cache):
    pruned, result = _select_best_setting(tool, model, calibration, budget, cache)
    if pruned is None:
        return result
    dense_ms, pruned_ms = data.measure_latencies(calibration[0], [(model, "torch"), (pruned, "torch")], rounds=3)
    return result | {
        "score": round(data.compute_score(pruned, evaluation), 2),
        "speedup": round(dense_ms / pruned_ms, 2),
    }


@torch.no_grad()
def time_forward_pass(model, calibration):
    """A dense forward pass over the calibration data, from the time of its first quarter."""
    batches = list(BatchReader(model).read_batches(calibration))
    timed_batches = take_leading_batches(batches, sum(map(len, batches)) // 4)
    batches[0].run_model(model)
    return sum(data.time_call(batch.run_model, model)[1] for batch in timed_batches) * len(batches) / len(timed_batches)


def main():
    parser = data.create_parser(__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="model:percent of MACs kept")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    arguments = parser.parse_args()
    print(data.describe_machine())
    for name, rows in groupby(arguments.rows, lambda row: row.partition(":")[0]):
        title, load_model, _ = data.MODELS[name]
        model, calibration, evaluation = load_model(arguments.data)
        model_fields = {"model": title, "metric": "perplexity" if CausalLMTask().matches_model(model) else "accuracy"}
        model_fields["dense"] = round(data.compute_score(model, evaluation), 2)
        # Kept with each result, since a row's tools may be run on different machines.
        machine_fields = {
            "sweep": round(time_forward_pass(model, calibration), 1),
            "processor": torch.backends.cpu.get_cpu_capability(),
        }
        cache = peers.TimedCache()
        for row in rows:
            percent = int(row.partition(":")[2])
            for tool in arguments.tools:
                torch.manual_seed(0)
                result = measure_tool(tool, model, calibration, evaluation, percent / 100, cache) | machine_fields
                print(row, tool, json.dumps(model_fields | result), flush=True)
                publish.record_result(row, model_fields | {"percent": percent, tool: result}, ROWS)
    publish.write_docs()


if __name__ == "__main__":
    main()
