"""Peak memory and time of `secateur prune` on bfloat16 Llama checkpoints with random weights."""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import data
import numpy as np
import torch
import transformers
from safetensors.torch import save_file

SHAPES = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "tie_word_embeddings": False},
}
_COMMAND = """
import atexit, json, pathlib, sys, torch
from secateur.cli.app import main

def write_peaks(path=pathlib.Path(sys.argv.pop())):
    resident = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    device = torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0
    path.write_text(json.dumps([1024 * int(resident.split()[1]), device]))

atexit.register(write_peaks)
main()
"""


def write_checkpoint(directory, shape, layer_count, device):
    """One shard per tensor. Return their total size."""
    sizes = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, **SHAPES[shape]}
    config = transformers.LlamaConfig(num_hidden_layers=layer_count, dtype="bfloat16", **sizes)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(directory)
    with torch.device("meta"):
        parameters = dict(transformers.LlamaForCausalLM(config).named_parameters())
    files = {name: f"model-{index:05}-of-{len(parameters):05}.safetensors" for index, name in enumerate(parameters, 1)}
    for name, parameter in parameters.items():
        tensor = torch.empty(parameter.shape, device=device).normal_(float(parameter.ndim == 1), 0.02)
        save_file({name: tensor.bfloat16().cpu()}, directory / files[name], {"format": "pt"})
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return 2 * sum(map(torch.numel, parameters.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1B")
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    print(data.describe_machine())
    data.print_header("Layers", "Weights, GB", "Peak resident, GB", "Peak on the GPU, GB", "Seconds")
    for layer_count in arguments.layers:
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            byte_count = write_checkpoint(directory / "dense", arguments.shape, layer_count, arguments.device)
            tokens = np.random.default_rng(0).integers(128256, size=(arguments.samples, arguments.length))
            np.save(directory / "tokens.npy", tokens)
            flags = ["--data", "tokens.npy", "--max-params", "85%", "--batch-size", "1", "--device", arguments.device]
            command = [sys.executable, "-c", _COMMAND, "prune", "dense", *flags, "--out", "pruned", "peaks.json"]
            _, seconds = data.time_call(partial(subprocess.run, command, cwd=name, check=True, stdout=subprocess.PIPE))
            sizes = byte_count, *json.loads((directory / "peaks.json").read_text())
            data.print_row(layer_count, *(f"{size / 1e9:.2f}" for size in sizes), f"{seconds:.0f}")


if __name__ == "__main__":
    main()
