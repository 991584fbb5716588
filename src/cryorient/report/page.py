"""Render a template, with its figures inside it."""

import base64
import io
from typing import Any

import jinja2
from matplotlib.figure import Figure

DOTS_PER_INCH = 140


def render(template: str, **values: Any) -> str:
    """Every value is escaped, so names from users' files stay text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cryorient.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["data_url"] = _data_url
    return environment.get_template(template).render(values)


def _data_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DOTS_PER_INCH, pil_kwargs={"compress_level": 3})
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
