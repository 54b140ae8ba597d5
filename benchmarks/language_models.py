"""SmolLM2-135M in llama.cpp: Secateur's GGUF files beside llama-quantize's, in perplexity and by llama-bench."""

import json
import math
import subprocess
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import data
import torch
import transformers

import secateur
from secateur.core.batch import Batch, call_with_arguments
from secateur.data.tables import open_table
from secateur.targets.gguf_artifacts import GgufArtifact
from secateur.tasks.causal_lm import CausalLMTask

MODEL = "HuggingFaceTB/SmolLM2-135M"
_BOTH = ["channels", "vocabulary"]
_TRAINING = {"epochs": 1, "training": secateur.Training(task=1.0)}
RUNS = {
    "75% q8_0, vocabulary": {"max_params": 0.75, "quantize": "q8_0", "structure": _BOTH},
    "70 MB q4_0, vocabulary": {"max_bytes": 70e6, "quantize": "q4_0", "structure": _BOTH},
    "75% q8_0, vocabulary, distilled": {"max_params": 0.75, "quantize": "q8_0", "structure": _BOTH, **_TRAINING},
}
_WINDOW = 256


@torch.no_grad()
def measure_in_pytorch(model, batches, token_count=None):
    counts = [batch["input_ids"][:, 1:].numel() for batch in batches]
    losses = [float(model(**batch, labels=batch["input_ids"]).loss) for batch in batches]
    return math.exp(math.sumprod(counts, losses) / (token_count or sum(counts)))


def run_program(*arguments):
    process = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=True)
    return process.stdout, process.stderr


def measure_perplexity(path, tokenizer, texts):
    """Per token of the original tokenizer, in llama.cpp, on the second half of each window as llama-perplexity scores.

    A file with fewer tokens splits the same text differently, so its windows cannot be cut by counting tokens.
    """
    artifact, nats = GgufArtifact(SimpleNamespace(path=path), 2 * _WINDOW, None), 0.0
    for context, continuation in texts:
        ids = torch.tensor([tokenizer(context + continuation)["input_ids"]])
        offsets = tokenizer(context + continuation, return_offsets_mapping=True)["offset_mapping"]
        start = next(index for index, (_, end) in enumerate(offsets) if end > len(context))
        logits = artifact.run_batch(Batch(((), {"input_ids": ids}), call_with_arguments, CausalLMTask())).logits
        nats += float(torch.nn.functional.cross_entropy(logits[0, start - 1 : -1], ids[0, start:], reduction="sum"))
    return math.exp(nats / (len(texts) * (_WINDOW // 2 - 1)))


def split_windows(text, tokenizer, count):
    windows = torch.tensor(tokenizer(text, verbose=False)["input_ids"][: count * _WINDOW]).view(count, _WINDOW)
    return [tuple(map(tokenizer.decode, window.tensor_split([_WINDOW // 2 + 1]))) for window in windows]


def measure_decoding_rates(paths, rounds=5):
    """Tokens per second, with flash attention as in llama-server, and the files taking turns."""
    rates = {name: [] for name in paths}
    for _ in range(rounds):
        for name, path in paths.items():
            flags = "-p", 0, "-n", 64, "-r", 1, "-fa", 1, "-t", torch.get_num_threads(), "-o", "json"
            rates[name].append(json.loads(run_program("llama-bench", "-m", path, *flags)[0])[0]["avg_ts"])
    return {name: median(values) for name, values in rates.items()}


def quantize_with_peer(source, calibration_path):
    """The importance matrix comes from as many calibration tokens as Secateur's rounding reads."""
    importance = source.with_name("imatrix.gguf")
    if not importance.exists():
        run_program("llama-imatrix", "-m", source, "-f", calibration_path, "-c", 256, "--chunks", 64, "-o", importance)
    settings = {"Q8_0": ("q8_0", []), "Q4_0": ("q4_0", []), "Q4_0 imatrix": ("q4_0", ["--imatrix", importance])}
    paths = {}
    for name, (mode, flags) in settings.items():
        paths[f"llama-quantize {name}"] = path = source.with_name(f"{name}.gguf")
        run_program("llama-quantize", *flags, source, path, mode)
    return paths


def build_file(run, directory, data_directory):
    """Write the file of `run` and its tokenizer, unless an earlier call has."""
    if not (output := directory / run.replace(",", "")).exists():
        model, calibration, test = data.load_wikitext(data_directory, MODEL, 256 if "distilled" in run else 128, 48)
        options = {"max_params": 1.0} if run == "f16" else RUNS[run]
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        result = secateur.prune(model, calibration, runtime="llama.cpp", preprocessor=tokenizer, samples=128, **options)
        result.save(output)
        print(result.report, flush=True)
        if "75%" in run:  # for language_model_peers.py, per token of the original tokenizer
            texts = [tokenizer.decode(ids) for batch in test for ids in batch["input_ids"]]
            windows = [{"input_ids": torch.tensor([result.preprocessor(text)["input_ids"]])} for text in texts]
            perplexity = measure_in_pytorch(result.model, windows, len(texts) * (_WINDOW - 1))
            print(f"{run}: perplexity {perplexity:.1f} in PyTorch", flush=True)
    return output


def main():
    parser = data.create_parser(__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--files", type=Path, required=True, help="a directory in which finished files are kept")
    arguments = parser.parse_args()
    print(data.describe_machine())
    outputs = {run: build_file(run, arguments.files, arguments.data) for run in ["f16", *arguments.runs]}
    paths = quantize_with_peer(
        (dense := outputs.pop("f16")) / "model.gguf", arguments.data / "wikitext2/wiki.valid.tokens"
    )
    paths |= {run: output / "model.gguf" for run, output in outputs.items()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(dense)
    reviews = "\n".join(row["text"] for row in open_table(arguments.data / "sst2/dev.tsv"))
    articles = (arguments.data / "wikitext2/wiki.test.tokens").read_text("utf-8")[:100_000]
    corpora, rates = (
        [split_windows(articles, tokenizer, 48), split_windows(reviews, tokenizer, 16)],
        measure_decoding_rates(paths),
    )
    data.print_header("File", "MB", "WikiText-2", "SST-2", "Tokens per second", "Seconds")
    for title, path in paths.items():
        own_tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent)
        perplexities = (f"{measure_perplexity(path, own_tokenizer, corpus):.1f}" for corpus in corpora)
        seconds = f"{json.loads((path.parent / 'report.json').read_text())['seconds']:.0f}" if title in outputs else ""
        data.print_row(title, f"{path.stat().st_size / 1e6:.1f}", *perplexities, f"{rates[title]:.0f}", seconds)


if __name__ == "__main__":
    main()
