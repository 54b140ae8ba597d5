# ruff: noqa: F811
"""Tables of text, their columns and labels, and the order in which rows are read."""

import csv
import json
import tracemalloc
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from cli_fixtures import ROWS, assets, open_loader  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import WORDS

import secateur
from secateur.data import batches, lines, tables
from secateur.data.batches import Rows, SampleDraw
from secateur.data.tables import open_table

TEXTS, LABELS = map(list, zip(*ROWS, strict=True))


def quote_cell(text):
    return '"' + text.replace('"', '""') + '"'


@pytest.fixture(scope="module")
def tokenize_texts(assets):
    tokenizer = transformers.AutoTokenizer.from_pretrained(assets / "bert")
    return lambda *sides: dict(tokenizer(*sides, padding=True, return_tensors="pt"))


@pytest.fixture
def read_table(assets, tmp_path):
    def read_with_bert(name, content=None, **flags):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(open_loader(assets / "bert", **flags).load_in_order(tmp_path / name))

    return read_with_bert


def format_table(header, format_row):
    return header + "".join(format_row(text, label) for text, label in ROWS)


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.csv", format_table("sentence,label\n", lambda s, n: f"{quote_cell(s)},{n}\n"), {}),
        ("a.csv", format_table("label, text\n", lambda s, n: f"{n}, {quote_cell(s)}\n"), {}),
        (
            "a.CSV",
            format_table("\ufeffReviews;\r\n;\r\n Label ;TEXT\r\n", lambda s, n: f"{n};{quote_cell(s)}\r\n;\r\n"),
            {},
        ),
        ("a.tsv", format_table("id\tsentence\tlabel\t\n\n", lambda s, n: f"7\t{quote_cell(s)}\t{n}.0\t\n"), {}),
        ("a.tsv", format_table("sentence\tlabel\n", lambda s, n: f"{s}\t{['negative', 'Positive'][n]}\n"), {}),
        ("a.tsv", format_table("text\tsentiment\n", lambda s, n: f"{s}\t{['neg', 'pos'][n]}\n"), {}),
        ("a.tsv", format_table("text\tlabel\n", lambda s, n: f"{s}\t{'-+'[n]}\n"), {"classes": "-,+"}),
        (
            "a.tsv",
            format_table("Satz\ttext\tNote\n", lambda s, n: f"{s}\t?\t{n}\n"),
            {"text_column": ["satz"], "label_column": "Note"},
        ),
        ("a.txt", format_table("text\tlabel\n", lambda s, n: f"{s}\t{n}\n").encode("utf-16"), {"encoding": "utf-16"}),
        ("a.jsonl", format_table("\ufeff", lambda s, n: json.dumps({"Text": s, "label": n}) + "\r\n\n"), {}),
        ("a.json", json.dumps([{"text": s, "label": n} for s, n in ROWS]), {}),
        ("a.json", "\ufeff\n" + json.dumps([{"text": s, "label": bool(n)} for s, n in ROWS], indent=2), {}),
        ("a.txt", format_table("text,label\n", lambda s, n: f"{quote_cell(s)},{bool(n)}\n"), {}),
    ],
)
def test_tables_in_common_dialects(read_table, tokenize_texts, name, content, flags):
    torch.testing.assert_close(read_table(name, content, **flags), [(tokenize_texts(TEXTS), torch.tensor(LABELS))])


