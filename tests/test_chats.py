# ruff: noqa: F811
"""Chats, self-generated data and the report of a language model."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from cli_fixtures import open_loader, run_cli, run_json  # noqa: F401
from language_models import build_decoder, train_tokenizer
from nets import build_plain_cnn

import secateur
from secateur.data.chats import ChatBatches, ChatEncoder
from secateur.data.generated import generate_calibration_data

MESSAGES = [{"role": "user", "content": "the fox"}, {"role": "assistant", "content": "it jumps"}]
RENDERED = "<s>user: the fox</s><s>assistant: it jumps</s>"
RECORDS = [
    {"messages": MESSAGES},
    {"conversations": [{"from": "human", "value": "the fox"}, {"from": "gpt", "value": "it jumps"}]},
    {"prompt": "the fox", "completion": "it jumps"},
    {"prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
    {"messages": [{"role": "User", "content": [{"type": "text", "text": "the fox"}]}, MESSAGES[1]]},
]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    torch.manual_seed(0)
    build_decoder().bfloat16().save_pretrained(directory := tmp_path_factory.mktemp("decoder"))
    train_tokenizer().save_pretrained(directory)
    return directory


def write_records(path, records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            cells = ([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in records)
            csv.writer(file).writerows([map(str.title, records[0]), *cells])
    else:
        path.write_text("\n\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize("record", RECORDS)
def test_every_layout_gives_the_tokens_of_the_template(record, model_directory, tmp_path):
    tokenizer = train_tokenizer()
    sources = [ChatBatches([record, MESSAGES], "data", ChatEncoder(tokenizer, 64))]
    suffixes = [".jsonl"] if record in RECORDS[3:] else [".jsonl", ".csv", ".parquet"]
    loader = open_loader(model_directory)
    sources += [loader.load_in_order(write_records(tmp_path / f"data{suffix}", [record] * 2)) for suffix in suffixes]
    for (batch,) in sources:
        assert batch["input_ids"].tolist() == [tokenizer(RENDERED)["input_ids"]] * 2


def test_chats_are_truncated_and_padded_and_a_base_model_joins_a_pair():
    tokenizer = train_tokenizer(chat_template=None)
    (batch,) = ChatBatches([{"prompt": "the", "completion": " fox" * 9}, "it"], "data", ChatEncoder(tokenizer, 5))
    assert batch["input_ids"][0].tolist() == tokenizer("the" + " fox" * 9)["input_ids"][:5]
    assert batch["attention_mask"].sum(1).tolist() == [5, len(tokenizer("it")["input_ids"])]
    with pytest.raises(secateur.DataError, match="has no chat template"):
        ChatBatches([MESSAGES], "data", ChatEncoder(tokenizer, 5))[0]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one message"),
        ("hello", "not a JSON list"),
        (["hello"], "not an object with a role"),
        ([{"role": "user"}], "is None, not text"),
        ([{"role": "user", "content": [{"type": "image"}]}], "not text"),
        ([{"role": "tool", "content": "4"}], "no tools"),
    ],
)
def test_a_malformed_chat_is_named_by_its_line(messages, cause, model_directory, tmp_path):
    path = write_records(tmp_path / "data.jsonl", [RECORDS[0], {"messages": messages}])
    with pytest.raises(secateur.DataError, match=rf"line 3 of .*data\.jsonl.*{cause}"):
        list(open_loader(model_directory).load_in_order(path))


def test_chats_from_python_find_their_tokenizer_and_the_report_shows_generations(model_directory, tmp_path):
    model, tokenizer = type(build_decoder()).from_pretrained(model_directory, dtype=torch.float32), train_tokenizer()
    chats = [[{"role": "user", "content": f"secret {7919 * i}"}] for i in range(40)]
    result = secateur.prune(model, chats, max_params=0.8, test_data=[MESSAGES])
    tokens = torch.tensor([tokenizer(RENDERED)["input_ids"]])
    assert result.report.before.test_score == pytest.approx(model(tokens, labels=tokens).loss.exp().item(), rel=1e-4)
    row = result.report.generations[0]
    prompt = torch.tensor([tokenizer(row["prompt"])["input_ids"]])
    for key, network in ("before", model), ("after", result.model):
        expected = network.generate(prompt, max_new_tokens=20, eos_token_id=None)[0, prompt.shape[1] :]
        assert row[key] == tokenizer.decode(expected)
    result.save(tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "Generations" in page and "KL divergence" in page and "secret" not in page
    assert (tmp_path / "out/tokenizer.json").exists()


def test_generated_data_is_seeded_and_starts_documents_and_chats():
    model, tokenizer = build_decoder(max_position_embeddings=24), train_tokenizer()
    first, second, other = (
        torch.cat([batch["input_ids"] for batch in generate_calibration_data(model, tokenizer, 40, seed)])
        for seed in (0, 0, 1)
    )
    assert first.shape == (40, 24) and torch.equal(first, second) and not torch.equal(first, other)
    assert len(first.unique(dim=0)) == 40 and tokenizer.decode(first[-1]).startswith("<s>user: ")
    assert model.generation_config.eos_token_id == 2
    with pytest.raises(secateur.DataError, match="`data` is required"):
        secateur.prune(build_plain_cnn(), max_macs=0.5)


@pytest.mark.parametrize(
    ("has_bfloat16", "flags", "expected"),
    [(False, [], torch.float32), (True, [], torch.bfloat16), (False, ["--dtype", "bfloat16"], torch.bfloat16)],
)
def test_the_command_needs_no_data_and_avoids_an_emulated_dtype(
    has_bfloat16, flags, expected, run_cli, model_directory, monkeypatch, tmp_path
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    flags = "--max-params", "100%", "--samples", 8, "--out", tmp_path / "out", *flags
    assert run_json(run_cli, "prune", model_directory, *flags)["samples"] == 8
    assert secateur.load(tmp_path / "out").dtype == expected
