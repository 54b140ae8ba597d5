"""Fused attention."""

from secateur.graph.op_context import Axes, OpContext
from secateur.graph.rules.registry import register_families


@register_families("scaled_dot_product_attention")
def propagate_attention(ctx: OpContext) -> list[Axes]:
    labels = ctx.labels
    query, key, value = ctx.get_axes("query"), ctx.get_axes("key"), ctx.get_axes("value")
    head_dim, keys = labels.unify_axes(query[-1], key[-1]), labels.unify_axes(key[-2], value[-2])
    ctx.pin_axes(keys)
    if ctx["is_causal"]:
        ctx.pin_axes(query[-2])
    if ctx["scale"] is None:
        ctx.pin_axes(head_dim, reason="the attention's scale depends on it")
    if len(query) > 2 and len(key) > 2:
        kv_heads = labels.unify_axes(key[-3], *value[-3:-2])
        ctx.name_axis(query[-3], "num_heads", "n_heads", "n_head", "num_attention_heads")
        ctx.name_axis(kv_heads, "num_key_value_heads", "num_kv_heads", "n_kv_heads")
        labels.preferred += [query[-3], kv_heads]
        ctx.heads.append((query[-3], len(head_dim)))
        if len(kv_heads) < len(query[-3]) and (ctx["enable_gqa"] or len(kv_heads) == 1):
            kv_factor, repeats = labels.unflatten_axis(query[-3], [len(kv_heads), len(query[-3]) // len(kv_heads)])
            labels.unify_axes(kv_factor, kv_heads)
            labels.preferred.append(repeats)
            ctx.name_axis(repeats, "num_key_value_groups")
            key[-3] = value[-3] = query[-3]
    mask = ctx.get_axes("attn_mask") if ctx["attn_mask"] else []
    ctx.pin_axes(*mask[-1:])
    batch = [
        labels.unify_axes(*(axes[dim] for axes in (query, key, value, mask) if len(axes) >= -dim))
        for dim in range(-len(ctx.shape), -2)
    ]
    queries = labels.unify_axes(query[-2], *mask[-2:-1])
    ctx.macs += [[*batch, queries, keys, head_dim], [*batch, queries, keys, value[-1]]]
    ctx.add_reductions(ctx["query"], [-1])
    return [[*batch, queries, value[-1]]]
