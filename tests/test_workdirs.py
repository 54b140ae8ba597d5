"""A working directory opens in later releases, and is refused for a different run."""

import json
import shutil
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from workdir_cases import CASES, build_model, make_batches, make_exact_tensor, run_case

import secateur
from secateur.core.fingerprint import compute_fingerprint
from secateur.core.introspection import CallableDescriber
from secateur.core.schema import from_record, register_schema, to_record

FORMAT_1_WORKDIR = Path(__file__).parent / "checkpoints/work1"


def run(workdir, **more):
    data, search = make_exact_tensor(64, 6, step=1).split(16), secateur.Genetic(generations=1, population=6)
    return secateur.prune(build_model(), data, max_macs=0.5, search=search, epochs=1, workdir=workdir, **more)


@pytest.mark.parametrize(
    "stored_workdir", [FORMAT_1_WORKDIR, FORMAT_1_WORKDIR.with_name("work2")], ids=["format 1", "format 2"]
)
def test_a_stored_directory_opens_and_keeps_its_scores(stored_workdir, tmp_path):
    shutil.copytree(stored_workdir, tmp_path, dirs_exist_ok=True)
    report = run(tmp_path).report
    before, after = (
        json.loads((workdir / "journal.json").read_text())["results"] for workdir in (stored_workdir, tmp_path)
    )
    assert before
    assert before.items() <= after.items()
    assert report.after.macs <= report.before.macs / 2


def test_a_resumed_run_keeps_its_ranking(tmp_path, monkeypatch):
    first = run(tmp_path).model
    monkeypatch.setattr("secateur.context.rank_units", lambda *_: pytest.fail("ranked again"))
    torch.testing.assert_close(run(tmp_path).model.state_dict(), first.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_run_resumes_under_another_python(is_stored, tmp_path, monkeypatch):
    if is_stored:
        shutil.copytree(FORMAT_1_WORKDIR, tmp_path, dirs_exist_ok=True)
    run(tmp_path)
    before = (tmp_path / "journal.json").read_bytes()
    monkeypatch.setattr("secateur.core.identity._PYTHON", "cpython-399")
    monkeypatch.setattr("secateur.core.journal.Journal.record_results", lambda *_: pytest.fail("scored again"))
    monkeypatch.setattr("secateur.context.rank_units", lambda *_: pytest.fail("ranked again"))
    run(tmp_path)
    assert (tmp_path / "journal.json").read_bytes() == before


def test_a_directory_from_0_2_0_is_refused_for_other_data(tmp_path):
    shutil.copytree(FORMAT_1_WORKDIR, tmp_path, dirs_exist_ok=True)
    with pytest.raises(secateur.CheckpointError, match="other data"):
        run(tmp_path, forward=lambda model, x: model(-x))


def test_functions_are_identified_by_their_source_under_another_python(tmp_path, monkeypatch):
    def double_inputs(model, x):
        return model(2 * x)

    def triple_inputs(model, x):
        return model(3 * x)

    triple_inputs.__qualname__ = double_inputs.__qualname__
    first = run(tmp_path, forward=double_inputs).model
    with pytest.raises(secateur.CheckpointError, match="other data"):
        run(tmp_path, forward=triple_inputs)
    # Simulate the same source compiled to different bytecode.
    double_inputs.__code__ = double_inputs.__code__.replace(co_names=("unused",))
    with pytest.raises(secateur.CheckpointError, match="other data"):
        run(tmp_path, forward=double_inputs)
    monkeypatch.setattr("secateur.core.identity._PYTHON", "cpython-399")
    resumed = run(tmp_path, forward=double_inputs).model
    torch.testing.assert_close(resumed.state_dict(), first.state_dict(), atol=0, rtol=0)
    with pytest.raises(secateur.CheckpointError, match="other data"):
        run(tmp_path, forward=triple_inputs)


def forbid_recomputation(monkeypatch):
    for target in (
        "secateur.context.rank_units",
        "secateur.structures.blocks.measure_losses",
        "secateur.recovery.optimizer.ScheduledOptimizer.take_step",
    ):
        monkeypatch.setattr(target, lambda *_, target=target: pytest.fail(f"{target} ran again"))


@pytest.mark.parametrize("name", CASES)
def test_a_format_2_directory_gives_its_stored_result(name, tmp_path, monkeypatch, simulated_clock):
    workdir = shutil.copytree(FORMAT_1_WORKDIR.with_name("journal2") / name, tmp_path / "work")
    expected = load_file(workdir / "expected.safetensors")["outputs"]
    forbid_recomputation(monkeypatch)
    for _ in "migrated", "reopened":
        actual = run_case(name, workdir).model(make_exact_tensor(8, 6, step=7))
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)
    with pytest.raises(secateur.CheckpointError, match="other weights"):
        run_case(name, workdir, model=build_model(nn.Tanh))


