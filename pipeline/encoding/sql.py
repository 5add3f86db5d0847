"""Checks a user's SQL expression, and compiles it into a Polars one with typed inputs."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

import polars as pl

from clickrank.pipeline.encoding.sql_types import (
    BadExpression,
    Reading,
    Typer,
    to_expression,
    to_node,
)

QUOTED = r"""'(?:[^']|'')*'|"(?:[^"]|"")*\""""
REFUSED = {
    # These would let Polars and the patterns below disagree about what is inside quotes.
    r"""[^\w\s\0(),.\[\]+\-*/%<>=!~|&^:]|--|/\*|&\0|\b(?!or|in)\w\w?\0""": (
        "has a comment, an unclosed quote, or a character that belongs inside quotes"
    ),
    # Polars runs a subquery's `read_csv` while it parses, so this must be checked before.
    r"\bselect\b|\(\s*(with|from|values|table|insert|update|delete|merge)\b": (
        "has a subquery, but an expression sees only its own row, and can read no file"
    ),
    r"\b(now|rand|random|uuid\w*)\s*\(|\b(current_(date|time|timestamp)|localtime(stamp)?)\b": (
        "uses the clock or chance, so it would give a row another value at scoring"
    ),
}


class Compiled(NamedTuple):
    expression: pl.Expr
    inputs: dict[str, tuple[str, Reading]]
    """For each column that `expression` names: the row's column, and how to read it."""
    dtype: Any


@lru_cache(maxsize=1024)
def compile_sql(sql: str, used_as: Reading) -> Compiled:
    """`used_as` decides for columns that are only passed on, as both are in `coalesce(a, b)`."""
    bare = re.sub(QUOTED, "\0", sql.replace("\0", "?"))
    for pattern, reason in REFUSED.items():
        if re.search(pattern, bare, re.IGNORECASE):
            raise BadExpression(reason)
    # SQL would take the commonest of all column names for a function.
    sql = re.sub(rf"({QUOTED})|\b(?i:user)\b", lambda found: found[1] or f'"{found[0]}"', sql)
    typer = Typer()
    try:
        if "Alias" in (parsed := to_node(pl.sql_expr(sql))):
            raise BadExpression("ends in a name with no operator before it")
        node = typer.typed(parsed, used_as)
        compiled = Compiled(to_expression(node), typer.inputs, typer.dtype(node))
        # Some mistakes in types show only when the expression runs.
        pl.DataFrame(schema=typer.schema).clear(1).with_columns(compiled.expression)
    except pl.exceptions.PolarsError as error:
        raise BadExpression(f"cannot be computed: {first_line(error)}") from None
    except RecursionError:
        raise BadExpression("is nested too deeply") from None
    return compiled


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")
