"""The docs' examples run, and imports point one way."""

import ast
import inspect
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch
from nets import build_plain_cnn, make_images

import secateur
from secateur.config import parse_config

ROOT = Path(__file__).parents[1]
LAYERS = [
    "cli",
    "api",
    "pipeline",
    "structures",
    "context result",
    "config",
    "data report checkpoint",
    "search",
    "recovery",
    "evaluation",
    "importance",
    "cost",
    "targets",
    "llama_cpp",
    "quantization",
    "export",
    "calibration vocabulary",
    "tasks sparse",
    "graph",
    "core",
]
EXAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize("page", sorted(page for page, blocks in EXAMPLES.items() if blocks))
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    batches = [(make_images(16), torch.randint(5, (16,))) for _ in range(2)]
    names = {"model": build_plain_cnn(), "MyNet": build_plain_cnn, "loader": batches, "test_loader": batches}
    for block in EXAMPLES[page]:
        exec(block, names)
    assert names["result"].report.after.macs < names["result"].report.before.macs


def find_imports():
    """Each module's imports from the package, including those inside functions or for type checking."""
    paths = {
        ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "src/secateur").rglob("*.py")
    }
    del paths["secateur"]
    return {
        module: {
            f"{node.module}.{alias.name}" if f"{node.module}.{alias.name}" in paths else node.module
            for node in ast.walk(ast.parse(path.read_text("utf-8")))
            if isinstance(node, ast.ImportFrom) and node.module.startswith("secateur.")
            for alias in node.names
        }
        for module, path in paths.items()
    }


def test_imports_follow_the_layer_order():
    depths = {package: depth for depth, layer in enumerate(LAYERS) for package in layer.split()}
    for module, imported_modules in find_imports().items():
        for imported in imported_modules:
            assert depths[imported.split(".")[1]] >= depths[module.split(".")[1]], f"{module} imports {imported}"


def test_modules_have_no_import_cycle():
    imports = find_imports()
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_the_config_has_the_defaults_that_prune_documents():
    documented = inspect.signature(secateur.prune).parameters
    for name, parameter in inspect.signature(parse_config).parameters.items():
        assert parameter.default == documented[name].default
    assert all(re.search(rf"^ +(\w+, )*{name}(, \w+)*:", secateur.prune.__doc__, re.M) for name in documented)