def replace_last_rows(batches):
    return [*batches[:-1], (-batches[-1][0], batches[-1][1])]


def make_training(optimizer=torch.optim.Adam, lr=0.01, **loss_options):
    return secateur.Training(optimizer=partial(optimizer, lr=lr), loss=nn.CrossEntropyLoss(**loss_options), task=1.0)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"model": build_model(nn.Tanh)}, "weights"),
        ({"model": build_model(partial(nn.Threshold, 0.1, 0))}, "weights"),
        ({"val_data": replace_last_rows(CASES["training"]["val_data"])}, "data"),
        ({"training": make_training(torch.optim.SGD)}, "settings"),
        ({"training": make_training(lr=0.1)}, "settings"),
        ({"training": make_training(label_smoothing=0.1)}, "settings"),
        ({"training": make_training(weight=torch.tensor([1.0, 2, 3]))}, "settings"),
    ],
)
def test_a_changed_run_is_refused_and_an_equal_one_resumes(change, part, tmp_path, monkeypatch):
    expected = run_case("training", tmp_path).model.state_dict()
    forbid_recomputation(monkeypatch)
    with pytest.raises(secateur.CheckpointError, match=f"other {part}"):
        run_case("training", tmp_path, **change)
    actual = run_case("training", tmp_path, training=make_training()).model.state_dict()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("shuffle", [False, True])
def test_any_changed_training_row_is_refused(shuffle, tmp_path):
    inputs, labels = map(torch.cat, zip(*make_batches(128, step=1), strict=True))

    def run_on_rows(rows):
        run_case("training", tmp_path, data=DataLoader(TensorDataset(rows, labels), 16, shuffle), samples=16)

    run_on_rows(inputs)
    run_on_rows(inputs.clone())
    for index in 3, 70, 127:
        with pytest.raises(secateur.CheckpointError, match="other data"):
            run_on_rows(inputs.index_fill(0, torch.tensor(index), 1))


def test_a_change_that_only_forward_shows_is_refused(tmp_path):
    run_case("auto", tmp_path, model=build_model(partial(nn.LeakyReLU, 0.01)))
    with pytest.raises(secateur.CheckpointError, match="other model code"):
        run_case("auto", tmp_path, model=build_model(partial(nn.LeakyReLU, 0.3)))


def test_a_changed_dropout_rate_is_refused_in_train_mode(tmp_path):
    training = secateur.Training(train_mode=True)
    run_case("training", tmp_path, model=build_model(partial(nn.Dropout, 0.1)), training=training)
    with pytest.raises(secateur.CheckpointError, match="other weights"):
        run_case("training", tmp_path, model=build_model(partial(nn.Dropout, 0.5)), training=training)


class ScaledLoss:
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale

    def __call__(self, outputs, labels):
        return self.scale * functional.cross_entropy(outputs, labels)


def define_function(source, **global_values):
    exec(source, global_values := global_values | {"__name__": "user_script"})
    return global_values["loss"]


@pytest.mark.parametrize(
    "make_callable",
    [
        lambda value: lambda outputs, scale=value: scale * outputs,
        lambda value: lambda outputs, *, scale=value: scale * outputs,
        lambda value: lambda outputs: value * outputs,
        lambda value: partial(functional.cross_entropy, label_smoothing=value),
        lambda value: torch.no_grad()(lambda outputs: value * outputs),
        lambda value: define_function("loss = lambda outputs: scale * outputs", scale=value),
        lambda value: define_function("loss = lambda x: flags.scale * x", flags=Namespace(scale=value)),
        lambda value: define_function(f"def helper(): return {value}\ndef loss(x): return helper() * x"),
        lambda value: define_function(f"loss = lambda x: [(lambda: x * w)() for w in (1, {value})]"),
        lambda value: ScaledLoss(value).__call__,
        ScaledLoss,
    ],
)
def test_a_callable_is_identified_by_the_values_that_it_binds(make_callable):
    first, repeated, other = (compute_fingerprint(make_callable(v), CallableDescriber(False)) for v in (0.1, 0.1, 0.2))
    assert first == repeated != other


def test_a_log_that_a_callable_appends_to_is_not_part_of_its_identity():
    losses = []

    def log_loss(value):
        losses.append(value)

    before = compute_fingerprint(log_loss, CallableDescriber(False))
    log_loss(1.0)
    assert compute_fingerprint(log_loss, CallableDescriber(False)) == before


def test_a_schema_supports_renamed_and_added_fields():
    @register_schema("Options", "size")
    @dataclass
    class Old:
        size: int

    @register_schema("Options", "size", size="row_count")
    @dataclass
    class New:
        row_count: int
        added: int = 0

    assert compute_fingerprint(Old(3)) == compute_fingerprint(New(3)) != compute_fingerprint(New(3, added=1))
    assert from_record(New, to_record(Old(3))) == New(3)
