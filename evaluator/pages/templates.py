"""Render a page from its template, with all text escaped."""

import functools
from pathlib import Path
from typing import Any

import jinja2

from evaluator.documents.storage import atomic_file
from evaluator.documents.text import format_duration, format_time
from evaluator.rules.published import published_label
from evaluator.scoring.statistics import EPISODE_ERROR

_PACKAGE = Path(__file__).parents[1]


def write_page(path: Path, template: str, **values: Any) -> Path:
    """`template` is a path relative to the `evaluator` package."""
    path.parent.mkdir(parents=True, exist_ok=True)
    text = _environment().get_template(template).render(values)
    with atomic_file(path, durable=False) as file:
        file.write(text.encode(errors="replace") + b"\n")
    return path


def _format_number(value: float, spec: str = ".3f") -> str:
    return format(value, f"z{spec}").replace("-", "−")


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PACKAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(time=format_time, duration=format_duration, number=_format_number)
    environment.globals.update(published_label=published_label, EPISODE_ERROR=EPISODE_ERROR)
    return environment