@settings(max_examples=40)
@given(
    texts=st.lists(st.text('ab ,;|"\né', max_size=8).map(str.strip), min_size=1, max_size=5).filter(any),
    delimiter=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_csv_writer_output_round_trips(tmp_path_factory, texts, delimiter, quoting):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [("text", "label"), *((text, 1) for text in texts)]
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(rows)
    assert [row["text"] for row in open_table(path)] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", b"", "no header"),
        ("a.csv", b"good,1\nbad,0\n", "no header .* starts with 'good,1'"),
        ("a.tsv", b"sentence\tlabel\n", "no rows"),
        ("a.tsv", b"sentence\ttext\tlabel\na\tb\t1\n", "both 'sentence' and 'text' .* --text-column"),
        ("a.tsv", b"text\tclass\tlabel\na\t0\t1\n", "both 'class' and 'label' .* --label-column"),
        ("a.tsv", b"words\tlabel\na\t1\n", "no column named sentence .* has 'words', 'label'"),
        ("a.tsv", b"sentence\tlabel\ngood\t1\nbad\n", "1 cells on line 3"),
        ("a.csv", b"text,label\ngood, very good,1\n", "3 cells on line 2 .* needs quotes"),
        ("a.csv", b'text,label\n"good,1\nbad,0\n', "Line 2 .* unclosed quote"),
        ("a.tsv", b"sentence\tlabel\ngood\t2\n", "label '2' on line 2"),
        ("a.tsv", b"sentence\tlabel\ngood\t-1\n", "label '-1' on line 2"),
        ("a.tsv", b"sentence\tlabel\ngood\t1\nbad\t\n", "label '' on line 3"),
        ("a.tsv", b"sentence\tlabel\ngood\tneutral\n", "label 'neutral' on line 2"),
        ("a.tsv", b"sentence\tlabel\ncaf\xe9\t1\n", "not UTF-8"),
        ("a.jsonl", b'{"text": "a", "label": 1}\n{"text": "b"}', "no 'label' on line 2"),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}', "text on line 2 .* None"),
        ("a.json", b'{\n"text": "a"\n}', "Line 1 .* one whole object on each line"),
        ("a.json", b'[\n{"text": "a"},\n{"text": ', "Line 3 .* not valid JSON"),
        ("a.json", b'[{"text": "a"}, "b"]', "Record 2 .* is a str"),
        ("a.json", b'[{"text": "a", "label": 1}, {"text": "b"}]', "no 'label' on record 2"),
        ("a.json", b"[]", "no rows"),
        ("a.csv", b"text,label\n,1\n ,0\n", "column 'text' .* empty in all 2 rows"),
        ("a.csv", b"text,text_pair,label\na,,1\n", "column 'text_pair' .* empty"),
        ("a.jsonl", b'{"text": null}\n{"text": ""}', "column 'text' .* empty"),
        ("a.txt", b"good film\t1\nbad\t0\nunlabelled\n", r"'good film\\t1', but no header"),
        ("a.txt", b"positive\tgood film\nnegative\tbad\n", "no header"),
        ("a.txt", b"good film;positive\nbad;negative\n", "no header"),
        ("a.txt", b"1,good film\n0,bad film\n", "no header"),
        ("a.txt", b"__label__1 good film\n", "no header"),
        ("a.tsv", b'text\n"good\nfilm"\n', "quote on line 2 .* closes on a later line"),
        ("a.parquet", b"PAR1", "Cannot read"),
        ("a.xlsx", b"PK", "must end in"),
    ],
)
def test_ambiguous_tables_name_the_cause(read_table, name, content, message):
    with pytest.raises(secateur.DataError, match=message):
        read_table(name, content)


def test_indented_text_is_not_parsed_as_a_table(tmp_path):
    (tmp_path / "a.txt").write_text("if x:\n\ttext\nx\ty\n")
    assert [row["text"] for row in open_table(tmp_path / "a.txt")] == ["if x:", "text", "x\ty"]


@pytest.mark.parametrize(
    "texts", [["Well, the text, however, is long", "content, form", "It cost 1,000; yes"], ["很好,我喜欢"]]
)
def test_prose_with_delimiters_is_plain_text(tmp_path, texts):
    (tmp_path / "a.txt").write_text("\n".join(texts), "utf-8")
    assert [row["text"] for row in open_table(tmp_path / "a.txt")] == texts


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('text\tlabel\n"good\nfilm"\t1\n"a\t""b"""\t0\n', ["good\nfilm", 'a\t"b"']),
        ('label\ttext\n1\t"good\n\nfilm"\n0\tbad\n', ["good\n\nfilm", "bad"]),
        ('text\tlabel\n"good\t1\nfilm\t1\nbad"\t0\n', ['"good', "film", 'bad"']),
        ('text\tlabel\tnote\n"good" film\t1\n"bad\t0\n', ['"good" film', '"bad']),
        ('text\n"good" film\n"bad\n', ['"good" film', '"bad']),
    ],
)
def test_tsv_quoting_is_chosen_by_fit_to_the_header(tmp_path, content, expected):
    (tmp_path / "a.tsv").write_text(content)
    assert [row["text"] for row in open_table(tmp_path / "a.tsv")] == expected


