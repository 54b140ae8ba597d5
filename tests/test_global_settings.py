"""PyTorch's global settings neither break a run nor are changed by it, and timing runs under them."""

import json
import sys
from contextlib import contextmanager
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch
import transformers
from nets import Net, build_plain_cnn, make_images
from oracles import count_macs, randomize_constants
from tiny_models import make_text_batch
from torch import nn

import secateur
from secateur.calibration.reader import BatchReader
from secateur.core.settings import get_kernel_settings
from secateur.export.decoding import prepare_decoding_step
from secateur.export.timing import measure_interleaved
from secateur.pipeline.isolation import isolate_global_state
from secateur.targets.latency_table import LatencyTable
from secateur.targets.registry import TARGETS

CPU = torch.device("cpu")
cudnn = torch.backends.cudnn


@pytest.fixture(autouse=True)
def _restore_settings():
    precisions = torch.backends._get_fp32_precision_state()
    yield
    torch.backends._set_fp32_precision_state(precisions)
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    cudnn.benchmark = False


@contextmanager
def assert_settings_unchanged():
    def read_settings():
        defaults = torch.get_default_dtype(), torch.get_default_device()
        return defaults, cudnn.benchmark, cudnn.deterministic, torch.backends._get_fp32_precision_state()

    expected = read_settings()
    yield
    assert read_settings() == expected


def run_entry_points(model, inputs, directory):
    """Checks each entry point's result, and returns the pruned model."""
    with assert_settings_unchanged():
        assert secateur.inspect(model, [inputs]).groups
        result = secateur.sweep(model, [inputs], max_macs=[0.5])[0]
        secateur.prune(model, [inputs], max_macs=0.5, epochs=1).save(directory / "trained")
        result.save(directory / "checkpoint")
        loaded = secateur.load(directory / "checkpoint", model=model)
        for suffix in "onnx", "pt2":
            result.export(directory / f"model.{suffix}")
    assert count_macs(result.model, inputs) <= 0.5 * count_macs(model, inputs)
    torch.testing.assert_close(loaded(inputs), result.model(inputs))
    return result.model


def build_mlp():
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4)).eval()


@pytest.mark.parametrize(("backend", "precision"), [("backends", "ieee"), ("backends.cuda.matmul", "tf32")])
def test_fp32_precision_may_be_set(backend, precision, tmp_path):
    attrgetter(backend)(torch).fp32_precision = precision
    run_entry_points(build_mlp(), torch.randn(64, 8), tmp_path)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_default_dtype_does_not_change_the_result(dtype, tmp_path):
    model, inputs = build_mlp().to(dtype), torch.randn(64, 8).to(dtype)
    expected = secateur.prune(model, [inputs], max_macs=0.5).model
    torch.set_default_dtype(dtype)
    pruned = run_entry_points(model, inputs, tmp_path)
    torch.testing.assert_close(pruned.state_dict(), expected.state_dict())


def test_the_default_device_does_not_change_the_result(tmp_path):
    model, inputs = randomize_constants(build_plain_cnn()), make_images(64)
    expected = secateur.prune(model, [inputs], max_macs=0.5).model
    torch.set_default_device("meta")  # like a GPU, it cannot be mixed with CPU tensors
    pruned = run_entry_points(model, inputs, tmp_path)
    torch.testing.assert_close(pruned.state_dict(), expected.state_dict())


def test_the_callers_code_runs_under_the_callers_default_dtype():
    torch.set_default_dtype(torch.float64)
    observed_dtypes = set()

    def generate_batches():
        for _ in range(2):
            observed_dtypes.add(torch.get_default_dtype())
            yield torch.randn(32, 8), torch.randn(32, 4)

    def compute_loss(outputs, labels):
        observed_dtypes.add(torch.get_default_dtype())
        return (outputs - labels).square().mean()

    model = Net(lambda m, x: m.body(x @ torch.eye(8)), body=build_mlp())
    result = secateur.prune(
        model, generate_batches(), max_params=0.5, metric=compute_loss, test_data=generate_batches()
    )
    assert result.model(torch.randn(2, 8)).dtype == torch.float64
    assert observed_dtypes == {torch.float64}


def test_timing_runs_under_the_callers_cudnn_settings():
    def read_flags():
        return cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32

    cudnn.benchmark, cudnn.allow_tf32 = True, False
    timed_flags = set()
    with isolate_global_state():
        measure_interleaved([lambda: timed_flags.add(read_flags())], CPU, 0, 1)
        assert read_flags() == (False, True, False)
    assert timed_flags == {(True, False, False)}


def test_timing_synchronizes_the_models_device(monkeypatch):
    events, device = [], torch.device("cuda:1")
    monkeypatch.setattr(torch.accelerator, "synchronize", events.append)
    measure_interleaved([lambda: events.append("call")], device, 0, 1)
    assert events[:3] == [device, "call", device] and events[-1] == device


def test_latencies_are_cached_by_kernel_settings(monkeypatch, tmp_path):
    def look_up_latency(measured_ms):
        with isolate_global_state():
            return (
                TARGETS["torch"]
                .open_latency_table(torch.device("cuda"), torch.float32)
                .get_or_measure_latencies(["layer"], 1, lambda: [measured_ms])[0]
            )

    monkeypatch.setenv("SECATEUR_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    assert look_up_latency(1) == 1
    cudnn.benchmark = True
    assert look_up_latency(2) == 2
    cudnn.benchmark = False
    assert look_up_latency(3) == 1
    torch.backends.fp32_precision = "ieee"
    assert look_up_latency(4) == 4


def test_a_cache_of_0_5_0_is_stale_and_still_opens_as_a_table(monkeypatch, tmp_path):
    machine = {"device": "cuda", "processor": "GPU", "dtype": "float32", "threads": 1, "runtime": "torch"}
    content = {"format": 1, "machine": machine | {"version": "2.16.0"}, "entries": {"layer": [1.5]}}
    (path := tmp_path / "latency-2bff0ffcad4c0fc5.json").write_text(json.dumps(content))
    monkeypatch.setenv("SECATEUR_CACHE", str(tmp_path))
    table = LatencyTable.from_file(path)
    assert table.entries == {"layer": [1.5]}
    assert LatencyTable.from_cache(table.machine, get_kernel_settings("cpu")).entries == {}


def test_onnxruntime_may_come_from_another_distribution(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", SimpleNamespace(__name__="onnxruntime", __version__="1.32.7"))
    assert TARGETS["onnxruntime"].open_latency_table(CPU, torch.float32).machine.version == "1.32.7"


@pytest.mark.parametrize("length", [3, 4, 12])
def test_decoding_repeats_beyond_a_sliding_window(length):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MistralConfig(vocab_size=100, num_hidden_layers=1, sliding_window=4, **sizes)
    model, batch, logits = transformers.MistralForCausalLM(config).eval(), make_text_batch(2, length), []
    expected = model(**batch).logits[:, -1:]
    step = prepare_decoding_step(model, BatchReader(model).convert_batch(batch))
    model.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output))
    step(), step()
    torch.testing.assert_close(logits, [expected, expected])
