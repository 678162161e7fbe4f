"""Writes docs/settings.md from the configuration schema: `python docs/generate_settings.py`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from hgclr_dist.config.schema import Config, Section

PAGE_PATH = Path(__file__).with_name("settings.md")
INTRODUCTION = """\
# Settings

<!-- Generated from hgclr_dist/config/schema.py by docs/generate_settings.py. -->

Each setting is a flag, a recipe key and an argument of `Config.load`. `--train.batch-size 64` is
`train: {batch_size: 64}` in a recipe, and `train={"batch_size": 64}` in Python. A Boolean flag is negated with `no-`,
as in `--train.no-head-start`. Where the default is empty, the description says what applies.
"""


def _format_row(name: str, field: FieldInfo) -> str:
    default = "" if field.default is None else f"`{json.dumps(field.default).strip('"')}`"
    description = str(field.description)
    if get_origin(field.annotation) is Literal:
        description += " Values: " + ", ".join(f"`{value}`" for value in get_args(field.annotation)) + "."
    return f"| `--{name.replace('_', '-')}` | {default} | {description} |\n"


def _format_table(section: type[Section], prefix: str) -> Iterator[str]:
    yield "\n| Flag | Default | Description |\n|---|---|---|\n"
    for name, field in section.model_fields.items():
        if not isinstance(field.default, Section):
            yield _format_row(prefix + name, field)


def render_page() -> str:
    """Return the page's Markdown."""
    parts = [INTRODUCTION, *_format_table(Config, "")]
    for name, section in Config():
        if isinstance(section, Section):
            parts.append(f"\n## {name}\n\n{section.__doc__}\n")
            parts.extend(_format_table(type(section), f"{name}."))
    return "".join(parts)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