def test_an_empty_string_array_is_refused(read_table, tmp_path):
    np.save(tmp_path / "a.npy", ["", " "])
    with pytest.raises(secateur.DataError, match="empty in all 2 rows"):
        read_table("a.npy")


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        ("negative,positive", [1, 0]),
        ("positive,negative", [0, 1]),
        ("True,False", [0, 1]),
        ("entailment,not_entailment", [0, 1]),
        ("ham,spam", [1, 0]),
    ],
)
def test_boolean_labels(read_table, caplog, classes, expected):
    assert read_table("a.csv", "text,label\ngood,TRUE\nbad,False\n", classes=classes)[0][1].tolist() == expected
    assert ("True as 'spam'" in caplog.text) if "spam" in classes else not caplog.text


def test_parquet_view_types(tmp_path):
    encoded = [text.encode() for text in TEXTS]
    images = pa.array([{"bytes": content} for content in encoded], pa.struct({"bytes": pa.binary_view()}))
    columns = {"text": pa.array(TEXTS, pa.string_view()), "image": images}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    source = open_table(tmp_path / "a.parquet")
    assert source.schema.field("text").type == pa.string_view()
    assert [(row["text"], row["image"]["bytes"]) for row in source] == list(zip(TEXTS, encoded, strict=True))
    assert [row["text"] for row in source.read_rows({"text": (0,)}, [1, 6])] == [TEXTS[1], TEXTS[6]]


def test_skipped_title_rows_are_logged(read_table, caplog):
    read_table("a.csv", "My reviews\ntext,label\ngood,1\n")
    assert "'My reviews'" in caplog.text


def test_long_cells_are_read_up_to_the_limit_on_a_line(read_table, tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("text\n" + "a" * 200_000)
    assert [len(row["text"]) for row in open_table(tmp_path / "a.csv")] == [200_000]
    monkeypatch.setattr(lines, "MAX_LINE", 1000)
    with pytest.raises(secateur.DataError, match=r"Line 2 .* limit of 1,000"):
        read_table("a.csv")


@pytest.mark.parametrize(
    ("header", "flags"),
    [
        ("Sentence 2\tSentence 1", {}),
        ("hypothesis\tpremise", {}),
        ("sentence\tquestion", {}),
        ("b\ta", {"text_column": ["a", "b"]}),
    ],
)
def test_sentence_pairs(read_table, tokenize_texts, header, flags):
    content = format_table(f"{header}\tlabel\n", lambda s, n: f"film\t{s}\t{n}\n")
    torch.testing.assert_close(read_table("a.tsv", content, **flags)[0][0], tokenize_texts(TEXTS, ["film"] * len(ROWS)))


def test_a_parquet_files_class_names_map_through_the_models(read_table, tmp_path, caplog):
    def read_labels(names, column=(0, 1), **flags):
        features = {"info": {"features": {"label": {"names": names}}}}
        content = pa.table({"text": ["good", "bad"], "label": column}, metadata={"huggingface": json.dumps(features)})
        pq.write_table(content, tmp_path / "a.parquet")
        return read_table("a.parquet", **flags)[0][1].tolist()

    assert read_labels(["positive", "negative"]) == read_labels(["pos", "neg"]) == [1, 0]
    assert read_labels(["positive"], (0, 0)) == [1, 1]
    assert read_labels(["good", "bad"], classes="bad,good") == [1, 0]
    assert not caplog.text
    assert read_labels(["bad", "good"]) == [0, 1]
    assert "'bad', 'good'" in caplog.text
    for names, column, message in [
        (["cat", "dog", "bird"], (0, 1), "3 classes"),
        (["positive", "other"], (0, 1), "'other' cannot be mapped"),
        (["positive"], (0, 1), "label '1' on row 2"),
    ]:
        with pytest.raises(secateur.DataError, match=message):
            read_labels(names, column)


@pytest.mark.parametrize(("column", "expected"), [("12", [0, 1]), ("01", [0, 1])])
def test_numbers_are_all_names_or_all_indices(read_table, column, expected):
    content = "text,label\n" + "".join(f"good,{label}\n" for label in column)
    assert read_table("a.csv", content, classes="1,2")[0][1].tolist() == expected


@pytest.fixture
def data_set(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["positive", "negative"])}
    all_rows = datasets.Dataset.from_dict(
        {"text": TEXTS, "label": [1 - n for n in LABELS]}, datasets.Features(features)
    )
    return datasets.DatasetDict(train=all_rows.select([0]), test=all_rows)


