"""A model whose weights stay in files gives the result of one in memory."""

import json
import resource
import sys
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from cli_fixtures import run_cli  # noqa: F401
from language_models import build_decoder, make_token_batches, train_tokenizer
from safetensors.torch import load_file

import secateur
from secateur.calibration.reader import BatchReader
from secateur.core.mapped_tensors import has_mapped_weights, write_mapped
from secateur.core.streaming import StreamingTuning, WeightStreamer, stream_weights
from secateur.graph.tape_cache import TapeCache
from secateur.importance import second_order
from secateur.importance.position_weights import measure_position_weights
from secateur.recovery.layer_fits import LayerFit


@pytest.fixture
def stream_every_decoder(monkeypatch):
    monkeypatch.setattr("secateur.pipeline.source_model._MIN_STREAMED_PARAMETERS", 0)


@pytest.fixture(autouse=True)
def _weight_positions_equally(monkeypatch):
    """As the repair of a streamed language model does."""
    monkeypatch.setattr("secateur.context.measure_position_weights", lambda *_: {})


def test_position_weights_are_the_same_a_block_at_a_time(tmp_path):
    dense = build_decoder(num_hidden_layers=3)
    batches = list(BatchReader(dense).read_batches(make_token_batches(2)))
    expected = measure_position_weights(TapeCache(dense), batches, 0)
    with stream_weights(WeightStreamer(torch.device("cpu"), tmp_path, frozenset())):
        actual = measure_position_weights(TapeCache(dense), batches, 0)
    assert len(expected) == 22
    torch.testing.assert_close(actual, expected)


def assert_same_weights(actual, expected, tolerance=1e-3):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("structure", ["channels", secateur.Channels(stock_config=True)])
def test_streaming_gives_the_model_that_pruning_in_memory_gives(structure, request):
    dense, data = build_decoder(num_hidden_layers=3), make_token_batches()
    # Streaming keeps the width of the residual stream.
    expected = secateur.prune(dense, data, max_params=0.7, structure=structure, keep="model.norm")
    request.getfixturevalue("stream_every_decoder")
    actual = secateur.prune(dense, data, max_params=0.7, structure=structure)
    assert has_mapped_weights(actual.model) and not has_mapped_weights(expected.model)
    assert "streamed" in str(actual.report) and "streamed" not in str(expected.report)
    assert_same_weights(actual.model, expected.model)


@pytest.mark.parametrize("method", ["device_map", "cpu_offload"])
def test_an_offloaded_model_is_pruned_like_the_plain_one_and_still_runs(method, tmp_path):
    dense, data = build_decoder(tie_word_embeddings=True), make_token_batches()
    dense.save_pretrained(tmp_path / "dense")
    names = "model.embed_tokens", "lm_head", "model.layers.1"
    device_map = dict.fromkeys(names, "disk") | dict.fromkeys(
        ["model.layers.0", "model.norm", "model.rotary_emb"], "cpu"
    )
    options = {"device_map": device_map, "offload_folder": tmp_path / "offload"} if method == "device_map" else {}
    offloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", **options)
    if method == "cpu_offload":
        accelerate.cpu_offload(offloaded, "cpu")
    before = offloaded(**data[0]).logits  # after which accelerate has untied the placeholders
    assert offloaded.lm_head.weight.is_meta
    expected = secateur.prune(dense, data, max_params=0.7, keep="model.norm").model
    pruned = secateur.prune(offloaded, data, max_params=0.7).model
    assert pruned.lm_head.weight is pruned.model.embed_tokens.weight
    assert_same_weights(pruned, expected)
    torch.testing.assert_close(pruned(**data[0]).logits, expected(**data[0]).logits, atol=1e-2, rtol=0)
    assert offloaded.lm_head.weight.is_meta and offloaded(**data[0]).logits.equal(before)


def test_a_method_that_cannot_stream_loads_an_offloaded_model():
    dense, data = build_decoder(), make_token_batches(2)
    options = {"max_params": 0.7, "importance": secateur.Minkowski(), "search": "uniform", "recover": "none"}
    expected = secateur.prune(dense, data, **options).model
    assert_same_weights(secateur.prune(accelerate.cpu_offload(dense, "cpu"), data, **options).model, expected, 0)


