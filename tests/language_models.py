"""Tiny decoders, with tokenizers that are trained on the spot."""

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

VOCABULARY_SIZE = 352
CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
)
_CORPUS = ["The quick fox's 1234 jumps; it costs $20.50, I'm sure!\n\n  the user: assistant: café returns 2027"] * 4
_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def _create_pretokenizer(kind):
    if kind == "sentencepiece":
        return pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if kind in ("llama3", "qwen2"):
        pattern = tokenizers.Regex(_SPLIT_PATTERN.replace("DIGITS", "{1,3}" if kind == "llama3" else ""))
        splitters = [pre_tokenizers.Split(pattern, "isolated")]
    else:
        splitters = {"gpt2": [], "digits": [pre_tokenizers.Digits(True)], "letters": [pre_tokenizers.FixedLength(2)]}[
            kind
        ]
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in ("llama3", "qwen2"))
    return pre_tokenizers.Sequence([*splitters, byte_level])


def train_tokenizer(kind="digits", chat_template=CHAT_TEMPLATE):
    has_byte_tokens, special_tokens = kind == "sentencepiece", ["<unk>", "<s>", "</s>"]
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=has_byte_tokens))
    backend.pre_tokenizer = _create_pretokenizer(kind)
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE - 8,  # real models embed more rows than their tokenizers have
        special_tokens=special_tokens + [f"<0x{byte:02X}>" for byte in range(256 * has_byte_tokens)],
        initial_alphabet=[] if has_byte_tokens else pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_CORPUS, trainer)
    backend.decoder = (
        decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()]) if has_byte_tokens else decoders.ByteLevel()
    )
    if has_byte_tokens:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    names = dict(zip(["unk_token", "bos_token", "eos_token"], special_tokens, strict=True))
    return transformers.TokenizersBackend(tokenizer_object=backend, chat_template=chat_template, **names)


def build_decoder(family="Llama", **overrides):
    settings = {"vocab_size": VOCABULARY_SIZE, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    settings |= {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 64}
    settings |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.1}
    model_class = getattr(transformers, f"{family}ForCausalLM")
    model = model_class(model_class.config_class(**settings | overrides)).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # constant norms and zero biases would hide a wrong mapping
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def make_token_batches(count=8, length=24):
    return [{"input_ids": torch.randint(3, VOCABULARY_SIZE - 16, (4, length))} for _ in range(count)]
