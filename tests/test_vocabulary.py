"""A smaller vocabulary still encodes any text, and is scored on the same text as the original."""

import functools
import json
import math

import pytest
import tokenizers
import torch
import transformers
from cli_fixtures import run_cli  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st
from language_models import build_decoder, train_tokenizer
from sentence_transformers import SentenceTransformer
from tokenizers import decoders, models, pre_tokenizers, trainers

import secateur
from secateur.vocabulary.frequencies import order_tokens
from secateur.vocabulary.tokenizer import TokenizerStructure

CALIBRATION_TEXTS = ["The quick fox jumps; the user returns", "the quick user jumps", "the fox returns; The user"] * 12
TEST_TEXTS = ["The assistant: it costs $20.50, I'm sure! café returns", "the quick fox's 1234 jumps, sure"]


@functools.cache
def create_tokenizer(kind):
    if kind == "wordpiece":
        words = [
            "the",
            "quick",
            "fox",
            "jumps",
            "user",
            "returns",
            "assistant",
            "costs",
            "sure",
            "##ing",
            "##ps",
            "jum",
            "re",
            "##turn",
        ]
        characters = list("abcdefghijklmnopqrstuvwxyz0123456789;:$.,'![]")
        tokens = ["[PAD]", *(f"[unused{i}]" for i in range(40)), "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters]
        tokens += [*(f"##{character}" for character in characters), *words]
        return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    if kind != "unigram":
        return train_tokenizer(kind)
    backend = tokenizers.Tokenizer(models.Unigram())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.UnigramTrainer(vocab_size=80, special_tokens=["<unk>"], unk_token="<unk>", show_progress=False)
    backend.train_from_iterator(CALIBRATION_TEXTS + 3 * TEST_TEXTS, trainer)
    return transformers.TokenizersBackend(tokenizer_object=backend, unk_token="<unk>")


@functools.cache
def create_subset(kind, seed):
    structure = TokenizerStructure(create_tokenizer(kind))
    frequencies = torch.rand(len(structure.tokens), generator=torch.Generator().manual_seed(seed))
    order, floor = order_tokens(structure, frequencies, structure.list_required_ids())
    kept_ids = sorted(order[: (floor + len(order)) // 2].tolist())
    assert len(kept_ids) < len(order)
    return kept_ids, structure.create_subset(kept_ids)


@settings(max_examples=150)
@given(
    kind=st.sampled_from(["gpt2", "llama3", "sentencepiece", "wordpiece", "unigram"]),
    seed=st.integers(0, 1),
    words=st.lists(
        st.sampled_from(" ".join(TEST_TEXTS + CALIBRATION_TEXTS[:3]).split()) | st.text(max_size=4), max_size=4
    ),
)
def test_any_text_still_encodes_and_kept_tokens_split_it_as_before(kind, seed, words):
    original, (kept_ids, subset), text = create_tokenizer(kind), create_subset(kind, seed), " ".join(words)
    before, after = original(text)["input_ids"], [kept_ids[index] for index in subset(text)["input_ids"]]
    assert original.backend_tokenizer.decode(after, False) == original.backend_tokenizer.decode(before, False)
    if set(before) <= set(kept_ids):
        assert after == before


def compute_bits_per_byte(model, tokenizer):
    """Of all but the first three bytes, which are the original tokenizer's first token."""
    nats = 0
    for text in TEST_TEXTS:
        encoded = tokenizer(text, return_tensors="pt", return_offsets_mapping=True)
        labels = encoded["input_ids"].where(encoded["offset_mapping"][..., 0] >= 3, -100)
        nats += float(model(encoded["input_ids"], labels=labels).loss.detach()) * int((labels >= 0).sum())
    return nats / sum(len(text.encode()) - 3 for text in TEST_TEXTS) / math.log(2)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_decoder_is_scored_per_byte_and_loads_with_its_new_tokenizer(is_tied, tmp_path):
    tokenizer = train_tokenizer("gpt2")
    tokenizer.add_special_tokens({"eos_token": "<end>"})  # last, so that its id changes
    dense = build_decoder(tie_word_embeddings=is_tied, eos_token_id=tokenizer.eos_token_id)
    budget = dense.num_parameters() - 70 * 64 * (1 if is_tied else 2)
    options = {"max_params": budget, "structure": "vocabulary", "preprocessor": tokenizer, "test_data": TEST_TEXTS}
    result = secateur.prune(dense, CALIBRATION_TEXTS, **options)
    result.save(tmp_path, preprocessor=tokenizer)
    model, saved = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path),
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    assert model.num_parameters() == result.report.after.params <= budget
    assert len(saved) == model.config.vocab_size == result.report.removed["vocabulary"]["after"]
    assert saved.chat_template == tokenizer.chat_template
    for loaded in model, secateur.load(tmp_path), secateur.load(tmp_path, model=dense):
        assert (
            loaded.generation_config.eos_token_id == loaded.config.eos_token_id == saved.eos_token_id == len(saved) - 1
        )
    assert len(saved(TEST_TEXTS[0])["input_ids"]) > len(tokenizer(TEST_TEXTS[0])["input_ids"])
    assert result.report.metrics["test"]["name"] == "bits per byte"
    assert result.report.before.test_score == pytest.approx(compute_bits_per_byte(dense, tokenizer), rel=1e-4)
    assert result.report.after.test_score == pytest.approx(compute_bits_per_byte(model, saved), rel=1e-4)
    with pytest.raises(secateur.CheckpointError, match=r"Pass result\.preprocessor"):
        secateur.save(result.model, tmp_path / "other", preprocessor=tokenizer)


def test_a_decoder_loses_tokens_layers_and_channels_and_is_trained(tmp_path):
    tokenizer, dense = train_tokenizer("sentencepiece"), build_decoder(max_position_embeddings=24, num_hidden_layers=3)
    structure = ["vocabulary", "channels", "depth"]
    options = {"structure": structure, "preprocessor": tokenizer, "val_data": TEST_TEXTS * 2, "epochs": 1}
    result = secateur.prune(dense, CALIBRATION_TEXTS, max_params=0.5, **options)
    assert result.model.num_parameters() == result.report.after.params <= 0.5 * dense.num_parameters()
    assert len(result.preprocessor) <= len(result.model.lm_head.weight) < len(dense.lm_head.weight)
    assert result.report.after.val_score == pytest.approx(result.report.training["history"][-1]["val"])
    result.save(tmp_path)
    ids = result.preprocessor(TEST_TEXTS[1], return_tensors="pt")["input_ids"]
    assert secateur.load(tmp_path)(ids).logits.equal(result.model(ids).logits)


def save_encoder(directory, model_class):
    tokenizer = create_tokenizer("wordpiece")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), max_position_embeddings=64, initializer_range=0.5, **sizes
    )
    model_class(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    (directory / "texts.txt").write_text("\n".join(CALIBRATION_TEXTS))
    return "--data", directory / "texts.txt", "--structure", "vocabulary"


def test_an_encoder_is_exported_with_its_new_tokenizer_and_scored_through_it(run_cli, tmp_path):  # noqa: F811
    import onnxruntime

    flags = save_encoder(dense_directory := tmp_path / "dense", transformers.BertForSequenceClassification)
    (tmp_path / "test.txt").write_text("\n".join(TEST_TEXTS))
    flags += "--test-data", tmp_path / "test.txt", "--runtime", "onnxruntime", "--max-params", "85.5%", "--json"
    exit_code, output = run_cli("prune", dense_directory, *flags, "--out", tmp_path / "out/model.onnx")
    assert exit_code == 0, output
    original, saved = create_tokenizer("wordpiece"), transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    session, inputs = (
        onnxruntime.InferenceSession(tmp_path / "out/model.onnx"),
        saved(TEST_TEXTS, padding=True, return_tensors="np"),
    )
    actual = torch.tensor(session.run(None, dict(inputs))[0])
    dense = transformers.AutoModelForSequenceClassification.from_pretrained(dense_directory)
    expected = dense(**original(TEST_TEXTS, padding=True, return_tensors="pt")).logits.detach()
    error = float((actual - expected).norm() / expected.norm())
    assert error > 1e-3 and json.loads(output)["after"]["test_score"] == pytest.approx(error, rel=1e-2)


def test_a_sentence_transformer_gets_the_new_tokenizer(run_cli, tmp_path):  # noqa: F811
    flags = save_encoder(tmp_path / "backbone", transformers.BertModel)
    (dense := SentenceTransformer(str(tmp_path / "backbone"), device="cpu")).save(str(tmp_path / "dense"))
    exit_code, output = run_cli("prune", tmp_path / "dense", *flags, "--max-params", "90%", "--out", tmp_path / "out")
    assert exit_code == 0, output
    for model in SentenceTransformer(str(tmp_path / "out"), device="cpu"), secateur.load(tmp_path / "out"):
        assert len(model.tokenizer) < len(dense.tokenizer)
        torch.testing.assert_close(model.encode(CALIBRATION_TEXTS[:3]), dense.encode(CALIBRATION_TEXTS[:3]))


def test_a_model_that_does_not_embed_the_tokens_is_refused():
    options = {"max_params": 0.9, "structure": "vocabulary", "preprocessor": train_tokenizer()}
    with pytest.raises(secateur.ModelError, match="indexes an embedding"):
        secateur.prune(torch.nn.Linear(4, 4), [torch.randn(32, 4)], **options)


def test_a_processor_keeps_its_image_processor():
    tokenizer, dense = create_tokenizer("gpt2"), build_decoder()
    processor = transformers.CLIPProcessor(transformers.CLIPImageProcessor(do_resize=False), tokenizer)
    result = secateur.prune(dense, CALIBRATION_TEXTS, max_params=0.97, structure="vocabulary", preprocessor=processor)
    assert not result.preprocessor.image_processor.do_resize
    assert len(result.preprocessor.tokenizer) == result.model.config.vocab_size < len(processor.tokenizer)


def test_padded_texts_that_keep_their_tokens_keep_their_predictions():
    tokenizer, dense = create_tokenizer("gpt2"), build_decoder()
    options = {"structure": "vocabulary", "preprocessor": tokenizer, "recover": "none"}
    dense.lm_head.weight.data[len(tokenizer) :] = 0  # the rows that go, which have no token
    report = secateur.prune(dense, CALIBRATION_TEXTS, max_params=dense.num_parameters() - 1, **options).report
    assert report.agreement["top1"] == 1 and report.agreement["kl_divergence"] < 0.1
    assert report.agreement["explained_variance"] > 0.999
