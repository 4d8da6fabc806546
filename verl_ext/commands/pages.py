"""Fills the templates of ``report`` and ``inspect``. Every value is escaped, so a run's text stays text."""

from pathlib import Path
from typing import Any

import jinja2

from verl_ext.io.files import write_text


def write_page(out: Path, template: str, **values: Any) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    write_text(out, environment.get_template(template).generate(values))
