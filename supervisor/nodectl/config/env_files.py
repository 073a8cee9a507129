"""Reads env files: NAME=VALUE lines, as shells, systemd and Docker Compose use them."""

import functools
import io
import re
from typing import NamedTuple

from nodectl.config import files, table, variables
from nodectl.config.table import Table
from nodectl.config.variables import Scope

_KEY = "env_file"
_DOLLAR = r"`|\$[\w($!?#*@-]"
_UNLIKE_A_SHELL = {
    "'": re.compile(r"\\[\\']"),
    '"': re.compile(rf"""\\['abfnrtv$`\n]|{_DOLLAR}"""),
    "": re.compile(rf"""[\\'";]|{_DOLLAR}|^~[^/]|:~|\s[A-Za-z_]\w*+="""),
}
"""For each kind of quotes around a value, what `sh` and python-dotenv would read differently."""
_FIXES = (
    "put the value in single quotes just as it is meant; for a variable, write ${NAME}",
    "put the value in double quotes, and write each backslash twice",
)
_CAUSES = {"\\": "backslash", "$": "dollar sign", "`": "backquote", ";": "semicolon"}


class _File(NamedTuple):
    path: str
    optional: bool = False


class _Line(NamedTuple):
    number: int
    name: str
    value: str | None
    written: str
    """All that follows the equals sign."""


def read(service: Table, scope: Scope) -> None:
    """Define the variables of the service's env files in `scope`."""

    def named(value: object) -> list[_File]:
        if isinstance(value, list):
            return [_file(item, scope) for item in value]
        return [_file(value if isinstance(value, dict) else table.string(value), scope)]

    for path, optional in service.get(_KEY, named, []):
        try:
            _define(service, path, files.read_text(path), scope)
        except files.MissingFileError as error:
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
    if path not in service.notes.files:
        service.notes.files[path] = files.checksum(content)
    for number, name, value, written in _parse(content):
        where = f"{path}: line {number}"
        if value is None or not variables.is_name(name) or name.endswith("+"):
            service.fault(_KEY, f"{where} is not NAME=VALUE")
            continue
        try:
            scope.defined[name] = _expanded(table.string(value), written, scope)
        except ValueError as error:
            service.fault(_KEY, f"{where}: {error}")
            scope.defined[name] = variables.STAND_IN


def _expanded(value: str, written: str, scope: Scope) -> str:
    quote = written[:1] if written[:1] in ("'", '"') else ""
    quoted = (
        re.match(rf"(?s){quote}((?:\\.|[^{quote}\\])*+){quote}(\S?)", written) if quote else None
    )
    body = quoted[1] if quoted else value
    if quote == '"':
        body = re.sub(r'\\[\\"]', "_", body)  # `sh` and python-dotenv agree on these two escapes.
    if (found := _UNLIKE_A_SHELL[quote].search(body)) or (quoted and quoted[2]):
        cause = _CAUSES.get(found[0][0]) if found else None
        what, fix = f"its {cause}" if cause else "it", _FIXES[quote == "'"]
        raise ValueError(f"a shell would read {what} in another way ({fix})")
    if quote == "'":
        return variables.fitting(value)
    return scope.expand(value) if quote else scope.word(value)


@functools.lru_cache(maxsize=8)  # Each replica reads the same files.
def _parse(content: str) -> list[_Line]:
    from dotenv.parser import parse_stream  # Imported late: most configs have no env file.

    lines = []
    for binding in parse_stream(io.StringIO(content)):
        if binding.key or binding.error:
            source = binding.original.string
            number = binding.original.line + source[: -len(source.lstrip())].count("\n")
            written = source.partition("=")[2].lstrip()
            lines.append(_Line(number, binding.key or "", binding.value, written))
    return lines
