"""Chunking and memory limits do not change the result."""

import pytest
import torch
from language_models import build_decoder, make_token_batches
from oracles import compute_relative_error
from tiny_models import TINY
from torch import nn

import secateur
from secateur.calibration.reader import BatchReader
from secateur.core import statistics
from secateur.graph import layerwise, verify
from secateur.graph.tape_cache import TapeCache


@pytest.mark.parametrize("name", ["llama", "timm_resnet"])
def test_chunked_computation_gives_the_same_model(name, monkeypatch):
    build_model, make_batch = TINY[name]
    dense, data, test_batch = build_model(), [make_batch() for _ in range(16)], make_batch()

    def compute_outputs():
        model = secateur.prune(dense, data, max_macs=0.5).model
        return model(**test_batch).logits if name == "llama" else model(test_batch)

    expected = compute_outputs()
    monkeypatch.setattr(statistics, "_STRIP_ELEMENTS", 1000)
    monkeypatch.setattr(verify, "_COMPARED_AT_ONCE", 1000)
    torch.testing.assert_close(compute_outputs(), expected, atol=1e-3, rtol=1e-3)


def test_a_wide_output_layer_is_not_retained_for_every_batch(monkeypatch):
    dense = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4096))
    data, retained_bytes = list(torch.randn(16, 16, 8)), []
    expected = secateur.prune(dense, data, max_macs=0.5).model.state_dict()
    compute_output = layerwise.PausedReplay.compute_output

    def record_retained_bytes(paused, batches):
        output = compute_output(paused, batches)
        retained_bytes.append(sum(t.nbytes for value, t in paused.replay.environment.items() if value.from_input))
        return output

    monkeypatch.setattr(layerwise.PausedReplay, "compute_output", record_retained_bytes)
    monkeypatch.setattr(layerwise, "MEMORY_ALLOWANCE", 2**20)  # the outputs are four times that
    torch.testing.assert_close(secateur.prune(dense, data, max_macs=0.5).model.state_dict(), expected)
    assert 0 < sum(retained_bytes) < 2**20


def test_a_batch_that_exceeds_the_memory_limit_at_some_layers_still_runs_only_once(monkeypatch):
    blocks = [nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 8)) for _ in range(6)]
    tapes, started = TapeCache(nn.Sequential(*blocks, nn.Linear(8, 2))), []
    batches = [BatchReader(tapes.model).convert_batch(rows) for rows in torch.randn(16, 16, 8)]
    start = tapes.start_replay
    monkeypatch.setattr(tapes, "start_replay", lambda batch: started.append(batch) or start(batch))
    monkeypatch.setattr(layerwise, "MEMORY_ALLOWANCE", 4 * 16 * 256 * 4)  # four batches at their widest
    runner = layerwise.LayerwiseRunner([tapes], batches)
    assert [len(runner.advance_to_layer(key, 256)) for key in tapes[batches[0]][1]] == [4] * 12 + [16]
    assert started == batches


def test_a_layer_too_wide_for_one_gram_matrix_is_ranked_and_refitted_in_chunks(monkeypatch):
    for module in "graph.layers", "recovery.layer_fits":
        monkeypatch.setattr(f"secateur.{module}.MAX_WIDTH", 24)
    dense, rows = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)), torch.randn(4096, 16)
    dense[0].weight.data[1::2], dense[0].bias.data[1::2] = dense[0].weight.data[::2], dense[0].bias.data[::2]
    widths, compute_gram = [], statistics.Moments.compute_gram
    monkeypatch.setattr(statistics.Moments, "compute_gram", lambda m, c: widths.append(m.width) or compute_gram(m, c))
    unrepaired, repaired = (
        compute_relative_error(
            secateur.prune(dense, [rows], max_macs=0.5, samples=4096, recover=method).model, dense, rows
        )
        for method in ("none", "repair")
    )
    assert 0 < max(widths) <= 24 and repaired < 0.3 * unrepaired


def test_token_batches_share_a_tape_unless_the_model_read_what_differs():
    tapes, mask = TapeCache(build_decoder()), torch.ones(4, 24, dtype=torch.long)
    padded = mask.clone()
    padded[0, -2:] = 0
    pairs = zip(make_token_batches(3), [mask, mask, padded], strict=True)
    batches = [BatchReader(tapes.model).convert_batch(batch | {"attention_mask": item}) for batch, item in pairs]
    assert tapes[batches[0]] is tapes[batches[1]] is not tapes[batches[2]]
    for batch in batches:
        torch.testing.assert_close(tapes.start_replay(batch).run_to_end()[0][1], batch.run_model(tapes.model).logits)


@pytest.mark.parametrize("family", ["Llama", "Gemma"])
def test_a_tied_output_layer_is_refitted_through_the_gains_before_it(family, monkeypatch):
    dense, data = build_decoder(family, tie_word_embeddings=True), make_token_batches(16)
    options = {"max_params": 0.4, "search": "uniform"}
    refitted = secateur.prune(dense, data, **options)
    monkeypatch.setattr("secateur.recovery.repair.find_input_gains", lambda *_: [])
    unfitted = secateur.prune(dense, data, **options)
    assert refitted.model.lm_head.weight is refitted.model.model.embed_tokens.weight
    assert refitted.model.lm_head.weight.equal(unfitted.model.lm_head.weight)
    assert refitted.report.agreement["kl_divergence"] < 0.98 * unfitted.report.agreement["kl_divergence"]
