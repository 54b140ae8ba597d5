"""SmolLM2-135M at 75% of its parameters, by optipfair, layer dropping and Torch-Pruning, scored in PyTorch."""

import copy
import math
from functools import partial

import data
import optipfair
import peers
import torch
from language_models import MODEL, measure_in_pytorch
from optipfair.pruning.depth import analyze_layer_importance

BUDGET = 0.75


def count_parameters(model, _=None):
    return sum(parameter.numel() for parameter in model.parameters())


def prune_neurons(dense, batches, budget, cache, method, uses_data):
    mlp_count = sum(count_parameters(layer.mlp) for layer in dense.model.layers)
    percentage = 100 * (1 - budget) * count_parameters(dense) / mlp_count
    loader = torch.utils.data.DataLoader(batches, batch_size=None) if uses_data else None
    options = {"neuron_selection_method": method, "pruning_percentage": percentage, "dataloader": loader}
    return optipfair.prune_model(copy.deepcopy(dense), show_progress=False, **options)


def drop_layers(dense, batches, budget, cache, rule):
    """The count is rounded down, which leaves this peer more parameters than the others."""
    layers = dense.model.layers
    count = int((1 - budget) * count_parameters(dense) / count_parameters(layers[0]))
    if rule == "cosine similarity":  # ShortGPT's block influence
        scores = analyze_layer_importance(dense, batches, show_progress=False)
        indices = sorted(scores, key=scores.get)[:count]
    else:
        indices = list(range(rule, rule + count))
    return optipfair.prune_model(copy.deepcopy(dense), "DEPTH", layer_indices=indices, show_progress=False)


def list_settings(model):
    methods = [(method, False) for method in ("MAW", "VOW", "PON", "L2")] + [("MAW", True)]
    rules = {"cosine similarity": "cosine similarity"} | {f"from layer {first}": first for first in range(4, 22, 2)}
    return {
        "optipfair": [
            (method + " with activations" * uses_data, partial(prune_neurons, method=method, uses_data=uses_data))
            for method, uses_data in methods
        ],
        "Layer dropping": [(name, partial(drop_layers, rule=rule)) for name, rule in rules.items()],
        "Torch-Pruning": list(peers.list_torch_pruning_settings(model, count_parameters)),
    }


def main():
    arguments = data.create_parser(__doc__).parse_args()
    print(data.describe_machine())
    model, calibration, test = data.load_wikitext(arguments.data, MODEL, 128, 48)
    model.config.use_cache = False
    dense_perplexity = measure_in_pytorch(model, test)
    data.print_header("Tool", "Best setting", "Parameters", "Perplexity", "Log-perplexity loss")
    data.print_row("Dense", "", "100%", f"{dense_perplexity:.1f}", "")
    for tool, settings in list_settings(model).items():
        cache, best = peers.TimedCache(), (math.inf, "every setting failed", None)
        for name, run in settings:
            try:
                pruned = run(model, calibration, BUDGET, cache)
                score = measure_in_pytorch(pruned, calibration[-4:])
            except Exception as error:
                print(f"{tool}, {name}: {error!r}"[:200])
                continue
            best = min(best, (score, name, pruned), key=lambda item: item[0])
        _, name, pruned = best
        perplexity, fraction = measure_in_pytorch(pruned, test), count_parameters(pruned) / count_parameters(model)
        loss = math.log(perplexity / dense_perplexity)
        data.print_row(tool, name, f"{fraction:.1%}", f"{perplexity:.1f}", f"{loss:.2f}")


if __name__ == "__main__":
    main()
