"""Builds the config reference in Markdown, from the settings classes' attribute docstrings."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from clickrank.pipeline.config.load import section_of
from clickrank.pipeline.config.schema import Config

INTRODUCTION = """# Config

`clickrank keys` writes this page. Only `output`, `data.train`, `data.label` (or `data.labels`)
and `features` are required. A key with no default is off, or [chosen from the
log](training.md#defaults).
"""


def reference() -> str:
    return INTRODUCTION + "".join(_section("", Config))


def _section(path: str, settings: type[BaseModel]) -> Iterator[str]:
    yield f"\n## {path or 'Top level'}\n\n| key | default | meaning |\n|---|---|---|\n"
    inner = {}
    for name, field in settings.model_fields.items():
        if section := section_of(field.annotation):
            inner[f"{path}.{name}".lstrip(".")] = section
        if field.description:
            choices = ", ".join(f"`{choice}`" for choice in _choices(field.annotation))
            meaning = " ".join(field.description.split())
            meaning += f" One of {choices}." if choices else ""
            cells = [f"`{field.alias or name}`", _default(field), meaning.replace("|", "\\|")]
            yield f"| {' | '.join(cells)} |\n"
    for name, section in inner.items():
        yield from _section(name, section)


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return (
        "" if field.default in (None, [], {}) else f"`{json.dumps(field.default)}`".replace('"', "")
    )
