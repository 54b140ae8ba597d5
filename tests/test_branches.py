"""Dropping residual branches, compared with the dense model with those branches' last layers set to zero."""

import copy

import onnxruntime
import pytest
import torch
import transformers
from nets import NETS, Net, build_gated_mlp, build_residual, make_tokens
from oracles import assert_same_outputs, count_macs, count_params, randomize_constants
from tiny_models import TINY, make_text_batch
from torch import nn

import secateur
from secateur.calibration.reader import BatchReader
from secateur.export.verified import export_model
from secateur.graph.branches import drop_branch, find_branches
from secateur.graph.dependency_graph import build_graph


def build_distilbert():
    config = transformers.DistilBertConfig(vocab_size=100, dim=64, n_layers=2, n_heads=4, hidden_dim=128)
    return transformers.DistilBertForSequenceClassification(config)


MODELS = TINY | NETS | {"distilbert": (build_distilbert, make_text_batch)}


def list_branches(model, batch):
    return find_branches(build_graph(model, [BatchReader(model).convert_batch(batch)]))


def zero_branches(model, names):
    model = copy.deepcopy(model)
    for name in names:
        layers = [m for m in model.get_submodule(name).modules() if list(m.parameters(recurse=False))]
        last = [m for m in layers if m.weight.ndim > 1 or isinstance(m, nn.BatchNorm2d)]
        for parameter in last[-1].parameters():
            parameter.data.zero_()
    return model


@pytest.mark.parametrize(
    ("name", "count"),
    [("bert", 4), ("distilbert", 4), ("gpt2", 3), ("llama", 3), ("t5", 4), ("timm_vit", 12), ("residual_blocks", 2)],
)
def test_a_dropped_branch_is_skipped_and_the_model_reloads(name, count, tmp_path):
    build_model, make_batch = MODELS[name]
    dense, test_input = randomize_constants(build_model()), make_batch()
    names = list_branches(dense, make_batch())
    assert len(names) == count
    model = copy.deepcopy(dense)
    for branch in names[1:]:
        macs, params = count_macs(model, test_input), count_params(model)
        drop_branch(model, branch)
        assert count_macs(model, test_input) < macs and count_params(model) < params
    assert_same_outputs(model, zero_branches(dense, names[1:]), test_input)
    secateur.save(model, tmp_path / "out")
    loaded = secateur.load(tmp_path / "out", model=build_model() if name in NETS else None)
    assert_same_outputs(loaded, model, test_input, tolerance=0)


def test_both_halves_of_a_split_branch_are_dropped():
    model = TINY["bert"][0]()
    for branch in list_branches(model, make_text_batch()):
        drop_branch(model, branch)
    assert not [module for module in model.bert.encoder.modules() if isinstance(module, nn.Linear)]


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("beams", [1, 2])
def test_cached_generation_matches_uncached_after_dropping_any_branch(name, beams):
    dense, prompt = TINY[name][0](), make_text_batch(2, 6)
    prompt["attention_mask"][0, :2] = 0
    for branch in list_branches(dense, make_text_batch()):
        drop_branch(model := copy.deepcopy(dense), branch)
        settings = {"max_new_tokens": 6, "do_sample": False, "num_beams": beams}
        assert torch.equal(*(model.generate(**prompt, **settings, use_cache=cache) for cache in (True, False)))


@pytest.mark.parametrize("name", ["llama", "distilbert"])
def test_pruning_before_and_after_a_drop_with_a_constant(name, tmp_path):
    dense = randomize_constants(MODELS[name][0]())
    first, *_, last = list_branches(dense, make_text_batch())
    drop_branch(dense, first).constant = torch.randn(64)
    result = secateur.prune(dense, [make_text_batch(32)], max_macs=0.5, search="uniform")
    model = result.model
    assert len(model.get_submodule(first).constant) < 64
    drop_branch(model, last)
    result.save(tmp_path / "out")
    loaded = secateur.load(tmp_path / "out")
    assert_same_outputs(loaded, model, make_text_batch(), tolerance=0)
    with pytest.raises(secateur.CheckpointError, match=r"secateur\.save"):
        loaded.save_pretrained(tmp_path / "stock")

    export_model(loaded, BatchReader(loaded).convert_batch(make_text_batch()), tmp_path / "model.onnx")
    test_input = make_text_batch(1, 13)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {k: v.numpy() for k, v in test_input.items()}
    )
    torch.testing.assert_close(torch.from_numpy(logits), model(**test_input).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda m, x: x + 0.5 * m.a(x) + m.b(x), ["1.a", "1.b"]),
        (lambda m, x: m.a(x) + m.b(x), []),  # neither is a shortcut
        (lambda m, x: (x + (y := m.a(x))) * y, []),  # read elsewhere
        (lambda m, x: x + m.a(m.a(x)), []),  # called twice
        (lambda m, x: x + m.a(x) * m.b(x).sigmoid(), []),  # zeroing the last layer would not zero the branch
        (lambda m, x: x + m.a(x.to(m.a.up.weight.dtype)), []),  # its parameters are read from outside
        (lambda m, x: x + m.b(m.inner(x)), ["1.inner.body"]),
    ],
)
def test_branch_detection(forward, expected):
    block = Net(forward, a=build_gated_mlp(), b=build_gated_mlp(), inner=build_residual(build_gated_mlp()))
    assert list_branches(nn.Sequential(nn.Embedding(50, 64), block, nn.Linear(64, 5)), make_tokens()) == expected


def test_a_bare_name_is_refused():
    with pytest.raises(secateur.SecateurError, match="find_branches"):
        drop_branch(TINY["llama"][0](), "model.layers.0.mlp")
