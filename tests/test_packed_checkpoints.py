"""Block-sparse layers, through saving, loading and export."""

import hashlib

import onnxruntime
import pytest
import torch
from nets import Net, build_plain_cnn, make_images, make_tokens
from oracles import assert_same_outputs, randomize_constants
from safetensors.torch import load_file, save_file
from test_checkpoints import edit_manifest
from tiny_models import TINY, make_text_batch
from torch import nn

import secateur
from secateur.calibration.reader import BatchReader
from secateur.checkpoint.history import mark_pruned
from secateur.export.verified import export_model
from secateur.sparse.blocks import get_grid_shape
from secateur.sparse.layers import BlockSparse, densify, get_weight_matrix, sparsify_layer


def sparsify_layers(model, block=(4, 1)):
    """Replace every supported layer in place with a sparse one that keeps a quarter of its blocks."""
    for name, module in list(model.named_modules()):
        if (matrix := get_weight_matrix(module)) is not None:
            model.set_submodule(
                name, sparsify_layer(module, block, torch.rand(get_grid_shape(matrix.shape, block)) < 0.25)
            )
    mark_pruned(model)
    return model


@pytest.mark.parametrize("name", ["gpt2", "timm_resnet", "torchvision"])
def test_a_library_model_with_pruned_channels_and_packed_blocks_loads_without_a_template(name, tmp_path):
    build_model, make_batch = TINY[name]
    narrow = secateur.prune(
        randomize_constants(build_model()), [make_batch()], max_macs=0.7, search="uniform", recover="none"
    )
    model = sparsify_layers(narrow.model)
    secateur.save(model, tmp_path / "out")
    loaded = secateur.load(tmp_path / "out")
    assert [type(module) for module in loaded.modules()] == [type(module) for module in model.modules()]
    assert_same_outputs(loaded, model, make_batch(), tolerance=0)


def test_packed_on_disk_unless_densified(tmp_path):
    model, template = sparsify_layers(randomize_constants(build_plain_cnn())), build_plain_cnn()
    secateur.save(model, tmp_path / "packed")
    secateur.save(densify(model), tmp_path / "dense")
    small, large = ((tmp_path / name / "pruned.safetensors").stat().st_size for name in ("packed", "dense"))
    assert small < 0.4 * large
    for name in "packed", "dense":
        loaded = secateur.load(tmp_path / name, model=template)
        assert isinstance(loaded[1][0], BlockSparse) == (name == "packed")
        assert_same_outputs(loaded, model, make_images())
    assert type(template[1][0]) is nn.Conv2d


@pytest.mark.parametrize("retie", [False, True])
def test_a_bias_that_the_dense_model_ties(retie, tmp_path):
    def build_model():
        model = Net(lambda m, ids: m.head(m.embed(ids)) + m.bias, embed=nn.Embedding(50, 8), head=nn.Linear(8, 50))
        model.bias = model.head.bias
        return model

    model = sparsify_layers(build_model())
    if retie:
        model.head.bias = model.bias
    model.head.bias.data += 1
    secateur.save(model, tmp_path / "out")
    loaded = secateur.load(tmp_path / "out", model=build_model())
    assert (loaded.bias is loaded.head.bias) == retie
    assert_same_outputs(loaded, model, make_tokens(), tolerance=0)


def test_indices_are_checked_before_use(tmp_path):
    secateur.save(sparsify_layers(build_plain_cnn()), directory := tmp_path / "out")
    weights = {name: tensor.clone() for name, tensor in load_file(directory / "pruned.safetensors").items()}
    weights["1.0.columns"][-1] = 10**6
    save_file(weights, directory / "pruned.safetensors")
    digest = hashlib.sha256((directory / "pruned.safetensors").read_bytes()).hexdigest()
    edit_manifest(directory, lambda manifest: manifest["files"].update({"pruned.safetensors": digest}))
    with pytest.raises(secateur.CheckpointError, match=r"at '1\.0'.*columns must be from 0"):
        secateur.load(directory, model=build_plain_cnn())


def test_save_pretrained_refuses_packed_layers(tmp_path):
    secateur.save(model := sparsify_layers(TINY["bert"][0]()), tmp_path / "out")
    for network in model, secateur.load(tmp_path / "out"):
        with pytest.raises(secateur.CheckpointError, match=r"secateur\.save"):
            network.save_pretrained(tmp_path / "stock")


def test_onnx_takes_dense_weights_only_on_request(tmp_path):
    model, test_input = sparsify_layers(randomize_constants(build_plain_cnn())), make_images(5)
    batch = BatchReader(model).convert_batch(make_images())
    with pytest.raises(secateur.SecateurError, match="dense=True"):
        export_model(model, batch, tmp_path / "model.onnx")
    export_model(model, batch, tmp_path / "model.onnx", dense=True)
    (output,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": test_input.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), model(test_input))


def test_a_program_keeps_the_sparse_operators(tmp_path):
    model, test_input = sparsify_layers(TINY["bert"][0]()), make_text_batch(2, 7)
    export_model(model, BatchReader(model).convert_batch(make_text_batch()), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    assert "secateur.block_linear" in str(program.graph)
    torch.testing.assert_close(program.module()(**test_input)["logits"], model(**test_input).logits)
