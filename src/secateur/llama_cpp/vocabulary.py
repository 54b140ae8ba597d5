"""A transformers tokenizer as GGUF metadata."""

import json
from typing import Any

from gguf import TokenType

from secateur.core.errors import ModelError
from secateur.llama_cpp.server import LlamaServer

_PROBE = (
    "The QUICK fox's 1234567 jumps; it'LL cost $20.50, I'm sure!\n\n\tdef camelCase(x_1):\n        return x  # 100%\r\n"
    "na\u00efve caf\u00e9 \u65e5\u672c\u8a9e \u041f\u0440\u0438\u0432\u0435\u0442 \U0001f642 ... a/b 2027-01-08  end"
)


def _name_pretokenizer(description: Any) -> str:
    """llama.cpp names its splitting rules after the first model that had them."""
    text = json.dumps(description)
    has_digit_triples = "{1,3}" in text
    if "p{Lu}" in text:
        return "gpt-4o" if has_digit_triples else "tekken"
    if '"Split"' in text:
        return "llama-bpe" if has_digit_triples else "qwen2"
    return "smollm" if '"Digits"' in text else "gpt-2"


def _classify_token(token: str | None, added: Any, unknown_token: str | None, has_byte_tokens: bool) -> TokenType:
    if token is None:
        return TokenType.UNUSED
    if has_byte_tokens and len(token) == len("<0x00>") and token.startswith("<0x"):
        return TokenType.BYTE
    if has_byte_tokens and token == unknown_token:
        return TokenType.UNKNOWN
    if added is not None:
        return TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    return TokenType.NORMAL


def _describe_special_tokens(tokenizer: Any, model: Any) -> dict[str, Any]:
    stop_ids = model.generation_config.eos_token_id
    stop_ids = stop_ids if isinstance(stop_ids, list) else [stop_ids]
    other_stop_ids = [token_id for token_id in stop_ids if token_id != tokenizer.eos_token_id]
    ids = {"bos": tokenizer.bos_token_id, "eos": tokenizer.eos_token_id, "padding": tokenizer.pad_token_id}
    ids |= dict(zip(["eot", "eom"], reversed(other_stop_ids), strict=False))
    plain, framed = (tokenizer("a", add_special_tokens=flag)["input_ids"] for flag in (False, True))
    return {
        **{f"{name}_token_id": token_id for name, token_id in ids.items() if token_id is not None},
        "add_bos_token": framed[0] != plain[0],
        "add_eos_token": framed[-1] != plain[-1],
    }


def describe_tokenizer(tokenizer: Any, model: Any) -> dict[str, Any]:
    """The metadata for a byte-level BPE tokenizer, or for one converted from SentencePiece."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    description = json.loads(backend.to_str()) if backend is not None else {"model": {}}
    has_byte_tokens = bool(description["model"].get("byte_fallback"))
    is_byte_level = '"ByteLevel"' in json.dumps(description.get("pre_tokenizer"))
    if description["model"].get("type") != "BPE" or not (has_byte_tokens or is_byte_level):
        raise ModelError(
            f"A GGUF file needs a byte-level or SentencePiece BPE tokenizer, not this {type(tokenizer).__name__}."
        )
    by_id, size = {token_id: token for token, token_id in tokenizer.get_vocab().items()}, len(model.lm_head.weight)
    if max(by_id) >= size:
        raise ModelError(f"The tokenizer has {max(by_id) + 1:,} tokens, and the model embeds only {size:,}.")
    added, merges = {token["id"]: token for token in description["added_tokens"]}, description["model"]["merges"]
    tokens = [by_id.get(token_id, f"[PAD{token_id}]") for token_id in range(size)]
    types = [_classify_token(by_id.get(i), added.get(i), tokenizer.unk_token, has_byte_tokens) for i in range(size)]
    entries = {"tokens": tokens, "token_type": list(map(int, types)), **_describe_special_tokens(tokenizer, model)}
    if has_byte_tokens:
        # llama.cpp merges the pair whose result has the highest score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        entries |= {"model": "llama", "scores": [-float(ranks.get(token, len(merges))) for token in tokens]}
        entries["add_space_prefix"] = tokenizer.tokenize("a")[0].startswith("\N{LOWER ONE EIGHTH BLOCK}")
    else:
        entries |= {"model": "gpt2", "pre": _name_pretokenizer(description["pre_tokenizer"])}
        entries["merges"] = list(map(" ".join, merges))
    metadata = {f"tokenizer.ggml.{key}": value for key, value in entries.items()}
    return metadata | ({"tokenizer.chat_template": tokenizer.get_chat_template()} if tokenizer.chat_template else {})


def verify_tokenizer(tokenizer: Any, server: LlamaServer) -> None:
    expected = tokenizer(_PROBE)["input_ids"]
    if (actual := server.send_request("/tokenize", content=_PROBE, add_special=True)["tokens"]) != expected:
        index = next((i for i, (a, b) in enumerate(zip(actual, expected, strict=False)) if a != b), 0)
        raise ModelError(
            f"At {tokenizer.decode(expected[index:][:3])!r}, llama.cpp splits text differently from the model's "
            "tokenizer, so a GGUF file would misread its prompts."
        )
