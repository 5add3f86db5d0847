"""Decides how each use of a column in an SQL expression is read, so all formats read alike.

Polars expects typed columns, but a CSV cell is text and a JSON value has a type of its own. Typing
a column by its cells would make a row's result depend on its neighbours. So the expression decides:
`rating >= 4` reads `rating` as a number, and `device <> 'bot'` reads `device` as text. The types
are found by walking the JSON form of the expression, which is why Polars' major version is pinned.
"""

import io
import json
import re
from typing import Any, Literal

import polars as pl

from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.encoding import ids, times
from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.sources.mixed import EXACT_FLOATS

Reading = Literal[
    "text", "number", "integer", "truth", "time", "ordered", "epoch", "any", "texts", "numbers"
]
"""The ways to read a column. The last two are lists.

A column that is less or greater than another may hold numbers or times. `ordered` gives the numbers
and is null at times, and `epoch` gives every cell that can be a time as microseconds. `any` is for
a column of which the expression asks only whether it is null.
"""
DTYPES: dict[Reading, Any] = {
    "text": pl.String,
    "number": pl.Float64,
    "integer": pl.Int64,
    "truth": pl.Boolean,
    "time": pl.Datetime("us"),
    "ordered": pl.Float64,
    "epoch": pl.Float64,
    "any": pl.String,
    "texts": pl.List(pl.String),
    "numbers": pl.List(pl.Float64),
}
OTHER_ROWS = "uses other rows, as aggregates and windows do, but an expression sees only its own"
COMPARISONS = {"Eq", "NotEq", "EqValidity", "NotEqValidity"}
ORDERINGS = {"Lt", "LtEq", "Gt", "GtEq"}
CHOICES = {"Coalesce", "FillNull", "MaxHorizontal", "MinHorizontal"}
"""The functions that return one of their arguments."""
PARTIAL_FUNCTIONS = {"Log", "Log1p", "Pow", "Trigonometry", "Rem"}
DATE_LIKE = r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d.*)?"

Node = Any


class BadExpression(ValueError):
    """The message completes a sentence that begins with the expression."""


def to_node(expression: pl.Expr) -> Node:
    return json.loads(expression.meta.serialize(format="json"))


def to_expression(node: Node) -> pl.Expr:
    return pl.Expr.deserialize(io.StringIO(json.dumps(node)), format="json")


def _column(node: Node) -> str | None:
    """The name, if the node is a bare column. Polars parses `user.id` as a field of `user`."""
    match node:
        case {"Column": name}:
            return name
        case {"Function": {"input": [top], "function": {"StructExpr": {"FieldByName": field}}}}:
            return (outer := _column(top)) and f"{outer}.{field}"
    return None


def _path(function: Any) -> list[str]:
    """A function's family and name, such as ["StringExpr", "Contains"], then its options."""
    if isinstance(function, dict) and function:
        key, inner = next(iter(function.items()))
        return [key, *_path(inner)]
    return [function] if isinstance(function, str) else []


def _is_open(node: Node) -> bool:
    """Whether the node has no type of its own, and so takes the one that its use asks for."""
    match node:
        case {"Literal": {"Scalar": {"Null": _}}}:
            return True
        case {"Ternary": {"truthy": truthy, "falsy": falsy}}:
            return _is_open(truthy) and _is_open(falsy)
        case {"Function": {"input": inputs, "function": function}} if _path(function)[0] in CHOICES:
            return all(map(_is_open, inputs))
        case {"Function": {"input": [items, _], "function": {"ListExpr": {"Get": _}}}}:
            return _is_open(items)
    return _column(node) is not None


def _constants(node: Node) -> list[Any]:
    """The value of a literal, or the values of the list after IN. Any other node has none."""
    if "Literal" not in node:
        return []
    value = pl.select(to_expression(node)).to_series().to_list()[0]
    return value if isinstance(value, list) else [value]


def _reading_of(dtype: Any) -> Reading:
    if isinstance(dtype, pl.List):
        return "numbers" if dtype.inner.is_numeric() else "texts"
    if dtype.is_temporal():
        return "time"
    return "truth" if dtype == pl.Boolean else "number" if dtype.is_numeric() else "text"


