"""Time to trace and group: against depth, and one tape against one torch.export."""

import data
import timm
import torch
import transformers

import secateur
from secateur.calibration.reader import BatchReader
from secateur.graph.record import record_tape


def _build_llama(layer_count):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layer_count, vocab_size=1000, use_cache=False)
    return transformers.LlamaForCausalLM(config), torch.randint(1000, (1, 12))


def _build_vit(layer_count):
    return timm.create_model("deit_tiny_patch16_224", depth=layer_count, img_size=64), torch.randn(1, 3, 64, 64)


def _build_resnet(layer_count):
    return timm.create_model("resnet18", layers=[layer_count // 4] * 4, channels=[64] * 4), torch.randn(1, 3, 64, 64)


def main():
    print(data.describe_machine())
    data.print_header("Model", "Blocks", "`inspect`, s", "One tape, s", "One `torch.export`, s")
    for name, build in {"Llama": _build_llama, "ViT": _build_vit, "ResNet": _build_resnet}.items():
        for layer_count in 4, 12, 120:
            model, batch = build(layer_count)
            inspect_seconds = data.time_call(secateur.inspect, model.eval(), [batch])[1]
            tape_seconds = data.time_call(record_tape, model, BatchReader(model).convert_batch(batch))[1]
            export_seconds = data.time_call(torch.export.export, model, (batch,), strict=False)[1]
            if layer_count > 4:  # the smallest only warms up
                data.print_row(
                    name, layer_count, f"{inspect_seconds:.2f}", f"{tape_seconds:.2f}", f"{export_seconds:.2f}"
                )


if __name__ == "__main__":
    main()
