"""The report gives attention groups as a head count and a head size."""

import pytest
import transformers
from tiny_models import make_text_batch

import secateur


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(("head_count", "kv_head_count"), [(9, 3), (8, 2), (6, 6)])
def test_groups_report_the_query_head_count_and_head_size(head_count, kv_head_count, attention):
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=72,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=head_count,
        num_key_value_heads=kv_head_count,
        head_dim=16,
        attn_implementation=attention,
    )
    dense = transformers.LlamaForCausalLM(config)
    result = secateur.prune(dense, [make_text_batch()], max_macs=0.8, keep="*.mlp", recover="none")
    (group,) = result.report.groups
    kept_head_count = result.model.model.layers[0].self_attn.q_proj.out_features // 16
    assert (group.unit_channels, group.before, group.after) == (16, head_count, kept_head_count)
