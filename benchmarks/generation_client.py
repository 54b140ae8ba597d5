"""Greedy generation in transformers.js from pruned models with a key-value cache, against PyTorch's tokens.

Usage: python benchmarks/generation_client.py DIRECTORY, after `npm install @huggingface/transformers` in DIRECTORY.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import data
import onnxruntime
import torch
import transformers

import secateur
from secateur.export.verified import export_model

_STEP_COUNT = 20
_TOKENS = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_CLIENT = """
import { readFileSync } from "node:fs";
import * as transformers from "@huggingface/transformers";

const { directory, class_name, inputs, step_count } = JSON.parse(readFileSync(0, "utf8"));
transformers.env.allowRemoteModels = false;
const model = await transformers[class_name].from_pretrained(directory, { dtype: "fp32", subfolder: "" });
const tensors = Object.entries(inputs).map(([name, { values, shape, dtype }]) => {
  const data = dtype === "int64" ? BigInt64Array.from(values, BigInt) : Float32Array.from(values);
  return [name, new transformers.Tensor(dtype, data, shape)];
});
const tokens = await model.generate({ ...Object.fromEntries(tensors), max_new_tokens: step_count, do_sample: false });
const rows = tokens.tolist().map((row) => row.map(Number));
console.log(JSON.stringify({ version: transformers.env.version, tokens: rows }));
"""


def _make_text(count, padding=slice(0)):
    input_ids = torch.randint(3, 100, (count, 12))
    attention_mask = torch.ones_like(input_ids)
    input_ids[1, padding] = attention_mask[1, padding] = 0
    return {"input_ids": input_ids, "attention_mask": attention_mask}


def _build_llama():
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**_TOKENS, **sizes, num_hidden_layers=2, initializer_range=0.3)
    model = transformers.LlamaForCausalLM(config)
    return model, model.model.layers[0].self_attn.o_proj, _make_text(32), _make_text(2, slice(4))


def _build_t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_heads": 4, "num_layers": 2, "initializer_factor": 3.0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**_TOKENS, **sizes, decoder_start_token_id=0))
    batch = _make_text(32) | {"decoder_input_ids": torch.randint(3, 100, (32, 6))}
    return model, model.decoder.block[0].layer[1].EncDecAttention.o, batch, _make_text(2, slice(8, None))


def _build_whisper():
    """transformers.js transcribes one sample at a time."""
    sizes = {"layers": 2, "ffn_dim": 32, "attention_heads": 4}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    sizes |= {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "init_std": 0.3}
    config = transformers.WhisperConfig(**_TOKENS, **sizes, decoder_start_token_id=1, begin_suppress_tokens=None)
    model = transformers.WhisperForConditionalGeneration(config)
    batch = {"input_features": torch.randn(32, 8, 20), "decoder_input_ids": torch.randint(3, 100, (32, 6))}
    return model, model.model.decoder.layers[0].self_attn.out_proj, batch, {"input_features": torch.randn(1, 8, 20)}


def _run_client(client_directory, directory, class_name, prompt):
    inputs = {
        name: {"values": x.flatten().tolist(), "shape": x.shape, "dtype": str(x.dtype).removeprefix("torch.")}
        for name, x in prompt.items()
    }
    request = {"directory": directory, "class_name": class_name, "inputs": inputs, "step_count": _STEP_COUNT}
    command = ["node", "--input-type=module", "--eval", _CLIENT]
    reply = subprocess.check_output(command, input=json.dumps(request), cwd=client_directory, text=True)
    return json.loads(reply.splitlines()[-1])


def _list_head_counts(directory):
    session = onnxruntime.InferenceSession(min(Path(directory).glob("*.onnx")))  # the decoder's name sorts first
    return [value.shape[1] for value in session.get_inputs() if value.name.endswith(".key")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("client_directory", type=Path)
    client_directory = parser.parse_args().client_directory
    print(data.describe_machine())
    data.print_header("Model", "Key-value heads of each cache", "transformers.js", "Tokens equal to PyTorch's")
    is_correct = True
    for build_case in _build_llama, _build_t5, _build_whisper:
        torch.manual_seed(0)
        dense, projection, batch, prompt = build_case()
        projection.weight.data[:, projection.in_features // 4 :] = 0  # so that this layer loses the most heads
        result = secateur.prune(dense.eval(), [batch], max_macs=0.8, recover="none")
        expected = transformers.GenerationMixin.generate(result.model, **prompt, max_new_tokens=_STEP_COUNT)
        class_name = type(dense).__name__
        with tempfile.TemporaryDirectory() as directory:
            export_model(result.model, result.example, Path(directory) / "model.onnx", kv_cache=True)
            reply = _run_client(client_directory, directory, class_name, prompt)
            head_counts = _list_head_counts(directory)
        is_equal = (torch.tensor(reply["tokens"]) == expected)[:, -_STEP_COUNT:]
        data.print_row(class_name, head_counts, reply["version"], f"{is_equal.sum()} of {is_equal.numel()}")
        is_correct &= bool(is_equal.all())
    raise SystemExit(not is_correct)


if __name__ == "__main__":
    main()
