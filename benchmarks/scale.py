"""Peak memory and CPU time of `prune` and `save`, each case in a separate process."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import timm
import torch
import transformers

import secateur

_BATCH_SIZE = 32


def _pair_with_token_batches(model, length):
    return model, lambda: {"input_ids": torch.randint(model.config.vocab_size, (_BATCH_SIZE, length))}


def _build_llama(width, layer_count, vocab_size, length, tied=True):
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layer_count,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 256,
        vocab_size=vocab_size,
        tie_word_embeddings=tied,
    )
    return _pair_with_token_batches(transformers.LlamaForCausalLM(config), length)


def _load_smollm():
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype="float32")
    return _pair_with_token_batches(model, 128)


MODELS = {
    "resnet18": lambda: (timm.create_model("resnet18"), lambda: torch.randn(_BATCH_SIZE, 3, 64, 64)),
    "llama-4m": lambda: _build_llama(256, 4, 1000, 64),
    "smollm2": _load_smollm,
}


def measure_resources(name, sample_count, max_macs):
    torch.manual_seed(0)
    model, make_batch = MODELS[name]()
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    initial_rss, start = psutil.Process().memory_info().rss, time.process_time()
    batches = iter(make_batch, None)
    result = secateur.prune(model.eval(), batches, max_macs=max_macs, samples=sample_count, progress=False)
    with tempfile.TemporaryDirectory() as directory:
        result.save(Path(directory) / "pruned")
    peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    gigabytes = (
        f"{byte_count / 1e9:.2f}" for byte_count in (weight_bytes, initial_rss, peak_rss, peak_rss - 3 * weight_bytes)
    )
    return f"| {name} | {sample_count} | {' | '.join(gigabytes)} | {time.process_time() - start:.0f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--samples", nargs="+", type=int, default=[1024, 10240])
    parser.add_argument("--max-macs", type=float, default=0.8)
    arguments = parser.parse_args()
    print("| Model | Samples | Weights, GB | Process before, GB | Peak, GB | Peak - 3 x weights, GB | CPU, s |")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in arguments.models:
            for samples in arguments.samples:
                print(pool.submit(measure_resources, name, samples, arguments.max_macs).result(), flush=True)


if __name__ == "__main__":
    main()
