"""Every kind of structure is pruned correctly, has exact costs, and can be repaired and saved."""

import pytest
import torch
from nets import NETS, Attention, build_transformer, make_tokens
from oracles import (
    assert_same_outputs,
    build_masked_dense,
    call_with_batch,
    compute_relative_error,
    count_macs,
    count_params,
    randomize_constants,
)

import secateur
from secateur.core.models import copy_model
from secateur.core.nested import list_tensors
from secateur.structures.recovery import recover_model


@pytest.mark.parametrize("name", NETS)
def test_the_pruned_model_equals_the_masked_dense_model(name, tmp_path):
    build_model, make_batch = NETS[name]
    dense, first = randomize_constants(build_model()), make_batch()
    result = secateur.prune(dense, [first], max_macs=0.6, search="uniform", recover="none")

    assert type(result.model) is type(dense)
    for test_input in first, make_batch(1), make_batch(3, 12):
        assert_same_outputs(result.model, build_masked_dense(dense, result.model), test_input)
    before, after = (count_macs(model, first[:1]) for model in (dense, result.model))
    assert (result.report.before.macs, result.report.after.macs) == (before, after)
    assert after <= 0.6 * before
    assert result.report.after.params == count_params(result.model)

    result.save(tmp_path / "out")
    assert_same_outputs(secateur.load(tmp_path / "out", model=build_model()), result.model, first, tolerance=0)
    sum(output.sum() for output in list_tensors(call_with_batch(result.model.train(), first))).backward()
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in result.model.parameters())


@pytest.mark.parametrize("name", NETS)
def test_repair_has_lower_error_than_no_recovery_on_new_data(name, monkeypatch):
    def copy_and_recover(context, model, *args):
        unrepaired.append(copy_model(model))
        recover_model(context, model, *args)

    unrepaired = []
    monkeypatch.setattr("secateur.structures.channels.recover_model", copy_and_recover)
    build_model, make_batch = NETS[name]
    dense, data, test_batch = randomize_constants(build_model()), [make_batch(64) for _ in range(4)], make_batch(64)
    repaired = secateur.prune(dense, data, max_macs=0.6).model
    assert compute_relative_error(repaired, dense, test_batch) < compute_relative_error(*unrepaired, dense, test_batch)


@pytest.mark.parametrize("name", sorted(set(NETS) - {"padded_shortcut"}))
def test_only_outputs_are_frozen(name):
    build_model, make_batch = NETS[name]
    assert {item.reason for item in secateur.inspect(build_model(), [make_batch()]).frozen} <= {
        "it is an output of the model"
    }


@pytest.mark.parametrize("layout", ["separate", "fused", "interleaved", "chunked"])
@pytest.mark.parametrize("kernel", ["sdpa", "matmul", "einsum"])
def test_entire_heads_are_pruned_and_only_their_count_is_patched(layout, kernel):
    dense = build_transformer(Attention(layout, kernel))
    attention = secateur.prune(dense, [make_tokens()], max_macs=0.5, keep="0").model[1].body[1]
    assert attention.count < 8
    assert attention.out.in_features == 8 * attention.count
    assert (attention.depth, attention.layer_index) == (8, 8)


def test_halves_of_a_chunk_choose_their_channels_independently():
    dense = randomize_constants(NETS["equal_split"][0]())
    stem = dense[0][1]
    dead = [0, 1, 2, 3, 4, 5, 6, 7, 24, 25, 26, 27, 28, 29, 30, 31]
    stem.weight.data[dead], stem.bias.data[dead] = 0, 0
    keep = ["1.a.1", "1.b.1", "2"]
    data = [torch.randn(32, 3, 8, 8)]
    pruned = secateur.prune(dense, data, max_macs=0.82, keep=keep, recover="none").model
    assert pruned[1].width == 8
    assert_same_outputs(pruned, dense, data[0])
