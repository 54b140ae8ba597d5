"""Every feature once on a GPU."""

import pytest
import torch
from language_models import build_decoder, make_token_batches
from nets import NETS, build_residual_blocks, make_images
from oracles import assert_same_outputs, compute_relative_error, count_macs, randomize_constants
from tiny_models import TINY, make_text_batch
from torch import nn

import secateur

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", ["residual_blocks", "attention_fused_sdpa_8", "lstm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_run_is_repeatable_and_returns_the_model_on_its_original_device(name, dtype):
    build_model, make_batch = NETS[name]
    dense, data = randomize_constants(build_model()).to(dtype), [make_batch(64)]
    first, second = (secateur.prune(dense, data, max_macs=0.6, device="cuda").model for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    assert next(first.parameters()).device.type == "cpu"


@pytest.mark.parametrize("name", [*NETS, *TINY])
def test_a_model_pruned_on_the_gpu_meets_its_budget_on_the_cpu(name):
    build_model, make_batch = (NETS | TINY)[name]
    dense, data = build_model().eval(), [make_batch() for _ in range(4)]
    on_cpu = secateur.inspect(dense, data)
    budget = max(0.75, 1.05 * on_cpu.floor.macs / on_cpu.dense.macs)
    pruned = secateur.prune(dense, data, max_macs=min(budget, 1.0), device="cuda").model
    assert secateur.inspect(pruned, data).dense.macs <= budget * on_cpu.dense.macs


@pytest.mark.parametrize(
    "method",
    [
        {"search": "uniform", "recover": "bn"},
        {"search": "threshold"},
        {"search": secateur.Genetic(generations=2)},
        {"search": secateur.Curve(max_epochs=2), "epochs": 2},
        {"importance": secateur.Minkowski(metric="taylor")},
        {"epochs": 2},
    ],
    ids=str,
)
def test_each_method_runs_and_its_result_saves(method, tmp_path):
    dense, data = (
        randomize_constants(build_residual_blocks()),
        [(make_images(32), torch.randint(2, (32,))) for _ in range(8)],
    )
    result = secateur.prune(dense, data, max_macs=0.5, device="cuda", test_data=data, **method)
    assert count_macs(result.model, data[0][0]) <= 0.5 * count_macs(dense, data[0][0])
    result.save(tmp_path / "out")
    assert_same_outputs(secateur.load(tmp_path / "out", model=build_residual_blocks()), result.model, make_images())


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("name", ["lstm", "gru_final_state", "packed_lstm"])
def test_recurrent_weights_raise_no_warning(name, capfd):
    build_model, make_batch = NETS[name]
    pruned = secateur.prune(build_model().cuda(), [make_batch(32)], max_macs=0.6, epochs=1, progress=False).model
    pruned(make_batch().cuda())
    assert "RNN module weights" not in capfd.readouterr().err


def test_a_sweep_and_a_budget_on_accuracy():
    dense, data = TINY["llama"][0]().cuda(), [make_text_batch() for _ in range(8)]
    wide, narrow = (result.model.cpu() for result in secateur.sweep(dense, data, max_macs=[0.9, 0.4]))
    report = secateur.prune(dense, data, max_drop=0.1, metric="perplexity", val_data=data).report
    assert report.after.macs < report.before.macs
    assert compute_relative_error(wide, dense.cpu(), data[0]) < compute_relative_error(narrow, dense, data[0])


@pytest.mark.parametrize("structure", ["channels", "blocks", "mixed"])
def test_a_speed_budget_in_half_precision(structure, tmp_path):
    def build_model():
        layers = nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 4096)
        return nn.Sequential(*layers).to("cuda", torch.bfloat16)

    x = torch.randn(8192, 4096, device="cuda", dtype=torch.bfloat16)
    result = secateur.prune(build_model(), [x], min_speedup=1.3, structure=structure)
    assert result.report.speed["speedup"] >= 1.3
    result.save(tmp_path / "out")
    torch.testing.assert_close(secateur.load(tmp_path / "out", model=build_model()).cuda()(x), result.model(x))


@pytest.mark.parametrize("file", ["model.onnx", "model.pt2"])
def test_a_model_on_the_gpu_exports(file, tmp_path):
    secateur.prune(TINY["bert"][0]().cuda(), [make_text_batch()], max_macs=0.7).export(tmp_path / file)
    assert (tmp_path / file).stat().st_size


@pytest.mark.parametrize("structure", ["channels", ["depth", secateur.Channels(stock_config=True)]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_streamed_model_is_pruned_and_trained_as_on_the_cpu(structure, dtype, monkeypatch):
    monkeypatch.setattr("secateur.pipeline.source_model._MIN_STREAMED_PARAMETERS", 0)
    dense, data = build_decoder(num_hidden_layers=3).to(dtype), make_token_batches(16)
    options = {"max_params": 0.7, "structure": structure, "epochs": 1}
    on_gpu, on_cpu = (secateur.prune(dense, data, device=device, **options) for device in ("cuda", "cpu"))
    assert {parameter.device.type for parameter in on_gpu.model.parameters()} == {"cpu"}
    assert on_gpu.report.agreement["kl_divergence"] == pytest.approx(on_cpu.report.agreement["kl_divergence"], rel=0.2)
