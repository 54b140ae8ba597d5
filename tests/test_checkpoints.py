import copy
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import NETS, build_plain_cnn, build_residual, build_residual_blocks, make_images
from oracles import assert_same_outputs, build_masked_dense, randomize_constants
from safetensors.torch import load_file, save_file
from tiny_models import TINY, make_text_batch
from torch import nn

import secateur
from secateur.checkpoint.history import mark_pruned
from secateur.checkpoint.manifest import FORMAT
from secateur.core.models import get_state

CHECKPOINTS = Path(__file__).parent / "checkpoints"
TEMPLATES = {
    "format1": lambda: nn.Sequential(nn.Linear(2, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 2)),
    "format2": lambda: nn.Sequential(nn.Linear(2, 8), build_residual(nn.Linear(8, 8)), nn.ReLU(), nn.Linear(8, 6)),
    "format3": lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 2)),
    "format4": lambda: nn.Sequential(
        nn.Linear(2, 8), *(build_residual(nn.Linear(8, 8)) for _ in range(3)), nn.Linear(8, 2)
    ),
}


@pytest.fixture(scope="module")
def result():
    return secateur.prune(randomize_constants(build_plain_cnn()), [make_images()], max_macs=0.5)


@pytest.fixture
def checkpoint(result, tmp_path):
    result.save(tmp_path / "out")
    return tmp_path / "out"


def edit_manifest(directory, apply_edit, update_digest=True):
    """Edit the manifest. `update_digest` recomputes its digest (docs/checkpoints.md), so that later checks run."""
    manifest = json.loads((directory / "secateur.json").read_text())
    digest = manifest.pop("digest", None)
    apply_edit(manifest)
    canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    if digest:
        manifest["digest"] = hashlib.sha256(canonical.encode()).hexdigest() if update_digest else digest
    (directory / "secateur.json").write_text(json.dumps(manifest))


def test_a_new_process_gets_identical_outputs(tmp_path):
    build_model, make_batch = TINY["torchvision"]
    result, test_input = secateur.prune(randomize_constants(build_model()), [make_batch()], max_macs=0.5), make_batch()
    result.save(tmp_path / "out")
    save_file({"x": test_input, "y": result.model(test_input).detach()}, tmp_path / "io")
    script = (
        "import secateur, torch, safetensors.torch as s; io = s.load_file('io');"
        "assert torch.equal(secateur.load('out')(io['x']), io['y'])"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


def test_saving_after_fine_tuning(result, tmp_path):
    model = copy.deepcopy(result.model).train()
    model(make_images()).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    secateur.save(model, tmp_path / "out")
    assert_same_outputs(secateur.load(tmp_path / "out", model=build_plain_cnn()), model, make_images(), tolerance=0)


@pytest.mark.parametrize("name", ["unequal_split", "attention_fused_sdpa_8"])
def test_pruning_twice_records_indices_of_the_original(name, tmp_path):
    build_model, make_batch = NETS[name]
    dense = model = randomize_constants(build_model())
    for step in "first", "second":
        secateur.prune(model, [make_batch()], max_macs=0.7, search="uniform", recover="none").save(tmp_path / step)
        model = secateur.load(tmp_path / step, model=build_model())
    assert_same_outputs(model, build_masked_dense(dense, model), make_batch())


def test_dtype_round_trips(tmp_path):
    build_model, make_batch = TINY["llama"]
    result = secateur.prune(build_model().bfloat16(), [make_batch()], max_macs=0.7)
    result.save(tmp_path / "out")
    assert_same_outputs(secateur.load(tmp_path / "out"), result.model, make_batch(), tolerance=0)


@pytest.mark.parametrize("format_name", [f"format{number}" for number in range(1, FORMAT + 1)])
def test_every_released_format_still_loads(format_name, tmp_path):
    example = load_file(CHECKPOINTS / format_name / "example.safetensors")
    secateur.save(secateur.load(CHECKPOINTS / format_name, model=TEMPLATES[format_name]()), tmp_path / "again")
    for directory in CHECKPOINTS / format_name, tmp_path / "again":
        loaded = secateur.load(directory, model=TEMPLATES[format_name]())
        torch.testing.assert_close(loaded(example["input"]), example["output"])


def test_format_3_keeps_its_preprocessing(tmp_path):
    secateur.save(secateur.load(CHECKPOINTS / "format3", model=TEMPLATES["format3"]()), tmp_path / "again")
    assert json.loads((tmp_path / "again/secateur.json").read_text())["preprocessing"] == {
        "image_size": "4",
        "mean": "0.5,0.4,0.3",
        "std": "0.25",
        "max_length": None,
        "class_names": ["cat", "dog"],
    }


@pytest.mark.parametrize("time_step_limit", [(0.0, float("inf")), (0.01, 0.02)])
def test_non_finite_config_values_round_trip(tmp_path, time_step_limit):
    sizes = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "state_size": 4, "n_groups": 1, "chunk_size": 4}
    config = transformers.Mamba2Config(vocab_size=100, num_hidden_layers=1, time_step_limit=time_step_limit, **sizes)
    config.score_floor = float("-inf")
    model = transformers.Mamba2ForCausalLM(config).eval()
    mark_pruned(model)
    secateur.save(model, tmp_path / "out")
    loaded = secateur.load(tmp_path / "out")
    assert (tuple(loaded.config.time_step_limit), loaded.config.score_floor) == (time_step_limit, -torch.inf)
    input_ids = make_text_batch()["input_ids"]
    assert torch.equal(loaded(input_ids).logits, model(input_ids).logits)


