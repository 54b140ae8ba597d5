# ruff: noqa: F811
"""Models by hub name, against a mock transport, and the weights files that transformers writes."""

import hashlib
import json
import shutil

import httpx2
import huggingface_hub
import pytest
import torch
import transformers
from cli_fixtures import assets, build_tokenizer, run_cli, run_json  # noqa: F401
from huggingface_hub.utils import _http
from tiny_models import TINY, WORDS

import secateur
from secateur.data.models import open_model

pytestmark = pytest.mark.usefixtures("simulated_clock")
COMMITS = {"main": "a" * 40, "v2": "b" * 40}


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """Serves each revision of owner/model from a directory. `failures` maps part of a URL to a response."""
    failures = {}

    def handle_request(request):
        path = request.url.path
        for fragment, (status_code, error_code) in failures.items():
            if fragment in path:
                return httpx2.Response(status_code, headers={"X-Error-Code": error_code})
        parts = path.split("/")
        revision = next((name for name, commit in COMMITS.items() if {name, commit} & set(parts)), None)
        if path.startswith("/api/"):
            return httpx2.Response(
                200, json=[] if "tree" in parts else {"id": "owner/model", "sha": COMMITS[revision or "main"]}
            )
        if revision is None:
            return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": COMMITS[revision]}
        if not (file := tmp_path / revision / parts[-1]).is_file():
            return httpx2.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        content = file.read_bytes()
        return httpx2.Response(200, headers=headers | {"ETag": hashlib.sha256(content).hexdigest()}, content=content)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(handle_request)))
    yield failures
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((401, "GatedRepo"), "gated model. Request access at https://huggingface.co/owner/model.*HF_TOKEN"),
        ((401, "RepoNotFound"), "no model of that name.*spelling.*HF_TOKEN"),
        ((401, ""), "no model of that name"),
        ((404, "RevisionNotFound"), "--revision v9 is not a branch"),
    ],
)
def test_hub_errors_name_their_cause(mock_hub, response, message):
    mock_hub["owner/model"] = response
    with pytest.raises(secateur.ModelError, match=message):
        open_model("owner/model", revision="v9")


def test_revision_selects_the_weights_and_the_saved_tokenizer(run_cli, assets, tmp_path, mock_hub):
    shutil.copytree(assets / "bert", tmp_path / "main")
    model, tokenizer = TINY["bert"][0](), build_tokenizer(WORDS[:5] + WORDS[:4:-1])
    model.classifier.bias.data.normal_()
    model.save_pretrained(tmp_path / "v2")
    tokenizer.save_pretrained(tmp_path / "v2")
    arguments = ("--data", assets / "text.tsv", "--max-macs", "80%", "--recover", "none", "--out", tmp_path / "out")
    run_json(run_cli, "prune", "owner/model", "--revision", "v2", *arguments)
    assert torch.equal(secateur.load(tmp_path / "out").classifier.bias, model.classifier.bias)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab() == tokenizer.get_vocab()


@pytest.mark.parametrize("filename", ["tokenizer_config.json", "tokenizer.json", "modules.json"])
def test_a_failed_download_is_not_an_absent_file(assets, tmp_path, mock_hub, filename):
    shutil.copytree(assets / "bert", tmp_path / "main")
    mock_hub[filename] = 400, ""
    with pytest.raises(secateur.ModelError, match=r"Cannot (download|load the preprocessor of) 'owner/model'"):
        open_model("owner/model").find_preprocessor()


def test_revision_needs_a_hub_name(assets):
    for name in str(assets / "bert"), "torchvision/resnet18", "net.py:build":
        with pytest.raises(secateur.ModelError, match="needs a Hugging Face model name"):
            open_model(name, revision="v2")


def test_a_config_may_name_a_head_that_is_not_stored(tmp_path):
    base_model = TINY["bert"][0]().bert
    base_model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"architectures": ["BertForMaskedLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(open_model(str(tmp_path)).model.state_dict(), base_model.state_dict())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(secateur.ModelError, match="has no weights for"):
        open_model(str(tmp_path))


def build_vit(layer_count=2, label_count=2):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32, "image_size": 32}
    config = transformers.ViTConfig(num_hidden_layers=layer_count, num_labels=label_count, **sizes)
    return transformers.ViTForImageClassification(config)


@pytest.mark.parametrize(
    ("max_shard_size", "filename"),
    [("1GB", "model.safetensors"), ("20KB", "model.safetensors.index.json"), ("20KB", "")],
)
def test_weights_from_save_pretrained(tmp_path, max_shard_size, filename):
    build_vit().save_pretrained(tmp_path / "model")
    (tuned := build_vit()).save_pretrained(tmp_path / "tuned", max_shard_size=max_shard_size)
    loaded = open_model(str(tmp_path / "model"), str(tmp_path / "tuned" / filename)).model
    torch.testing.assert_close(loaded.state_dict(), tuned.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("sizes", "message"), [((1, 2), "it lacks"), ((3, 2), "the model has no"), ((2, 5), "size mismatch")]
)
def test_converted_weights_must_fit(tmp_path, sizes, message):
    build_vit().save_pretrained(tmp_path / "model")
    build_vit(*sizes).save_pretrained(tmp_path / "other")
    with pytest.raises(secateur.ModelError, match=message):
        open_model(str(tmp_path / "model"), str(tmp_path / "other/model.safetensors"))


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({}, "not a shard index"),
        ({"weight_map": {"weight": "../other.safetensors"}}, "not a shard index"),
        ({"weight_map": {"weight": "absent.safetensors"}}, "Cannot read the weights in .*absent"),
    ],
)
def test_invalid_shard_indexes(assets, tmp_path, index, message):
    (tmp_path / "index.json").write_text(json.dumps(index))
    with pytest.raises(secateur.ModelError, match=message):
        open_model(str(assets / "bert"), str(tmp_path / "index.json"))
