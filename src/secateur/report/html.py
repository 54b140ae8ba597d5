"""Reports as HTML that needs no script, no other file and no network."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, Undefined

from secateur.report import charts, plots
from secateur.report.terminal import build_quantization_rows, describe_result, format_quantity, format_score


def _wrap_formatter(formatter: Callable[..., str]) -> Callable[..., str]:
    """Show a dash for a value that is undefined (not measured) or None (not finite)."""

    def format_value(value: Any, *args: Any) -> str:
        return "\N{EN DASH}" if value is None or isinstance(value, Undefined) else formatter(value, *args)

    return format_value


def _format_change(value: float, metric: str) -> str:
    return f"{100 * value:+.2f}" if metric == "accuracy" else f"{value:+.4g}"


@cache
def _get_environment() -> Environment:
    loader = PackageLoader("secateur.report")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    filters: dict[str, Callable[..., str]] = {
        "number": format,
        "quantity": format_quantity,
        "score": lambda value, metric: format_score(metric, value),
        "change": _format_change,
    }
    environment.filters.update({name: _wrap_formatter(formatter) for name, formatter in filters.items()})
    environment.globals.update(
        plots=plots, layout=charts, describe_result=describe_result, build_quantization_rows=build_quantization_rows
    )
    return environment


def render_html(report: Mapping[str, Any], page: bool = True) -> str:
    """A complete page, or a fragment for a notebook, from `report.to_dict()`."""
    text = _get_environment().get_template("page.html" if page else "report.html").render(report=report)
    return text.encode(errors="replace").decode()  # a name from the file system can hold a lone surrogate
