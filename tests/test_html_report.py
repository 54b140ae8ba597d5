"""report.html, as Chromium renders it."""

import os
import re
import shutil

import pytest
import torch
from nets import build_plain_cnn, make_images
from oracles import randomize_constants
from selenium import webdriver

import secateur
from secateur.report.html import render_html

INJECTION = "</title></style></code>\"'><img src=x onerror=alert(1)><script>alert(2)</script>{{ 7 * 7 }}&amp;"
SECTIONS = {"summary", "front", "classes", "widths", "dropped", "blocks", "frozen", "search", "fitness", "training"}


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not chromium or not driver:
        pytest.skip("Chromium and ChromeDriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic disable-background-networking disable-component-update"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"
    for flag in flags.split():
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def open_page(browser, path, width=1100):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get(path.as_uri())
    assert not browser.get_log("browser")


def get_texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(node => node.innerText ?? node.textContent)"
    return browser.execute_script(script, selector)


def get_sections(browser):
    return set(browser.execute_script("return [...document.querySelectorAll('section')].map(s => s.className)"))


def make_full_report(name, number=0.5):
    """A report with every optional part, in which each name from the user is `name`."""
    statistics = {"macs": 10**9, "params": 10**7, "bytes": 4 * 10**7, "latency_ms": 20.0, "val_score": number}
    coefficients = {"pearson": number, "kendall": number}
    return {
        "model": name,
        "groups": [{"name": name, "modules": [name], "unit_channels": 64, "before": 12, "after": 3}],
        "frozen": [{"module": name, "reason": name}] * 2,
        "before": statistics,
        "after": statistics | {"macs": 25 * 10**7, "latency_ms": 8.0},
        "budget": {"min_speedup": 2.5},
        "recover": "repair",
        "samples": 1024,
        "latency_batch": 8,
        "seconds": 12.3,
        "search": {
            "name": "genetic",
            "fitness": name,
            "history": [{"generation": index, "best": best, "mean": number} for index, best in enumerate([1, 3, 4])],
            "selection": {
                "reference": "accuracy",
                "reference_scores": [0.2, number, 0.9],
                "metrics": {name: coefficients | {"scores": [1, 2, 3], "without_adaptation": coefficients}},
            },
        },
        "metrics": {"val": {"name": name, "samples": 872, "interval": [-0.01, number], "used_for_selection": True}},
        "classes": [{"name": name, "samples": 50, "before": 0.9, "after": 0.7}],
        "training": {
            "epochs": 2,
            "kept_epoch": 1,
            "history": [{"phase": "fine-tuning", "epoch": 1, "loss": 0.3, "val": number}],
        },
        "blocks": [
            {"module": name, "shape": [768, 3072], "block": block, "sparsity": 0.75 if block else 0.0}
            for block in ([4, 1], None, [16, 1])
        ],
        "dropped": [name],
        "front": [
            {
                "budget": {"max_macs": k},
                "macs": int(k * 1e9),
                "params": 10**6,
                "latency_ms": 20 * k,
                "score": number,
                "chosen": k < 0.5,
            }
            for k in (0.7, 0.25)
        ],
        "speed": {
            "runtime": name,
            "speedup": 2.5,
            "predicted": True,
            "phases": {"decode": {"before_ms": 9.0, "after_ms": 6.0}},
        },
    }


@pytest.fixture(scope="module")
def result():
    torch.manual_seed(0)
    model, data = randomize_constants(build_plain_cnn()), [(make_images(16), torch.randint(5, (16,)))]
    return secateur.prune(model, data, max_macs=0.5, test_data=data, search=secateur.Curve(max_epochs=3), epochs=2)


def test_a_saved_directory_shows_the_report(browser, result, tmp_path):
    result.save(tmp_path / "out")
    open_page(browser, tmp_path / "out/report.html")
    report = result.report
    assert get_sections(browser) - {"classes"} == {"summary", "widths", "frozen", "search", "training"}
    rows = [row.split("\t") for row in get_texts(browser, ".summary tbody tr")]
    assert rows[0][-1] == f"{report.after.macs / report.before.macs:.1%} kept"
    assert rows[-1][1:3] == [f"{statistics.test_score:.2%}" for statistics in (report.before, report.after)]
    widths = [row.split("\t")[:3] for row in get_texts(browser, ".widths tbody tr")]
    assert widths == [[group.name, str(group.before), str(group.after)] for group in report.groups]
    assert len(get_texts(browser, ".search figure:first-child .c0 polyline")) == len(report.search["history"])


def test_a_notebook_gets_the_same_report_as_a_fragment(result, tmp_path):
    result.save(tmp_path / "out")
    fragment = result._repr_html_()
    assert fragment.strip() in (tmp_path / "out/report.html").read_text("utf-8")
    assert "<body" not in fragment and "Before" in fragment
    style = re.sub(r"/\*.*?\*/|@media[^{]*{", "", re.search("<style>(.*)</style>", fragment, re.S)[1])
    selectors = [part.strip() for group in re.findall(r"([^{}]+){", style) for part in group.split(",")]
    assert selectors and all(selector.startswith(".secateur") for selector in selectors)


@pytest.mark.parametrize("page", [True, False])
def test_names_are_escaped(browser, page, tmp_path):
    counts = []
    for name in "plain", INJECTION:
        (tmp_path / "report.html").write_text("\ufeff" + render_html(make_full_report(name), page), "utf-8")
        open_page(browser, tmp_path / "report.html")
        counts.append(len(get_texts(browser, "*")))
    assert counts[0] == counts[1]
    assert get_sections(browser) == SECTIONS
    assert not get_texts(browser, "script, img, link, [src], [href], [onerror]")
    for selector in ".classes tbody th", ".widths tbody th", ".dropped li", ".blocks tbody th", ".frozen td":
        assert set(get_texts(browser, selector)) == {INJECTION}
    assert "is predicted" in get_texts(browser, ".summary")[0]


def test_bars_and_points_are_drawn_to_scale(browser, tmp_path):
    (tmp_path / "report.html").write_text(render_html(make_full_report("layer")), "utf-8")
    open_page(browser, tmp_path / "report.html")
    track, kept = browser.find_elements("css selector", ".widths .bar div")
    assert kept.rect["width"] == pytest.approx(track.rect["width"] / 4, abs=1)
    grid = [line.rect["y"] for line in browser.find_elements("css selector", ".search line")]
    labels = [float(label) for label in get_texts(browser, ".search [text-anchor=end]")]
    dots = [dot.rect for dot in browser.find_elements("css selector", ".search .c0 circle")]
    heights = [dot["y"] + dot["height"] / 2 for dot in dots]
    assert heights == pytest.approx([grid[labels.index(best)] for best in (1, 3, 4)], abs=1.5)


def test_long_names_fit_a_narrow_viewport(browser, tmp_path):
    (tmp_path / "report.html").write_text(
        render_html(make_full_report("encoder.layers.10.self_attention." * 5)), "utf-8"
    )
    open_page(browser, tmp_path / "report.html", width=375)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 375


@pytest.mark.parametrize(
    "search",
    [
        None,
        {"name": "auto", "history": []},
        {"name": "blocks", "history": [{"generation": 0, "best": None, "latency_ms": 0.0}], "space": {"initial": 40.2}},
    ],
)
def test_numbers_that_were_not_finite_and_names_that_are_not_unicode(search):
    report = make_full_report("caf\udce9", number=None)
    text = render_html(report | {"search": search or report["search"]})
    assert b"caf?" in text.encode()
    assert not re.search(r"\b(None|nan|inf)\b", text)


def test_prefill_replaces_the_latency_row():
    report = make_full_report("name")
    assert re.findall(r">(Latency|Prefill|Decode)<small>", render_html(report)) == ["Latency", "Decode"]
    report["speed"]["phases"] = {"prefill": {"before_ms": 4.0, "after_ms": 2.0}} | report["speed"]["phases"]
    assert re.findall(r">(Latency|Prefill|Decode)<small>", render_html(report)) == ["Prefill", "Decode"]
