"""Render a page from its template, and write it to disk."""

import base64
import hashlib
import io
import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from twin.core.atomic_write import write_atomically
from twin.core.errors import InputError
from twin.core.redaction import redact_directories
from twin.report import formatting
from twin.stores.filesystem import translate_os_errors
from twin.stores.output_directory import create_output_directory

if TYPE_CHECKING:
    from matplotlib.figure import Figure


UNKNOWN_HTML_TEXT = "\N{EN DASH}"

_GENERATOR_TAG_PATTERN = re.compile(rb'<meta name="generator" content="twin" data-stamp="(\w*)">')


def render_template(template: str, *, script: str | None = None, **context: Any) -> str:
    """Render `template`, with `script` inlined as the only script that its CSP allows."""
    environment = _create_jinja_environment()
    assert environment.loader is not None
    source = environment.loader.get_source(environment, script)[0] if script else ""
    digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
    return environment.get_template(template).render(
        context, script=Markup(source), script_digest=digest
    )


def encode_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def encode_figure_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=140)
    return encode_data_url(buffer.getvalue(), "png")


def _format_fixed_point(number: float | None, decimals: int = 0) -> str | None:
    return None if number is None else f"{number:,.{decimals}f}"


@cache
def _create_jinja_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("twin.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: UNKNOWN_HTML_TEXT if value is None else value,
    )
    environment.globals |= {"formatting": formatting, "format_count": formatting.format_count}
    environment.filters |= {
        "ml": lambda volume_ml: (
            None if volume_ml is None else formatting.format_volume_ml(volume_ml)
        ),
        "redact_directories": redact_directories,
        "fixed": _format_fixed_point,
        "sentence": lambda text: text[:1].upper() + text[1:],
    }
    return environment


def read_page_digest(path: Path) -> str | None:
    """Return the input digest in the page's generator tag, or None if twin did not write it."""
    if not path.is_file():
        return None
    with translate_os_errors("read", path), path.open("rb") as file:
        match = _GENERATOR_TAG_PATTERN.search(file.read(512))
    return match[1].decode() if match else None


def validate_page_path(path: Path) -> None:
    """Check that a page can be written to `path`, and create its parent directory.

    Raises:
        InputError: If the suffix is not .html or .htm, or `path` is a file that twin did not write.
    """
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must end in .html or .htm; got '{path}'.")
    if path.exists() and read_page_digest(path) is None:
        raise InputError(f"{path} was not written by twin. Move it, or choose another name.")
    create_output_directory(path.parent)


def write_page(path: Path, page: str) -> None:
    with translate_os_errors("write", path), write_atomically(path) as temporary_path:
        # An error message on the page may quote a file name that is not valid UTF-8.
        temporary_path.write_text(page, "utf-8", errors="replace")
