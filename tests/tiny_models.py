"""Tiny library models with random weights."""

import timm
import torch
import torchvision
import transformers

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "a", "very", '"', ",", ";", "cafe"]
_TOKENS = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 8, "intermediate_size": 128}


def make_text_batch(count=16, length=10):
    ids = torch.randint(3, 100, (count, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def make_seq2seq_batch():
    return make_text_batch() | {"decoder_input_ids": torch.randint(3, 100, (16, 5))}


def make_image_batch():
    return torch.randn(16, 3, 32, 32)


def _make_transformer_factory(class_name, **settings):
    model_class = getattr(transformers, class_name)
    return lambda: model_class(model_class.config_class(**settings)).eval()


LABELS = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
TINY = {
    "bert": (
        _make_transformer_factory("BertForSequenceClassification", **_SIZES, **_TOKENS, **LABELS),
        make_text_batch,
    ),
    "gpt2": (
        _make_transformer_factory("GPT2LMHeadModel", **_TOKENS, n_embd=64, n_layer=2, n_head=8, initializer_range=0.2),
        make_text_batch,
    ),
    "llama": (
        _make_transformer_factory(
            "LlamaForCausalLM", **_SIZES, **_TOKENS, num_key_value_heads=4, initializer_range=0.2
        ),
        make_text_batch,
    ),
    "llama_few_kv": (
        _make_transformer_factory(
            "LlamaForCausalLM", **_SIZES, **_TOKENS, num_key_value_heads=2, initializer_range=0.2
        ),
        make_text_batch,
    ),
    "phi3": (_make_transformer_factory("Phi3ForCausalLM", **_SIZES, **_TOKENS, initializer_range=0.2), make_text_batch),
    "t5": (
        _make_transformer_factory(
            "T5ForConditionalGeneration",
            vocab_size=100,
            d_model=64,
            d_kv=8,
            d_ff=128,
            num_layers=2,
            decoder_start_token_id=0,
        ),
        make_seq2seq_batch,
    ),
    "timm_resnet": (lambda: timm.create_model("test_resnet", num_classes=3).eval(), make_image_batch),
    "timm_vit": (lambda: timm.create_model("test_vit", img_size=32, num_classes=3).eval(), make_image_batch),
    "torchvision": (lambda: torchvision.models.mobilenet_v3_small(num_classes=3).eval(), make_image_batch),
}
