"""Tiny models and data on disk, and a fixture that runs the command line."""

import io
import json
import signal
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import timm
import torch
import transformers
from PIL import Image
from tiny_models import TINY, WORDS

from secateur.cli.app import main
from secateur.data.loader import DatasetLoader
from secateur.data.models import open_model
from secateur.data.options import ReaderOptions

ROWS = [("a good film", 1), ("very bad, very bad", 0), ('a "good" café; bad', 0), ('" good', 1)] * 5


def build_tokenizer(words=WORDS, **options):
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}, **options)


def run_json(run_cli, *arguments):
    exit_code, output = run_cli(*arguments, "--json")
    assert exit_code == 0, output
    return json.loads(output)


@pytest.fixture
def run_cli(monkeypatch, capsys):
    def invoke_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["secateur", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        return exit_info.value.code, output.out or output.err

    handler = signal.getsignal(signal.SIGTERM)
    yield invoke_cli
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    torch.manual_seed(0)
    tokenizer = build_tokenizer()
    for name in "bert", "gpt2":
        TINY[name][0]().save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    timm.models.save_for_hf(TINY["timm_resnet"][0](), root / "resnet", safe_serialization=True)
    (root / "text.tsv").write_text("sentence\tlabel\n" + "".join(f"{s}\t{n}\n" for s, n in ROWS), "utf-8")
    images = []
    for pixels in np.random.default_rng(0).integers(0, 255, (18, 24, 24, 3), dtype=np.uint8):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
        images.append({"bytes": buffer.getvalue(), "path": None})
    pq.write_table(pa.table({"image": images, "label": [0, 1, 2] * 6}), root / "images.parquet")
    return root


def open_loader(model, weights=None, **flags):
    return DatasetLoader(open_model(str(model), weights and str(weights)), ReaderOptions(**flags))
