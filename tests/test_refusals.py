"""Bad input gets a SecateurError that names the cause."""

import pytest
import torch
from nets import Net, build_plain_cnn, make_images
from torch import nn

import secateur


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_macs": None}, "No budget"),
        *[({"max_macs": value}, "out of range") for value in (0, -0.5, float("nan"), float("inf"), "half", True)],
        ({"max_params": 1}, "max_params=1 is ambiguous"),
        ({"max_macs": 1e-4}, r"the floor is [\d,]+ MACs.*Most of what remains is in '0.0'"),
        ({"max_params": 0.5, "keep": "*"}, "100.00% of the model's.*named by `keep`"),
        ({"keep": ["0", "nowhere"]}, "'nowhere' matches no module"),
        ({"keep": [nn.ReLU()]}, "names of modules"),
        ({"search": "best"}, "search='best' is not one of"),
        ({"recover": "train"}, "recover='train' is not one of"),
        ({"structure": "rows"}, "structure='rows'"),
        ({"samples": 0}, "samples=0"),
        ({"seed": 0.5}, "seed=0.5"),
        ({"device": "abacus"}, "device='abacus'"),
        ({"data": []}, "`data` is empty"),
        ({"data": [make_images(0)]}, "`data` is empty"),
        ({"data": make_images()}, "Put a single batch in a list"),
        ({"data": None}, "`data` is required"),
        ({"data": 7}, "iterable of batches"),
        ({"data": ["a sentence"]}, "not str"),
        ({"data": [(make_images(), 1, 2)]}, "3 items"),
        ({"data": [torch.randn(4, 5, 8, 8)]}, r"rejects a batch.*\(4, 5, 8, 8\)"),
        ({"data": [make_images(), torch.randn(4, 5, 8, 8), make_images()]}, "rejects a batch"),
        ({"data": [{"pixels": make_images()}]}, "rejects a batch.*pixels"),
        ({"data": [make_images(), make_images() * torch.nan]}, "Batch 1 of `data` contains NaN"),
        ({"data": [make_images() - torch.inf]}, "infinity"),
        ({"test_data": []}, "`test_data` is empty"),
        ({"test_data": [(make_images(), torch.full((16,), 5))]}, "label 5 is not one of the model's 5 classes"),
        ({"test_data": [(make_images(), torch.zeros(3).long())]}, "Labels of shape"),
    ],
)
def test_bad_arguments_are_refused_before_ranking(arguments, message, monkeypatch):
    monkeypatch.setattr("secateur.importance.second_order.BackwardPass", None)
    with pytest.raises(secateur.SecateurError, match=message):
        secateur.prune(build_plain_cnn(), **{"data": [make_images()], "max_macs": 0.5} | arguments)


def build_model_with_nan():
    model = build_plain_cnn()
    model[1][0].weight.data[3, 2] = torch.nan
    return model


def build_model_with_adapter():
    return nn.Sequential(
        *build_plain_cnn(), Net(lambda m, x: x + m.lora_B(m.lora_A(x)), lora_A=nn.Linear(5, 2), lora_B=nn.Linear(2, 5))
    )


def build_quantized_model():
    model = build_plain_cnn()
    model[3][2].weight = nn.Parameter(torch.zeros(5, 32, dtype=torch.int8), requires_grad=False)
    return model


def build_branching_model():
    def forward(m, x):
        hidden = m.first(x)
        if hidden.sum() > 0:
            return m.second(hidden)
        return hidden

    return Net(forward, first=nn.Conv2d(3, 8, 1), second=nn.Conv2d(8, 8, 1))


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (build_model_with_nan, "'1.0.weight' contains NaN"),
        (build_model_with_adapter, "merge_and_unload"),
        (build_quantized_model, "quantise the result"),
        (lambda: build_plain_cnn().to("meta"), "meta device"),
        (lambda: nn.LazyConv2d(8, 1), "Run the model once"),
        (nn.ReLU, "no parameters"),
        (lambda: build_plain_cnn().state_dict(), "must be a torch.nn.Module"),
        (build_branching_model, rf"test_refusals.py:{build_branching_model.__code__.co_firstlineno + 3}.*torch.where"),
        (
            lambda: Net(lambda m, x: torch.tensor(m.body(x).tolist()), body=build_plain_cnn()),
            "out of PyTorch at test_refusals",
        ),
        (lambda: Net(lambda m, x: (m.body(x) - 9).sqrt(), body=build_plain_cnn()), "outputs contain NaN"),
        (lambda: nn.Conv2d(3, 8, 1), "it is an output of the model"),
    ],
)
def test_models_that_cannot_be_pruned(build_model, message):
    with pytest.raises(secateur.SecateurError, match=message):
        secateur.prune(build_model(), [make_images()], max_macs=0.5)


def test_align_must_be_positive():
    with pytest.raises(secateur.SecateurError, match="align=0"):
        secateur.Channels(align=0)
