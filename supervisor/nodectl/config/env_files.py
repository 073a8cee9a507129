"""Reads env files: NAME=VALUE lines, as shells, systemd and Docker Compose use them."""

import functools
import io
from typing import NamedTuple

from nodectl.config import doubts, sources, table, variables
from nodectl.config.table import Table
from nodectl.config.variables import Scope

_KEY = "env_file"


class _File(NamedTuple):
    path: str
    optional: bool = False


class _Line(NamedTuple):
    number: int
    name: str
    value: str | None
    quote: str


def read(service: Table, scope: Scope) -> None:
    """Define the variables of the service's env files in `scope`."""

    def files(value: object) -> list[_File]:
        if isinstance(value, list):
            return [_file(item, scope) for item in value]
        return [_file(value if isinstance(value, dict) else table.string(value), scope)]

    for path, optional in service.get(_KEY, files, []):
        try:
            _define(service, path, table.read_text(path), scope)
        except table.MissingFileError as error:
            service.notes.files[path] = None
            if not optional:
                hint = "if it may be missing, write { path = …, optional = true }"
                service.fault(_KEY, f"{path}: {error} ({hint})")
        except ValueError as error:
            service.fault(_KEY, f"{path}: {error}")


def _file(value: object, scope: Scope) -> _File:
    if not isinstance(value, dict):
        return _File(scope.path(table.scalar(value)))
    faults: list[str] = []
    source = Table(value, "", "", faults)
    path = source.get("path", scope.path, "")
    optional = source.get("optional", scope.expanded(table.boolean), False)
    source.close()
    if faults or not path:
        raise ValueError(faults[0] if faults else 'needs a "path"')
    return _File(path, optional)


def _define(service: Table, path: str, content: str, scope: Scope) -> None:
    if is_first_reader := path not in service.notes.files:
        service.notes.files[path] = sources.checksum(content)
    for number, name, value, quote in _parse(content):
        where = f"{path}: line {number}"
        if value is None or not variables.is_name(name):
            service.fault(_KEY, f"{where} is not NAME=VALUE")
            continue
        try:
            scope.defined[name] = _expanded(table.string(value), quote, scope)
        except ValueError as error:
            service.fault(_KEY, f"{where}: {error}")
            scope.defined[name] = variables.STAND_IN
            continue
        if is_first_reader and quote != "'":
            for doubt in doubts.in_env_line(name, value, scope):
                service.warn(_KEY, f"{where}: {doubt}")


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
