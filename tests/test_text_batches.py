# ruff: noqa: F811
"""Each row of a text batch gives the output of its unpadded text."""

import pytest
import torch
import transformers
from cli_fixtures import ROWS, assets, build_tokenizer, open_loader, run_cli, run_json  # noqa: F401

pytestmark = pytest.mark.usefixtures("simulated_clock")
SIZES = {"vocab_size": 100, "hidden_size": 16, "num_hidden_layers": 1, "initializer_range": 0.5}
LLAMA_SIZES = SIZES | {"num_attention_heads": 2, "intermediate_size": 32}
ARCHITECTURES = {
    "GPT2": SIZES | {"n_head": 2},
    "Llama": LLAMA_SIZES,
    "XLNet": {"vocab_size": 100, "d_model": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5},
    "FNet": SIZES | {"intermediate_size": 32},
}


def save_model(directory, class_name, config_options, **tokenizer_options):
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**config_options)).eval()
    model.save_pretrained(directory)
    tokenizer = build_tokenizer(**tokenizer_options)
    tokenizer.save_pretrained(directory)
    return model, tokenizer


@pytest.mark.parametrize(
    ("architecture", "pad_token_id", "tokenizer_options", "batch_count"),
    [
        ("GPT2", 0, {"padding_side": "left"}, 1),
        ("GPT2", None, {}, 1),
        ("GPT2", None, {"pad_token": None, "eos_token": "[MASK]"}, 1),
        ("GPT2", None, {"pad_token": None, "eos_token": "[SEP]"}, len(ROWS)),  # every text ends with the EOS
        ("Llama", 4, {}, 1),
        ("Llama", 99, {"pad_token": None}, 1),
        ("Llama", -1, {}, 1),
        ("Llama", -1, {"pad_token": None, "eos_token": "[SEP]", "bos_token": "[CLS]"}, 1),
        ("XLNet", 0, {}, 1),  # classifies the last position, so it needs left padding
        ("FNet", 0, {}, len(ROWS)),  # has no attention mask
    ],
)
def test_batches_give_the_unpadded_logits(assets, tmp_path, architecture, pad_token_id, tokenizer_options, batch_count):
    config_options = ARCHITECTURES[architecture] | {"pad_token_id": pad_token_id}
    class_name = f"{architecture}ForSequenceClassification"
    model, tokenizer = save_model(tmp_path, class_name, config_options, **tokenizer_options)
    expected = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text, _ in ROWS])
    loader = open_loader(tmp_path)
    logits = [loader.model(**inputs).logits for inputs, _ in loader.load_in_order(assets / "text.tsv")]
    torch.testing.assert_close(torch.cat(logits), expected, atol=1e-4, rtol=1e-4)
    assert len(logits) == batch_count


def test_sentence_pairs_keep_their_segments(assets, tmp_path):
    (tmp_path / "pairs.tsv").write_text("premise\thypothesis\na film\tgood\nbad\tvery very bad\n")
    (inputs,) = open_loader(assets / "bert").load_in_order(tmp_path / "pairs.tsv")
    expected = build_tokenizer()(["a film", "bad"], ["good", "very very bad"], padding=True)
    assert {name: tensor.tolist() for name, tensor in inputs.items()} == dict(expected)


def assert_prunes_and_reloads(run_cli, model_directory, data_path):
    output_directory = model_directory.with_name("out")
    arguments = "--data", data_path, "--test-data", data_path, "--max-macs", "90%", "--recover", "none"
    report = run_json(run_cli, "prune", model_directory, *arguments, "--out", output_directory)
    score = run_json(run_cli, "evaluate", output_directory, "--data", data_path)
    assert score["value"] == report["after"]["test_score"]


@pytest.mark.parametrize("class_name", ["LlamaForCausalLM", "LlamaForSequenceClassification"])
def test_a_negative_pad_token_id(run_cli, assets, tmp_path, class_name):
    model_class = getattr(transformers, class_name)
    model = model_class(transformers.LlamaConfig(**LLAMA_SIZES))
    model.save_pretrained(tmp_path / "model")
    model.config.pad_token_id = -1  # save_pretrained refuses it in a generation config
    model.config.to_json_file(tmp_path / "model/config.json")
    (tmp_path / "model/generation_config.json").unlink(missing_ok=True)
    build_tokenizer(pad_token=None, eos_token="[MASK]").save_pretrained(tmp_path / "model")
    assert_prunes_and_reloads(run_cli, tmp_path / "model", assets / "text.tsv")


def test_a_multimodal_model_reads_text(run_cli, assets, tmp_path):
    config = transformers.Gemma3Config(
        text_config=LLAMA_SIZES | {"num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 16},
        vision_config=LLAMA_SIZES | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=99,
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    image_tokens = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    tokenizer = build_tokenizer(extra_special_tokens=image_tokens)
    processor = transformers.Gemma3Processor(transformers.Gemma3ImageProcessor(), tokenizer)
    processor.save_pretrained(tmp_path / "model")
    assert next(iter(open_loader(tmp_path / "model").load_in_order(assets / "text.tsv")))["input_ids"].shape[1] == 16
    assert_prunes_and_reloads(run_cli, tmp_path / "model", assets / "text.tsv")
    assert type(transformers.AutoProcessor.from_pretrained(tmp_path / "out")) is type(processor)