@pytest.mark.usefixtures("stream_every_decoder")
def test_the_command_streams_bfloat16_shards_into_shards_that_transformers_loads(run_cli, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("secateur.checkpoint.weight_files._SHARD_BYTES", 100_000)
    build_decoder(num_hidden_layers=4).bfloat16().save_pretrained(tmp_path / "dense", max_shard_size="100KB")
    train_tokenizer().save_pretrained(tmp_path / "dense")
    (tmp_path / "text.txt").write_text("The quick fox jumps; it costs the user 2027.\n" * 100)
    flags = "--max-params", "60%", "--structure", "channels,depth", "--stock-config", "--max-length", 16
    exit_code, output = run_cli(
        "prune", tmp_path / "dense", "--data", tmp_path / "text.txt", *flags, "--out", tmp_path / "out"
    )
    assert exit_code == 0, output
    files = set(json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"].values())
    assert len(files) > 2 and files == {path.name for path in (tmp_path / "out").glob("model-*")}
    assert {tensor.dtype for name in files for tensor in load_file(tmp_path / "out" / name).values()} == {
        torch.bfloat16
    }
    assert_same_weights(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), secateur.load(tmp_path / "out"), 0
    )


@pytest.mark.usefixtures("stream_every_decoder")
@pytest.mark.parametrize(("owner", "name"), [(second_order, "eliminate_units"), (LayerFit, "update_weight")])
def test_an_interrupted_run_resumes_at_its_layer(owner, name, tmp_path, monkeypatch):
    dense, data, calls = build_decoder(num_hidden_layers=3), make_token_batches(), []
    original, options = getattr(owner, name), {"max_params": 0.6}

    def count_call(*args):
        calls.append(1)
        if len(calls) == interrupted_call:
            raise KeyboardInterrupt
        return original(*args)

    monkeypatch.setattr(owner, name, count_call)
    interrupted_call = 0
    expected = secateur.prune(dense, data, **options).model
    total, interrupted_call = len(calls), 2 * len(calls) - 1
    with pytest.raises(KeyboardInterrupt):
        secateur.prune(dense, data, workdir=tmp_path, **options)
    resumed = secateur.prune(dense, data, workdir=tmp_path, **options).model
    assert total > 5 and len(calls) - interrupted_call == 2
    assert_same_weights(resumed, expected, 0)


@pytest.mark.usefixtures("stream_every_decoder")
def test_distillation_of_a_streamed_model_matches_that_in_memory(monkeypatch):
    dense, data = build_decoder(), make_token_batches(4)
    options = {"max_params": 0.7, "epochs": 1, "training": secateur.Training(mixed_precision=False), "recover": "none"}
    streamed = secateur.prune(dense, data, **options)
    monkeypatch.setattr("secateur.pipeline.source_model._MIN_STREAMED_PARAMETERS", 10**9)
    expected = secateur.prune(dense, data, keep="model.norm", **options)
    assert streamed.report.training["history"][0]["loss"] == pytest.approx(
        expected.report.training["history"][0]["loss"]
    )
    assert_same_weights(streamed.model, expected.model)


@pytest.mark.parametrize("tuning", [StreamingTuning(), StreamingTuning(resident_bytes=1, widened_bytes=70)])
def test_slow_products_are_computed_in_float32_and_see_writes(tuning, tmp_path, monkeypatch):
    monkeypatch.setattr("secateur.core.streaming._TUNING", tuning)
    weight, rows = torch.randn(8, 16).bfloat16(), torch.randn(4, 8).bfloat16()
    mapped = write_mapped(weight.T, tmp_path)
    with stream_weights(WeightStreamer(torch.device("cpu"), tmp_path, frozenset([torch.bfloat16]))):
        first = rows @ mapped.T[:, 2:]
        mapped.mul_(2)
        second = rows @ mapped.T[:, 2:]
        with torch.inference_mode():
            third = torch.nn.functional.linear(rows[None], mapped[2:])[0]
        transposed = first @ mapped[2:]
    torch.testing.assert_close(transposed, (first.float() @ (2 * weight.T[2:].float())).bfloat16())
    assert third.equal(second)
    assert mapped.stride() == weight.T.stride() and not list(tmp_path.iterdir())
    assert first.equal((rows.float() @ weight[:, 2:].float()).bfloat16()) and second.equal(2 * first)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_streamed_weights_leave_memory_after_their_use(tmp_path, monkeypatch):
    def count_resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    monkeypatch.setattr("secateur.core.streaming._TUNING", StreamingTuning(resident_bytes=2**22))
    weights, rows = [write_mapped(torch.ones(1024, 1024), tmp_path) for _ in range(32)], torch.ones(1, 1024)
    with stream_weights(WeightStreamer(torch.device("cpu"), tmp_path, frozenset())):
        rows @ weights[0]
        before = count_resident_bytes()
        assert all((rows @ weight).eq(1024).all() for weight in weights)
        assert count_resident_bytes() - before < 8 * weights[0].nbytes


@pytest.mark.usefixtures("stream_every_decoder")
def test_a_full_disk_is_a_clear_error():
    dense, limits = build_decoder(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(secateur.CheckpointError, match=r"Cannot keep the model's weights.*workdir"):
            secateur.prune(dense, make_token_batches(2), max_params=0.7)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
