"""Models of token sequences."""

import torch
from torch import nn
from torch.nn import functional as F

from nets.parts import NETS, Net, build_residual, make_tokens, register_net


class Attention(nn.Module):
    """The head count equals the head size, so that the value does not identify the attribute to patch."""

    def __init__(self, layout="separate", kernel="sdpa", kv_heads=8, width=64):
        super().__init__()
        self.layout, self.kernel = layout, kernel
        self.depth, self.count, self.kv_count, self.layer_index = 8, 8, kv_heads, 8
        if layout == "separate":
            self.q, self.k, self.v = (nn.Linear(width, 8 * n) for n in (8, kv_heads, kv_heads))
        else:
            self.qkv = nn.Linear(width, 192)
        self.q_norm, self.k_norm = nn.RMSNorm(8), nn.RMSNorm(8)
        self.positions = nn.Parameter(torch.randn(63, 8))
        self.out = nn.Linear(64, width)

    def project_qkv(self, x, memory):
        b, t, _ = x.shape
        if self.layout == "separate":
            keys, values = (f(memory).view(b, -1, self.kv_count, self.depth) for f in (self.k, self.v))
            return self.q(x).view(b, t, self.count, self.depth), keys, values
        if self.layout == "fused":
            return self.qkv(x).view(b, t, 3, self.count, self.depth).unbind(2)
        if self.layout == "interleaved":
            return self.qkv(x).view(b, t, self.count, 3 * self.depth).chunk(3, -1)
        return (part.unflatten(-1, (self.count, -1)) for part in self.qkv(x).chunk(3, -1))

    def apply_rotary(self, x):
        angles = torch.arange(x.shape[2])[:, None] * torch.linspace(1, 0.01, 4).repeat(2)
        angles = angles.to(x)
        half = x.shape[-1] // 2
        return x * angles.cos() + torch.cat([-x[..., half:], x[..., :half]], -1) * angles.sin()

    def forward(self, x, memory=None):
        q, k, v = (part.transpose(1, 2) for part in self.project_qkv(x, x if memory is None else memory))
        q, k = self.apply_rotary(self.q_norm(q)), self.apply_rotary(self.k_norm(k))
        bias = self.positions[torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2]) + 31].permute(2, 0, 1)
        if self.kernel == "sdpa":
            attended = F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)
        else:
            k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
            if self.kernel == "matmul":
                attended = (q @ k.mT * self.depth**-0.5 + bias).softmax(-1) @ v
            else:
                attended = torch.einsum(
                    "bhqk,bhkd->bhqd", (torch.einsum("bhqd,bhkd->bhqk", q, k) + bias).softmax(-1), v
                )
        return self.out(attended.transpose(1, 2).flatten(2))


def build_gated_mlp(width=64):
    def forward(m, x):
        gate, value = m.up(x).chunk(2, -1)
        return m.down(F.silu(gate) * value)

    return Net(forward, up=nn.Linear(width, 128), down=nn.Linear(64, width))


def build_transformer(*branches, norm=nn.LayerNorm):
    blocks = [build_residual(nn.Sequential(norm(64), branch)) for branch in branches]
    return nn.Sequential(nn.Embedding(50, 64), *blocks, norm(64), nn.Linear(64, 5))


for _layout, _kernel, _kv in [
    *[(layout, "sdpa", 8) for layout in ("separate", "fused", "interleaved", "chunked")],
    *[("separate", kernel, kv) for kernel in ("sdpa", "matmul", "einsum") for kv in (8, 4, 2, 1)],
]:
    NETS[f"attention_{_layout}_{_kernel}_{_kv}"] = (
        (lambda a=(_layout, _kernel, _kv): build_transformer(Attention(*a))),
        make_tokens,
    )


@register_net(make_tokens)
def build_gated_mlp_with_rms_norm():
    return build_transformer(build_gated_mlp(), build_gated_mlp(), norm=nn.RMSNorm)


@register_net(make_tokens)
def build_cross_attention():
    def forward(m, ids):
        return m.head(m.attend(m.embed(ids), m.memory(ids[:, :5])))

    return Net(
        forward, embed=nn.Embedding(50, 64), memory=nn.Embedding(50, 64), attend=Attention(), head=nn.Linear(64, 5)
    )


