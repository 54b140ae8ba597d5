"""Mixtures of experts are counted, pruned and repaired in each implementation that transformers has."""

import pytest
import torch
import transformers
from oracles import assert_same_outputs, build_masked_dense, compute_relative_error, count_macs
from tiny_models import make_text_batch
from torch import nn

import secateur


def build_mixtral(implementation):
    config = transformers.MixtralConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        initializer_range=0.2,
        experts_implementation=implementation,
    )
    return transformers.MixtralForCausalLM(config).eval()


def count_eager_macs(model, batch):
    model.set_experts_implementation("eager")
    return count_macs(model, batch)


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_pruned_experts_meet_the_budget_and_run_in_every_implementation(implementation):
    dense, batch = build_mixtral(implementation), make_text_batch(1)
    structure = secateur.Channels(align=1)
    result = secateur.prune(dense, [batch], max_macs=0.6, structure=structure, search="uniform", recover="none")
    pruned = result.model
    assert pruned.model.layers[0].mlp.experts.down_proj.shape[2] < 64
    expected = [count_eager_macs(model, batch) for model in (dense, pruned)]
    assert [result.report.before.macs, result.report.after.macs] == expected
    assert expected[1] <= 0.6 * expected[0]
    for other in "grouped_mm", "batched_mm", "eager":
        pruned.set_experts_implementation(other)
        assert_same_outputs(pruned, build_masked_dense(dense, pruned), batch)


def test_eager_experts_are_counted_although_their_shapes_depend_on_the_data():
    dense, batch = build_mixtral("eager"), make_text_batch(1)
    assert secateur.inspect(dense, [batch]).dense.macs == count_macs(dense, batch)


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_repair_merges_each_experts_duplicate_neurons(implementation):
    dense = build_mixtral(implementation)
    gate_up = dense.model.layers[0].mlp.experts.gate_up_proj.data.view(4, 2, 64, 32)
    gate_up[:, :, 32:] = gate_up[:, :, :32]
    data, test_batch = [make_text_batch(64, 16)], make_text_batch(16)
    unrepaired, repaired = (
        secateur.prune(dense, data, max_macs=0.75, keep="*.self_attn", recover=method).model
        for method in ("none", "repair")
    )
    assert (
        compute_relative_error(repaired, dense, test_batch)
        < 1e-3
        < 0.05
        < compute_relative_error(unrepaired, dense, test_batch)
    )


def build_mixture_model(family, implementation="grouped_mm"):
    settings = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
    settings |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2, "initializer_range": 0.2}
    settings |= {
        "Mixtral": {"num_local_experts": 8},
        "Qwen2Moe": {"num_experts": 8, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 8},
        "GptOss": {"num_local_experts": 8, "head_dim": 8},
        "Glm4Moe": {"n_routed_experts": 8, "moe_intermediate_size": 16, "n_group": 2, "topk_group": 1, "head_dim": 8},
    }[family]
    model_class = getattr(transformers, f"{family}ForCausalLM")
    return model_class(model_class.config_class(experts_implementation=implementation, **settings)).eval()


@pytest.mark.parametrize(
    ("family", "implementation"),
    [("Mixtral", "eager"), ("Qwen2Moe", "batched_mm"), ("GptOss", "grouped_mm"), ("Glm4Moe", "grouped_mm")],
)
def test_a_model_with_fewer_experts_loads_in_transformers(family, implementation, tmp_path):
    dense, data = build_mixture_model(family, implementation), [make_text_batch(16, 16)]
    result = secateur.prune(dense, data, max_params=0.85, structure="experts")
    assert (
        result.report.after.params == sum(map(torch.numel, result.model.parameters())) <= 0.85 * dense.num_parameters()
    )
    assert (
        2 <= result.report.removed["experts"]["after"] == len(result.model.model.layers[-1].mlp.experts.down_proj) < 8
    )
    result.save(out := tmp_path / "out")
    result.model.save_pretrained(tmp_path / "plain")
    reloaded = map(type(dense).from_pretrained, [out, tmp_path / "plain"])
    for model in *reloaded, secateur.load(out), secateur.load(out, model=dense):
        assert_same_outputs(model, result.model, data[0])


class ModuleMixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_experts, self.router = 6, nn.Linear(8, 6)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)) for _ in range(6))

    def forward(self, rows):
        scores, indices = self.router(rows).topk(2)
        outputs = torch.zeros_like(rows)
        for index in range(self.num_experts):
            routed, slots = torch.where(indices == index)
            outputs.index_add_(0, routed, self.experts[index](rows[routed]) * scores.softmax(1)[routed, slots, None])
        return outputs


def test_the_experts_that_get_no_tokens_go_first(tmp_path):
    dense, rows = nn.Sequential(ModuleMixture(), ModuleMixture()), torch.randn(64, 8)
    dense[0].router.bias.data[[0, 3]] = dense[1].router.bias.data[[1, 2]] = -100.0
    result = secateur.prune(dense, [rows], max_params=0.7, structure="experts", recover="none")
    assert result.model[1].router.weight.equal(dense[1].router.weight[[0, 3, 4, 5]])
    result.save(tmp_path)
    torch.testing.assert_close(secateur.load(tmp_path, model=dense)(rows), dense(rows))


def test_the_kept_experts_are_repaired_when_they_lose_neurons_too():
    dense = build_mixtral("grouped_mm")
    experts = dense.model.layers[0].mlp.experts
    gate_up = experts.gate_up_proj.data.view(4, 2, 64, 32)
    gate_up[:, :, 32:] = gate_up[:, :, :32]
    dense.model.embed_tokens.weight.data[:, 0] = 1
    dense.model.layers[0].self_attn.o_proj.weight.data[0] = 0
    dense.model.layers[0].mlp.gate.weight.data[0, 0] = -50  # so that no token is routed to the first expert
    saved = 3 * 32 * (64 + 3 * 32) + 32
    options = {
        "max_params": dense.num_parameters() - saved,
        "structure": ["channels", "experts"],
        "keep": "*.self_attn",
    }
    result = secateur.prune(dense, [make_text_batch(64, 16)], **options)
    assert result.model.model.layers[0].mlp.experts.down_proj.shape == (3, 32, 32)
    assert compute_relative_error(result.model, dense, make_text_batch(16)) < 0.05


def test_a_model_without_a_router_is_refused():
    with pytest.raises(secateur.ModelError, match="needs a router"):
        secateur.prune(nn.Linear(4, 4), [torch.randn(32, 4)], max_params=0.5, structure="experts")


def test_max_drop_removes_the_experts_that_it_can():
    dense, data = nn.Sequential(ModuleMixture()), [torch.randn(64, 8)]
    dense[0].router.bias.data[:3] = -100.0
    result = secateur.prune(dense, data, max_drop=1e-3, metric="relative error", val_data=data, structure="experts")
    assert result.report.removed["experts"]["after"] == 3
