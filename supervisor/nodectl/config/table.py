"""Reads TOML tables key by key, and collects faults where a schema library stops at the first."""

import codecs
import os
import stat
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar, overload

from nodectl.core import text

T = TypeVar("T")
D = TypeVar("D")

LARGEST_FILE = 1 << 20


class ConfigError(Exception):
    def __init__(self, faults: Iterable[str]) -> None:
        self.faults = [text.printable(fault) for fault in dict.fromkeys(faults)]
        super().__init__("\n".join(self.faults))


def read_text(path: str) -> str:
    """A file's text, however an editor saved it. Faults are ValueErrors."""
    try:
        # Without O_NONBLOCK, opening a FIFO would hang.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise ValueError("is not a regular file, so it could not be read again on reload")
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    if len(data) > LARGEST_FILE:
        raise ValueError("is larger than 1 MiB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        decoded = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"is not UTF-8 in line {line}; save it as UTF-8") from None
    return decoded.replace("\r\n", "\n").replace("\r", "\n")


class Table:
    def __init__(self, data: dict[str, Any], file: str, path: str, faults: list[str]) -> None:
        self.data = data
        self._file = file
        self._path = path
        self._faults = faults
        self._asked: set[str] = set()
        self._tables: list[Table] = []

    def fault(self, key: str, message: str) -> None:
        where = ".".join(filter(None, [self._path, key]))
        self._faults.append(": ".join(filter(None, [self._file, where, message])))

    @overload
    def get(self, key: str, parse: Callable[[Any], T]) -> T | None: ...
    @overload
    def get(self, key: str, parse: Callable[[Any], T], default: D) -> T | D: ...
    def get(self, key: str, parse: Callable[[Any], object], default: object = None) -> object:
        """The parsed value. If it is missing or at fault, the default."""
        self._asked.add(key)
        if key not in self.data:
            return default
        try:
            return parse(self.data[key])
        except ValueError as error:
            self.fault(key, str(error))
            return default

    def table(self, key: str) -> "Table":
        path = f"{self._path}.{key}".lstrip(".")
        self._tables.append(Table(self.get(key, mapping, {}), self._file, path, self._faults))
        return self._tables[-1]

    def close(self) -> None:
        """Complain of every key, here and below, that nobody asked for."""
        for key in [key for key in self.data if key not in self._asked]:
            hint = text.suggest(key, self._asked) or f" (known: {', '.join(sorted(self._asked))})"
            self.fault("", f'unknown key "{key}"{hint}')
        for table in self._tables:
            table.close()

    def keys(self) -> set[str]:
        """The paths of all keys asked for, here and below."""
        below = {key for table in self._tables for key in table.keys()}  # noqa: SIM118
        return {f"{self._path}.{key}".lstrip(".") for key in self._asked} | below


def _expected(what: str, value: object) -> ValueError:
    kinds = {bool: "true or false", str: "text", list: "a list", dict: "a table"}
    number = isinstance(value, int | float)
    return ValueError(
        f"expected {what}, not {kinds.get(type(value), value if number else 'a date')}"
    )


def mapping(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _expected("a table", value)
    return value


def boolean(value: object) -> bool:
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    if not isinstance(value, bool):
        raise _expected("true or false", value)
    return value


def string(value: object) -> str:
    if not isinstance(value, str):
        raise _expected("text", value)
    if "\0" in value:
        raise ValueError("holds a NUL character")
    return value


def scalar(value: object) -> str:
    """Text, or a number or boolean as it was written."""
    return str(value).lower() if isinstance(value, int | float) else string(value)


def strings(value: object) -> list[str]:
    return [scalar(item) for item in value] if isinstance(value, list) else [string(value)]


def whole(least: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        digits = str(value).strip().removesuffix(".0")
        if not (digits.isascii() and digits.isdigit() and least <= int(digits) < 1 << 63):
            raise ValueError(f"expected a whole number from {least} up, not {value!r}")
        return int(digits)

    return parse


def choice(choices: Collection[str]) -> Callable[[object], Any]:
    def parse(value: object) -> str:
        word = scalar(value).strip().lower().replace("_", "-")
        if word not in choices:
            raise ValueError(
                f'"{value}" is none of {", ".join(choices)}{text.suggest(word, choices)}'
            )
        return word

    return parse