@register_net(make_tokens)
def build_window_attention():
    def forward(m, x):
        b, t, c = x.shape
        return m.attend(x.roll(1, 1).reshape(b * t // 4, 4, c)).view(b, t, c).roll(-1, 1)

    return build_transformer(Net(forward, attend=Attention("fused", "matmul")))


@register_net(make_tokens)
def build_derived_head_size():
    def forward(m, x):
        b, t, c = x.shape
        q, k, v = (p.view(b, t, m.n, c // m.n).transpose(1, 2) for p in m.qkv(x).split(m.width, 2))
        return m.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(b, t, c))

    return build_transformer(Net(forward, n=4, width=64, qkv=nn.Linear(64, 192), out=nn.Linear(64, 64)))


@register_net(make_tokens)
def build_multihead_attention():
    return build_transformer(
        Net(lambda m, x: m.attend(x, x, x)[0], attend=nn.MultiheadAttention(64, 8, batch_first=True))
    )


@register_net(make_tokens)
def build_torch_transformer():
    def forward(m, ids):
        return m.head(m.body(m.embed(ids), m.embed(ids[:, :4])))

    body = nn.Transformer(32, 4, 1, 1, 64, batch_first=True)
    return Net(forward, embed=nn.Embedding(50, 32), body=body, head=nn.Linear(32, 5))


@register_net(make_tokens)
def build_tied_embedding():
    model = build_transformer(build_gated_mlp())
    model[-1] = nn.Linear(64, 50, bias=False)
    model[-1].weight = model[0].weight
    return model


@register_net(make_tokens)
def build_bare_parameters():
    def forward(m, ids):
        x = (
            torch.cat([F.dropout(m.token.expand(len(ids), -1, -1), 0.1, m.training), m.embed(ids)], 1)
            + m.table[:, : ids.shape[1] + 1]
        )
        x = x + m.scale * torch.einsum("btf,fc->btc", (x @ m.up).relu(), m.down)
        return m.head(x[:, 0] + x.mean(1))

    shapes = {"token": (1, 1, 64), "table": (1, 32, 64), "scale": (64,), "up": (64, 96), "down": (96, 64)}
    parameters = {name: nn.Parameter(torch.randn(shape) / 4) for name, shape in shapes.items()}
    return Net(forward, embed=nn.Embedding(50, 64), head=nn.Linear(64, 5), **parameters)


def _build_recurrent(layer, width, forward=lambda m, ids: m.head(m.rnn(m.embed(ids))[0])):
    return Net(forward, embed=nn.Embedding(50, 32), rnn=layer, head=nn.Linear(width, 5))


@register_net(make_tokens)
def build_lstm():
    return _build_recurrent(nn.LSTM(32, 48, 2, bidirectional=True, batch_first=True), 96)


@register_net(make_tokens)
def build_lstm_with_projection():
    return _build_recurrent(nn.LSTM(32, 48, 2, proj_size=24, batch_first=True), 24)


@register_net(make_tokens)
def build_gru_final_state():
    def forward(m, ids):
        state = m.rnn(m.embed(ids).transpose(0, 1))[1]
        return m.head(torch.cat([state[-2], state[-1]], 1))

    return _build_recurrent(nn.GRU(32, 32, 2, bidirectional=True), 64, forward)


@register_net(make_tokens)
def build_lstm_final_state():
    def forward(m, ids):
        return m.head(m.rnn(m.embed(ids))[1][0][-1])

    return _build_recurrent(nn.LSTM(32, 48, batch_first=True), 48, forward)


@register_net(make_tokens)
def build_packed_lstm():
    def forward(m, ids):
        lengths = (ids[:, 0] % ids.shape[1] + 1).cpu()
        packed = nn.utils.rnn.pack_padded_sequence(m.embed(ids), lengths, batch_first=True, enforce_sorted=False)
        return m.head(nn.utils.rnn.pad_packed_sequence(m.rnn(packed)[0], batch_first=True)[0].sum(1))

    return _build_recurrent(nn.LSTM(32, 48, batch_first=True), 48, forward)


@register_net(make_tokens)
def build_lstm_cell():
    def forward(m, ids):
        state = None
        for step in m.embed(ids).unbind(1):
            state = m.rnn(step, state)
        return m.head(state[0])

    return _build_recurrent(nn.LSTMCell(32, 48), 48, forward)
