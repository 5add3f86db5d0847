"""Reads a config from YAML, applies `key.path=value` overrides, and checks the result."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from clickrank.pipeline import storage
from clickrank.pipeline.config.data import FileFormat, absolute_source, absolute_uri
from clickrank.pipeline.config.schema import Config
from clickrank.pipeline.errors import UserError, excerpt, suggestion

NAMED_BY_USERS = ("data.derive.", "serving.weights.", "sharding.tables.", "sweep.space.")
"""The keys inside these mappings may contain dots, so they are not split any further."""


class _Loader(yaml.SafeLoader):
    """A YAML loader that keeps `on`, `no`, `007` and `2024-01-02` as text.

    Standard YAML would turn them into booleans, numbers and dates, but columns may have such names.
    This loader also refuses a key that is given twice, where PyYAML would silently take the last.
    """

    yaml_implicit_resolvers: Any = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"(~|null|)$",
    "bool": r"(true|false)$",
    "int": r"-?(0|[1-9][0-9]*)$",
    "float": r"-?([0-9]+\.[0-9]+(e[-+]?[0-9]+)?|[0-9]e-[0-9]+)$",
    "merge": r"<<$",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(_pattern), None)


def load_config(path: str, overrides: Iterable[str] = ()) -> Config:
    return parse_config(read_settings(path), dict(map(parse_override, overrides)), path)


def read_settings(path: str) -> dict[str, Any]:
    try:
        settings = yaml.load(storage.read(checked_uri(path)).to_pybytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML text: {str(error).splitlines()[0]}.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} must be a YAML mapping with output, data and features.")
    return settings


def parse_config(
    settings: Mapping[str, Any], changes: Mapping[str, Any] | None = None, origin: str = "config"
) -> Config:
    """Applies `changes`, which maps dotted keys to values, and checks the resulting settings.

    A mistake raises a `UserError` about one key, which starts with `origin`.
    """
    settings = copy.deepcopy(dict(settings))
    for key, value in (changes or {}).items():
        _assign(settings, key, copy.deepcopy(value))
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        # A misspelt key also leaves a required one missing; the misspelling is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UserError(f"{origin}: {_describe(first)}") from None


def with_overrides(written: FileFormat, overrides: Iterable[str]) -> FileFormat:
    """Applies `data.key=value` overrides to a file format, for commands that take no config."""
    given = {key.removeprefix("data."): value for key, value in map(parse_override, overrides)}
    for key in given.keys() - FileFormat.model_fields.keys():
        hint = (
            suggestion(key, FileFormat.model_fields) or " Only the file's format can be set here."
        )
        raise UserError(f"Unknown key data.{key}.{hint}")
    try:
        return FileFormat.model_validate(written.model_dump() | given)
    except ValidationError as error:
        raise UserError(f"data.{_describe(error.errors()[0])}") from None


def changed(config: Config, changes: Mapping[str, Any]) -> Config:
    """Returns a new, checked config with the dotted keys in `changes` set."""
    return parse_config(config.model_dump(), changes)


def to_yaml(config: Config) -> str:
    settings = config.model_dump(mode="json", exclude_none=True)
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None)


def checked_uri(uri: str, resolve: Callable[[str], str] = absolute_uri) -> str:
    """Makes a path or URI from the command line absolute, or raises a `UserError`."""
    try:
        return resolve(uri)
    except ValueError as error:
        raise UserError(f"The path or URI cannot be used: {error}.") from None


def checked_source(log: str) -> str:
    return checked_uri(log, absolute_source)


def parse_override(override: str) -> tuple[str, Any]:
    """Splits `key.path=value` into the key and its value.

    The value is parsed as YAML only if it is a number, a boolean, null, a list, a mapping or quoted
    text. Anything else stays as it was typed, since YAML would mangle a glob or a separator.
    """
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"The override {excerpt(override)} is not of the form key.path=value.")
    try:
        value = yaml.load(text, _Loader)
    except yaml.YAMLError:
        return key, text
    is_yaml = isinstance(value, int | float) or text.lstrip().startswith(tuple("[{\"'"))
    return key, value if is_yaml or text in ("", "null") else text


def flatten(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each dotted key with its value. A list of mappings is keyed by index."""
    if isinstance(settings, list) and settings and isinstance(settings[0], dict):
        settings = dict(enumerate(settings))
    if not isinstance(settings, dict) or not settings:
        yield prefix.rstrip("."), settings
        return
    for key, value in settings.items():
        yield from flatten(value, f"{prefix}{key}.")


def _assign(settings: Any, dotted: str, value: Any) -> None:
    keys = dotted.split(".", 2 if dotted.startswith(NAMED_BY_USERS) else -1)
    for depth, key in enumerate(keys):
        place: Any = key
        if isinstance(settings, list) and key.isdigit() and int(key) < len(settings):
            place = int(key)
        elif not isinstance(settings, dict):
            raise UserError(f"Cannot set {dotted}: {'.'.join(keys[:depth])} has no key {key!r}.")
        if depth == len(keys) - 1:
            settings[place] = value
        elif isinstance(place, int) and isinstance(settings[place], str):
            settings[place] = {"name": settings[place]}
        elif isinstance(place, str) and settings.get(place) is None:
            settings[place] = {}
        settings = settings[place]


def _describe(problem: Any) -> str:
    """Turns one of pydantic's validation errors into a sentence that names the key."""
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        *section, name = problem["loc"]
        return f"unknown key {key}.{suggestion(str(name), _keys_at(section))}"
    if problem["type"] == "missing":
        return f"the key {key} is required."
    if problem["type"] == "value_error":
        reason = str(problem["ctx"]["error"])
        return f"{key + ': ' if key else ''}{reason}{'' if reason[-1] in '.?' else '.'}"
    message = problem["msg"].split(" or instance of")[0].replace("Input", "it", 1)
    # Anything but a single value is named by its type alone: it could be a frame of users' rows.
    given = problem["input"]
    shown = excerpt(given) if isinstance(given, str | int | float | None) else None
    return (
        f"{key} is {shown or 'a ' + type(given).__name__}, but {message[0].lower()}{message[1:]}."
    )


def _keys_at(path: list[Any]) -> list[str]:
    section: Any = Config
    for key in path:
        if isinstance(key, str):
            section = section_of(section.model_fields[key].annotation)
    return [field.alias or name for name, field in section.model_fields.items()]


def section_of(annotation: Any) -> type[BaseModel] | None:
    """Returns the settings class inside a type such as `list[Cross]`, or None if there is none."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_of, get_args(annotation))), None)