class Typer:
    """Rewrites an expression so that each use of a column names the way to read it."""

    def __init__(self) -> None:
        self.inputs: dict[str, tuple[str, Reading]] = {}

    @property
    def schema(self) -> dict[str, Any]:
        return {alias: DTYPES[reading] for alias, (_, reading) in self.inputs.items()}

    def dtype(self, node: Node) -> Any:
        query = pl.LazyFrame(schema=self.schema).select(to_expression(node))
        return query.collect_schema().dtypes()[0]

    def typed(self, node: Node, want: Reading) -> Node:
        if (name := _column(node)) is not None:
            self.inputs[alias := f"{name} as {want}"] = name, want
            return {"Column": alias}
        match node:
            case {"Literal": _}:
                return node
            case {"Alias": [inner, _]}:
                return self.typed(inner, want)
            case {"Cast": cast}:
                return {"Cast": cast | {"expr": self._cast_input(cast)}}
            case {"Ternary": {"predicate": predicate, "truthy": truthy, "falsy": falsy}}:
                truthy, falsy = self._alike([truthy, falsy], want)
                predicate = self.typed(predicate, "truth")
                return {"Ternary": {"predicate": predicate, "truthy": truthy, "falsy": falsy}}
            case {"BinaryExpr": {"left": left, "op": op, "right": right}}:
                left, right = self._operands(op, [left, right])
                return {"BinaryExpr": {"left": left, "op": op, "right": right}}
            case {"Function": {"input": [text, _], "function": {"StringExpr": {"Strptime": how}}}}:
                if how[1]["format"] is None:  # Polars would take the format from the first row
                    cast = {"expr": text, "dtype": how[0], "options": "Strict"}
                    return self.typed({"Cast": cast}, want)
        if "Function" not in node:
            raise BadExpression(OTHER_ROWS)
        call = node["Function"]
        path = _path(call["function"])
        inputs = self._arguments(path, call["input"], want)
        # Polars can tell whether a call reads one row only from typed arguments, and errs on IN.
        nulls = [to_node(pl.lit(None, self.dtype(argument))) for argument in inputs]
        alone = to_expression({"Function": call | {"input": nulls}})
        if "IsIn" not in path and not alone.meta.is_row_separable():
            raise BadExpression(OTHER_ROWS)
        node = {"Function": call | {"input": inputs}}
        # NaN would count as larger than any number, so a result such as ln(-1) becomes null.
        partial = PARTIAL_FUNCTIONS & set(path) and self.dtype(node).is_float()
        return to_node(to_expression(node).fill_nan(None)) if partial else node

    def _cast_input(self, cast: Node) -> Node:
        dtype = self.dtype({"Cast": cast | {"expr": to_node(pl.lit(None))}})
        reading = "integer" if dtype.is_integer() else _reading_of(dtype)
        # TRY_CAST is meant to give null for a cell that our own parsers would call a bad row.
        lenient = cast["options"] != "Strict" and dtype.is_numeric()
        return self.typed(cast["expr"], "text" if lenient else reading)

    def _operands(self, op: str, sides: list[Node]) -> list[Node]:
        if op in COMPARISONS or op in ORDERINGS:
            return self._compared(sides, "text" if op in COMPARISONS else "ordered")
        if op in ("And", "Or", "Xor"):
            bitwise = any(type(value) is int for side in sides for value in _constants(side))
            return [self.typed(side, "integer" if bitwise else "truth") for side in sides]
        return self._alike(sides, "number")

    def _alike(self, nodes: list[Node], otherwise: Reading) -> list[Node]:
        """Types nodes that must agree: the open ones follow the first that has a type."""
        done = {
            i: self.typed(node, otherwise) for i, node in enumerate(nodes) if not _is_open(node)
        }
        if done and len(done) < len(nodes):
            first = next(iter(done.values()))
            otherwise = _reading_of(self.dtype(first))
            if any(
                type(value) is int and abs(value) >= EXACT_FLOATS for value in _constants(first)
            ):
                otherwise = "integer"
        return [done.get(i) or self.typed(node, otherwise) for i, node in enumerate(nodes)]

    def _compared(self, sides: list[Node], otherwise: Reading) -> list[Node]:
        """A quoted literal is tidied like the cells that it is compared with, or read as a time."""
        if any(map(_is_open, sides)):
            sides = [
                to_node(pl.lit(_as_cells(texts)[0])) if (texts := _texts(side)) else side
                for side in sides
            ]
        if otherwise != "ordered" or not all(map(_is_open, sides)):
            return self._alike(sides, "number" if otherwise == "ordered" else otherwise)
        numbers = [to_expression(self.typed(side, "ordered")) for side in sides]
        both = pl.when(pl.all_horizontal(number.is_not_null() for number in numbers))
        return [
            to_node(both.then(number).otherwise(to_expression(self.typed(side, "epoch"))))
            for number, side in zip(numbers, sides, strict=True)
        ]

    def _among(self, item: Node, items: Node) -> list[Node]:
        """Types the two sides of `item IN items`."""
        if _is_open(item) and (texts := _texts(items)):
            items = to_node(pl.lit(_as_cells(texts)))
        if _is_open(items):
            item = self.typed(item, "text")
            numeric = self.dtype(item).is_numeric()
            item = to_node(to_expression(item).cast(pl.Float64 if numeric else pl.String))
            return [item, self.typed(items, "numbers" if numeric else "texts")]
        items = self.typed(items, "texts")
        inner = getattr(dtype := self.dtype(items), "inner", dtype)
        reading = _reading_of(inner)
        if inner.is_integer() and any(
            abs(value or 0) >= EXACT_FLOATS for value in _constants(items)
        ):
            reading = "integer"
        if _is_open(item):
            items = to_node(to_expression(items).cast(pl.List(DTYPES[reading])))
        return [self.typed(item, reading), items]

    def _arguments(self, path: list[str], inputs: list[Node], want: Reading) -> list[Node]:
        first: Reading = "number"
        match path:
            case [name, *_] if name in CHOICES:
                return self._alike(inputs, want if name in ("Coalesce", "FillNull") else "number")
            case [_, "IsIn", *_]:
                return self._among(*inputs)
            case ["ListExpr", "Contains", *_]:
                return self._among(*inputs[::-1])[::-1]
            case ["Sql", "Binary", "Lt" | "LtEq" | "Gt" | "GtEq"]:
                return self._compared(inputs, "ordered")
            case ["Sql", "Binary", "Eq" | "NotEq"]:
                return self._compared(inputs, "text")
            case ["Sql", "Binary", "Div"]:
                # Dividing by zero gives null.
                above, below = (self.typed(node, "number") for node in inputs)
                return [above, to_node(to_expression(below).replace(0, None))]
            case ["StringExpr", "Slice" | "Head" | "Tail", *_]:
                return [self.typed(n, "integer" if i else "text") for i, n in enumerate(inputs)]
            case ["Boolean", "IsNull" | "IsNotNull"]:
                return [self.typed(node, "any") for node in inputs]
            case ["StringExpr", *_]:
                return [self.typed(node, "text") for node in inputs]
            case ["ListExpr", name, *_]:
                sums = name in ("Sum", "Mean", "Min", "Max") or (name, want) == ("Get", "number")
                first = "numbers" if sums else "texts"
            case ["TemporalExpr", *_]:
                first = "time"
            case ["Boolean", *_]:
                return [self.typed(node, "truth") for node in inputs]
        return [self.typed(node, "number" if i else first) for i, node in enumerate(inputs)]


def _texts(node: Node) -> list[str]:
    values = _constants(node)
    return values if all(isinstance(value, str) for value in values) else []


def _as_cells(texts: list[str]) -> list[Any]:
    context, cells = ParseContext(FileFormat()), pl.Series(texts)
    if all(re.fullmatch(DATE_LIKE, text) for text in texts):
        moments = times.parse(cells, context, calendar=True)
        if not context.problems:
            return pl.Series(moments).cast(DTYPES["time"]).to_list()
    return ids.canonical(cells, context).to_list()
