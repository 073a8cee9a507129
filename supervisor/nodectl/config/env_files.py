"""Reads env files: NAME=VALUE lines, as shells, systemd and Docker Compose use them."""

import functools
import io
from typing import NamedTuple

from nodectl.config import table, variables
from nodectl.config.variables import Scope


class _Line(NamedTuple):
    number: int
    name: str
    value: str | None
    quote: str


def load(path: str, scope: Scope) -> list[str]:
    """Define the file's variables in `scope`, and return the file's faults."""
    try:
        lines = _parse(table.read_text(path))
    except ValueError as error:
        return [str(error)]
    faults = []
    for number, name, value, quote in lines:
        if value is None or not variables.is_name(name):
            faults.append(f"line {number} is not NAME=VALUE")
            continue
        try:
            scope.defined[name] = _expanded(table.string(value), quote, scope)
        except ValueError as error:
            faults.append(f"line {number}: {error}")
            scope.defined[name] = variables.STAND_IN
    return faults


def _expanded(value: str, quote: str, scope: Scope) -> str:
    if quote == "'":
        return variables.fitting(value)
    # Expand as a shell does, but keep "$$": it is more often part of a password than an escape.
    template = value.replace("$$", "$$$$")
    return scope.expand(template) if quote == '"' else scope.word(template)


@functools.lru_cache(maxsize=8)  # Each replica reads the same files.
def _parse(content: str) -> list[_Line]:
    from dotenv.parser import parse_stream  # Imported late: most configs have no env file.

    lines = []
    for binding in parse_stream(io.StringIO(content)):
        if binding.key or binding.error:
            source = binding.original.string
            number = binding.original.line + source[: -len(source.lstrip())].count("\n")
            quote = source.partition("=")[2].lstrip()[:1]
            lines.append(_Line(number, binding.key or "", binding.value, quote))
    return lines