def test_a_non_empty_directory_is_never_overwritten(result, checkpoint):
    before = {path: path.read_bytes() for path in checkpoint.iterdir()}
    with pytest.raises(secateur.CheckpointError, match="not an empty directory"):
        result.save(checkpoint)
    assert {path: path.read_bytes() for path in checkpoint.iterdir()} == before


def test_a_failed_write_leaves_nothing(result, tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", raise_disk_full)
    with pytest.raises(secateur.CheckpointError, match="No space left"):
        result.save(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_dense_model_has_nothing_to_save(tmp_path):
    with pytest.raises(secateur.CheckpointError, match="did not come from"):
        secateur.save(build_plain_cnn(), tmp_path / "out")


def test_the_wrong_base_model(result, checkpoint):
    with pytest.raises(secateur.CheckpointError, match="Pass a fresh dense instance"):
        secateur.load(checkpoint)
    for wrong_model in build_residual_blocks(), result.model, nn.Sequential(*build_plain_cnn(), nn.Linear(5, 5)):
        with pytest.raises(secateur.CheckpointError, match="does not fit"):
            secateur.load(checkpoint, model=wrong_model)


@pytest.mark.parametrize("name", ["secateur.json", "pruned.safetensors"])
def test_truncated_and_missing_files(checkpoint, name):
    (checkpoint / name).write_bytes((checkpoint / name).read_bytes()[:-20])
    with pytest.raises(secateur.CheckpointError, match=name):
        secateur.load(checkpoint, model=build_plain_cnn())
    (checkpoint / name).unlink()
    with pytest.raises(secateur.CheckpointError, match=name):
        secateur.load(checkpoint, model=build_plain_cnn())


@pytest.mark.parametrize(
    ("apply_edit", "message"),
    [
        (lambda m: m.update(format=99), "format 99.*Upgrade"),
        (lambda m: m["tensors"]["1.0.weight"][0]["kept"].append(500), "kept indices"),
        (lambda m: m["tensors"]["1.0.weight"][0]["kept"].pop(), "is stored as"),
        (lambda m: m["sizes"][0].update(name="forward"), "is not a size"),
        (lambda m: m["sizes"][0].update(name="__class__.__name__"), "is not a size"),
    ],
)
def test_edited_manifests(checkpoint, apply_edit, message):
    edit_manifest(checkpoint, apply_edit)
    with pytest.raises(secateur.CheckpointError, match=message):
        secateur.load(checkpoint, model=build_plain_cnn())


@pytest.mark.parametrize(
    "source",
    [
        {"library": "os", "name": "system", "options": {}},
        {"library": "transformers", "name": "pipeline", "options": {}},
        {"library": "timm", "name": "local-dir:elsewhere", "options": {}},
        {"library": "timm", "name": "resnet18", "options": {"checkpoint_path": "weights.pkl"}},
        {"library": "torchvision", "name": "resnet18", "options": {"weights": "DEFAULT"}},
        *(
            {"library": "transformers", "name": "TimmWrapperModel", "options": {"config": config}}
            for config in [
                {"model_type": "timm_wrapper", "architecture": "local-dir:elsewhere"},
                {"model_type": "timm_wrapper", "model_args": {"checkpoint_path": "weights.pkl"}},
            ]
        ),
    ],
)
def test_a_checkpoint_can_only_name_a_librarys_own_models(checkpoint, source):
    edit_manifest(checkpoint, lambda manifest: manifest.update(source=source))
    with pytest.raises(secateur.CheckpointError, match=r"damaged|has no model|not part of the format"):
        secateur.load(checkpoint)


def test_a_config_cannot_make_transformers_import_code(tmp_path):
    result = secateur.prune(TINY["bert"][0](), [make_text_batch()], max_macs=0.6, recover="none")
    result.save(tmp_path / "out")
    (tmp_path / "out/custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    class_references = {"auto_map": {"AutoConfig": "custom.Config"}, "__class__": "custom.Config"}
    edit_manifest(tmp_path / "out", lambda manifest: manifest["source"]["options"]["config"].update(class_references))
    loaded = secateur.load(tmp_path / "out")
    assert not (tmp_path / "ran").exists()
    assert not hasattr(loaded.config, "auto_map")
    assert_same_outputs(loaded, result.model, make_text_batch(), tolerance=0)


def test_one_changed_bit_in_the_weights(checkpoint):
    content = bytearray((checkpoint / "pruned.safetensors").read_bytes())
    content[-100] ^= 1
    (checkpoint / "pruned.safetensors").write_bytes(content)
    with pytest.raises(secateur.CheckpointError, match=r"pruned\.safetensors' was edited or damaged"):
        secateur.load(checkpoint, model=build_plain_cnn())


def test_a_manifest_may_be_reformatted_but_not_changed(result, checkpoint):
    manifest = json.loads((checkpoint / "secateur.json").read_text())
    (checkpoint / "secateur.json").write_text(json.dumps(manifest, indent=4, sort_keys=True))
    assert_same_outputs(secateur.load(checkpoint, model=build_plain_cnn()), result.model, make_images(), tolerance=0)
    for apply_edit in lambda m: m["sizes"][0].update(pruned=1), lambda m: m.update(format=1):
        edit_manifest(checkpoint, apply_edit, update_digest=False)
        with pytest.raises(secateur.CheckpointError, match=r"secateur\.json' was edited or damaged"):
            secateur.load(checkpoint, model=build_plain_cnn())


def test_a_huge_manifest_is_refused_unread(checkpoint):
    os.truncate(checkpoint / "secateur.json", 2**28 + 1)
    with pytest.raises(secateur.CheckpointError, match="limit of 256 MiB"):
        secateur.load(checkpoint, model=build_plain_cnn())


def _iterate_entries(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node[:2]):
        yield node, key
        if isinstance(child, dict | list):
            yield from _iterate_entries(child)


NAMES = st.sampled_from(["", "0", "1.body", "2", "__class__", "training", "config.x", "../x", "\ud800"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 70) | st.integers() | st.floats() | st.text(max_size=3) | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)


def _assert_loads_intact_or_raises(format_name, tmp_path_factory, corrupt_files):
    directory = shutil.copytree(CHECKPOINTS / format_name, tmp_path_factory.mktemp("fuzz"), dirs_exist_ok=True)
    corrupt_files(directory)
    try:
        loaded = secateur.load(directory, model=TEMPLATES[format_name]())
    except secateur.CheckpointError:
        return
    intact = secateur.load(CHECKPOINTS / format_name, model=TEMPLATES[format_name]())
    assert get_state(loaded).keys() == get_state(intact).keys()
    assert all(map(torch.equal, get_state(loaded).values(), get_state(intact).values(), strict=True))


@settings(max_examples=400)
@given(format_name=st.sampled_from(list(TEMPLATES)), position=st.integers(0, 10**4), value=VALUES, remove=st.booleans())
def test_any_edit_gives_a_clear_error_or_the_same_weights(tmp_path_factory, format_name, position, value, remove):
    def apply_edit(manifest):
        entries = list(_iterate_entries(manifest))
        node, key = entries[position % len(entries)]
        node.pop(key) if remove else node.__setitem__(key, value)

    _assert_loads_intact_or_raises(
        format_name, tmp_path_factory, lambda directory: edit_manifest(directory, apply_edit)
    )


@settings(max_examples=200)
@given(
    name=st.sampled_from(["secateur.json", "pruned.safetensors"]),
    position=st.integers(0, 10**4),
    removed=st.integers(0, 3),
    inserted=st.binary(max_size=3) | st.just(b"[" * 10**5),
)
def test_any_corruption_gives_a_clear_error_or_the_same_weights(tmp_path_factory, name, position, removed, inserted):
    def corrupt_files(directory):
        content = (directory / name).read_bytes()
        index = position % len(content)
        (directory / name).write_bytes(content[:index] + inserted + content[index + removed :])

    _assert_loads_intact_or_raises("format2", tmp_path_factory, corrupt_files)