def test_datasets_from_directories(read_table, assets, tokenize_texts, data_set, tmp_path):
    data_set.save_to_disk(tmp_path / "saved")
    for split, part in data_set.items():
        part.to_parquet(tmp_path / f"repository/data/{split}-00000-of-00001.parquet")
    for name in "saved:test", "saved/test", "repository:test":
        torch.testing.assert_close(read_table(name), [(tokenize_texts(TEXTS), torch.tensor(LABELS))])
    assert len(next(iter(open_loader(assets / "bert").load_shuffled(tmp_path / "saved", 8, 0)))["input_ids"]) == 1
    for name in "saved", "saved:dev":
        with pytest.raises(secateur.DataError, match="splits 'train', 'test'"):
            read_table(name)


class BackslashPath(Path):
    """Formats as a path does on Windows."""

    def __str__(self):
        return super().__str__().replace("/", "\\")


@pytest.mark.parametrize("path_class", [Path, BackslashPath])
def test_datasets_by_name(data_set, monkeypatch, tmp_path, path_class):
    monkeypatch.setattr(tables, "Path", path_class)
    requests = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", lambda *names: requests.append(names) or data_set)
    assert [row["text"] for row in open_table("someone/reviews:short:test")] == TEXTS
    for mistyped in "someone/reviews.csv", "./someone/reviews", "reviews":
        with pytest.raises(secateur.DataError, match="does not exist"):
            open_table(mistyped)
    assert requests == [("someone/reviews", "short")]


def write_numbered_rows(directory, suffix, count, padding=""):
    path, texts = directory / f"{count}{suffix}", [f"{number}{padding}" for number in range(count)]
    if suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=300)
    elif suffix == ".npy":
        np.save(path, texts)
    elif suffix == "":
        datasets.Dataset.from_dict({"text": texts}).save_to_disk(path)
    else:
        rows = [json.dumps({"text": text}) for text in texts] if suffix == ".jsonl" else texts
        header = ["text"] if suffix == ".csv" else []
        path.write_text("\n".join(header + rows))
    return path


@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".jsonl", ".txt", ".npy", ""])
def test_every_epoch_shuffles_all_rows_and_drops_nothing(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(batches, "_WINDOW_BYTES", 200_000)
    source = open_table(write_numbered_rows(tmp_path, suffix, 1000))

    def read_two_epochs(seed):
        torch.manual_seed(seed)
        rows = Rows(source, {"text": (0,)}, SampleDraw(100, seed))
        return [[int(row["text"]) for row in rows] for _ in range(2)]

    first, second = read_two_epochs(0)
    assert sorted(first) == sorted(second) == list(range(1000))
    for part in first[:100], second[:100], second[-100:]:
        assert min(Counter(number // 250 for number in part)[quarter] for quarter in range(4)) > 12
    assert first != second
    assert read_two_epochs(0) == [first, second] != read_two_epochs(1)


@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".jsonl", ".txt"])
def test_drawing_samples_takes_no_more_memory_from_a_larger_file(tmp_path, suffix):
    def measure_peak_memory(count):
        path = write_numbered_rows(tmp_path, suffix, count, " " + "a" * 500)
        tracemalloc.start()
        next(Rows(open_table(path), {"text": (0,)}, draw := SampleDraw(64, 0)).iterate_windows(draw))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(10_000) < measure_peak_memory(1000) + 200_000  # the extra rows are 4.5 MB


def test_a_language_model_gets_every_token_once(assets, tmp_path):
    (tmp_path / "a.txt").write_text("good film\n\n" * 41 + "bad")
    loader = open_loader(assets / "gpt2", max_length=8, batch_size=4)
    for blocks in loader.load_in_order(tmp_path / "a.txt"), loader.load_shuffled(tmp_path / "a.txt", 2, 0):
        token_ids = [batch["input_ids"] for batch in iter(blocks)]
        tokens = Counter(WORDS[token] for batch in token_ids for token in batch.flatten())
        assert (tokens["good"], tokens["film"], tokens["bad"]) == (41, 41, 1)
        assert len(blocks) == len(token_ids)
        assert {batch.shape[1] for batch in token_ids[:-1]} == {8}


def test_long_documents_share_the_calibration_set(assets, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{word} " * 20_000 + "\n" for word in ("good", "bad", "film")))
    blocks = next(iter(open_loader(assets / "gpt2", batch_size=64).load_shuffled(tmp_path / "a.txt", 64, 0)))[
        "input_ids"
    ]
    assert len({WORDS[token] for token in blocks.flatten()} & {"good", "bad", "film"}) > 1
