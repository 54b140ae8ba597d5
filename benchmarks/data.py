"""The public data sets and pretrained models of the benchmarks. docs/benchmarks.md describes the data directory."""

import argparse
import io
import platform
import random
import re
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from scipy import signal
from scipy.io import wavfile

from secateur.calibration.reader import BatchReader
from secateur.core.batching import run_forward
from secateur.core.models import get_device
from secateur.data.tables import open_table
from secateur.evaluation.scoring import score_models
from secateur.export.onnx_timing import export_draft
from secateur.export.program import ExportWrapper
from secateur.export.session import bind_inputs
from secateur.export.timing import measure_interleaved, prepare_eager_call

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MEAN, STD = (torch.tensor(values)[:, None, None] for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


def create_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the directory of data sets")
    return parser


def describe_machine():
    processor = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def load_image_batches(path, size, count=None, batch_size=32):
    """Centre crops with their labels."""
    rows = pq.read_table(path).slice(0, count).to_pylist()
    batches = []
    for start in range(0, len(rows), batch_size):
        chunk = rows[start : start + batch_size]
        pixels = np.stack([Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB") for row in chunk])
        margin = (pixels.shape[1] - size) // 2
        crops = torch.from_numpy(pixels[:, margin : margin + size, margin : margin + size]).permute(0, 3, 1, 2)
        batches.append((((crops / 255 - MEAN) / STD).contiguous(), torch.tensor([row["label"] for row in chunk])))
    return batches


def load_text_batches(path, tokenizer, count=None):
    rows = list(open_table(path))
    rows = random.Random(0).sample(rows, count) if count else rows
    chunks = [rows[start : start + 32] for start in range(0, len(rows), 32)]
    return [
        (
            dict(tokenizer([row["text"] for row in chunk], padding=True, return_tensors="pt")),
            torch.tensor([int(row["label"]) for row in chunk]),
        )
        for chunk in chunks
    ]


def load_timm_classifier(data_directory, name, calibration_count=None, evaluation_count=None, batch_size=32):
    """A timm model, its calibration batches and its evaluation batches."""
    import timm

    model = timm.create_model(f"hf-hub:timm/{name}", pretrained=True).eval()
    return model, *(
        load_image_batches(data_directory / "photos" / f"{split}.parquet", 224, n, batch_size)
        for split, n in [("calibration", calibration_count), ("eval", evaluation_count)]
    )


def load_sst2(data_directory, count=1024):
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    return (
        model,
        load_text_batches(data_directory / "sst2/train.tsv", tokenizer, count),
        load_text_batches(data_directory / "sst2/dev.tsv", tokenizer),
    )


def time_call(function, *args, **kwargs):
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print("|" + "---|" * len(cells))


def load_vit(data_directory, calibration_count, evaluation_count, batch_size=8):
    """ViT-B/16 takes pixels in [-1, 1]."""
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    splits = (
        load_image_batches(data_directory / f"photos/{split}.parquet", 224, n, batch_size)
        for split, n in [("calibration", calibration_count), ("eval", evaluation_count)]
    )
    return model, *([((images * STD + MEAN) * 2 - 1, labels) for images, labels in split] for split in splits)


def load_wikitext(data_directory, name, calibration_count, evaluation_count, length=256, batch_size=2):
    """A language model in float32, with windows of the validation text and the start of the test text."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def load_windows(split):
        text = (data_directory / f"wikitext2/wiki.{split}.tokens").read_text("utf-8")
        ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
        return ids[: len(ids) // length * length].view(-1, length)

    calibration = load_windows("valid")
    calibration = calibration[torch.randperm(len(calibration), generator=torch.Generator().manual_seed(0))]
    splits = calibration[:calibration_count], load_windows("test")[:evaluation_count]
    return model, *([{"input_ids": ids} for ids in split.split(batch_size)] for split in splits)


def load_speech(data_directory, name, calibration_count, evaluation_count, word_count=50, batch_size=2):
    """A Whisper model, with WikiText passages synthesised by espeak-ng and their text as labels."""
    import transformers

    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    processor = transformers.AutoProcessor.from_pretrained(name)
    processor.tokenizer.set_prefix_tokens(language="english", task="transcribe")

    def synthesize_speech(text):
        wav_bytes = subprocess.check_output(["espeak-ng", "--stdout"], input=text.encode())
        sample_rate, waveform = wavfile.read(io.BytesIO(wav_bytes))
        return signal.resample_poly(waveform / 2**15, 16000, sample_rate)

    def build_batch(texts):
        features = processor(list(map(synthesize_speech, texts)), sampling_rate=16000, return_tensors="pt")
        tokens = processor.tokenizer([f" {text}" for text in texts], padding=True, return_tensors="pt")
        labels = tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)[:, 1:]
        return {"input_features": features["input_features"], "labels": labels}

    def load_batches(split, sample_count):
        text = (data_directory / f"wikitext2/wiki.{split}.tokens").read_text("utf-8")
        sentences = re.findall(r"(?<= \. )[A-Z][a-z]*(?: [A-Za-z]+| ,){8,30} \.", text)
        texts, passage = [], []
        for sentence in random.Random(0).sample(sentences, len(sentences)):
            passage += sentence.replace(" ,", ",").replace(" .", ".").split()
            if len(passage) >= word_count - 15:
                texts, passage = [*texts, " ".join(passage)], []
        return [build_batch(texts[start : start + batch_size]) for start in range(0, sample_count, batch_size)]

    return model, load_batches("valid", calibration_count), load_batches("test", evaluation_count)


def compute_score(model, batches):
    """Accuracy in percent, or perplexity."""
    (score,) = score_models([partial(run_forward, model)], BatchReader(model).read_batches(batches), "data")
    return score.value * (100 if score.metric.name == "accuracy" else 1)


def _prepare_onnx_call(model, batch):
    call = ExportWrapper(model, batch)
    return bind_inputs(export_draft(call).open_session(), call.build_feeds(batch))


def measure_latencies(batch, runs, rounds=9):
    """Median latencies of (model, runtime) pairs, interleaved, and independent of any timing by the pruner."""
    with ExitStack() as stack:
        calls = [
            _prepare_onnx_call(model, BatchReader(model).convert_batch(batch))
            if runtime == "onnxruntime"
            else stack.enter_context(
                prepare_eager_call(model, BatchReader(model).convert_batch(batch), decoding=runtime == "decode")
            )
            for model, runtime in runs
        ]
        return np.median(measure_interleaved(calls, get_device(runs[0][0]), 2, rounds), 0)


@torch.no_grad()
def compute_logits(model, batches):
    return torch.cat(
        [batch.select_output(batch.run_model(model)) for batch in BatchReader(model).read_batches(batches)]
    )


def compute_kl_divergence(pruned_logits, dense_logits):
    return float(
        torch.nn.functional.kl_div(pruned_logits.log_softmax(1), dense_logits.softmax(1), reduction="batchmean")
    )


MODELS = {
    "resnet18": ("ResNet-18", lambda root: load_timm_classifier(root, "resnet18.a1_in1k"), [70, 50]),
    "resnet50": ("ResNet-50", lambda root: load_timm_classifier(root, "resnet50.a1_in1k"), [70, 50]),
    "mobilenet": (
        "MobileNetV3-small",
        lambda root: load_timm_classifier(root, "mobilenetv3_small_100.lamb_in1k"),
        [70],
    ),
    "vit": ("ViT-B/16", lambda root: load_vit(root, 256, 640), [70, 50]),
    "distilbert": ("DistilBERT", load_sst2, [50, 25]),
    "distilgpt2": ("distilgpt2", lambda root: load_wikitext(root, "distilbert/distilgpt2", 128, 64), [80]),
    "smollm2": ("SmolLM2-135M", lambda root: load_wikitext(root, "HuggingFaceTB/SmolLM2-135M", 128, 64), [80]),
    "whisper": ("whisper-tiny", lambda root: load_speech(root, "openai/whisper-tiny", 64, 48), [70]),
}
"""Each model's title, its loader, and the percentages of its MACs at which it is compared with peers."""
