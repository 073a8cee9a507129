"""Reads TOML tables key by key, and collects every fault.

A fault is one error in the config. A schema library would stop at the first. The parsers at the end
of this file take a TOML value, and raise ValueError with a message for the user.
"""

import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar, overload

from nodectl.core import text

T = TypeVar("T")
D = TypeVar("D")

_MOST_HINTS = 100
_SHORTEST_SECRET = 6


class ConfigError(Exception):
    """The faults of a config, one a line."""

    def __init__(self, faults: Iterable[str]) -> None:
        self.faults = for_people(faults)
        super().__init__("\n".join(self.faults))


@dataclass
class Notes:
    """What reading a config finds beside its specs and its faults."""

    warnings: list[str] = field(default_factory=list)
    files: dict[str, int | None] = field(default_factory=dict)
    """The checksum of each file that was read, by its path, as in `Sources.files`."""
    used: dict[str, str] = field(default_factory=dict)
    """Maps the value of each substituted variable to its name, to keep secrets out of faults."""

    def without_secrets(self, message: str) -> str:
        """Return the message with each variable's name in place of its value."""
        for value in sorted(self.used, key=len, reverse=True):
            for form in (repr(value)[1:-1], value.strip(), os.path.normpath(value)):
                if len(form) >= _SHORTEST_SECRET:
                    message = message.replace(form, f"${{{self.used[value]}}}")
        return text.mask(message)


def for_people(messages: Iterable[str]) -> list[str]:
    """Return each message once, as one line of bounded length."""
    return [text.printable(_abridged(message)) for message in dict.fromkeys(messages)]


def _abridged(fault: str) -> str:
    """Cut the middle out of a long fault. Its start says where it is, and its end how to fix it."""
    return fault if len(fault) <= 1000 else f"{fault[:700]}…{fault[-200:]}"


class Decimal(float):
    """A TOML float that keeps its spelling, so that `VERSION = 3.10` does not become "3.1"."""

    def __init__(self, written: str) -> None:
        self._written = written.replace("_", "")

    def __repr__(self) -> str:
        return self._written


class Table:
    """A TOML table. It notes which keys are read, and adds faults to the whole file's list."""

    def __init__(
        self,
        data: dict[str, Any],
        file: str,
        path: str,
        faults: list[str],
        notes: Notes | None = None,
    ) -> None:
        self.data = data
        self.notes = notes or Notes()
        self._file = file
        self._path = path
        self._faults = faults
        self._asked: set[str] = set()
        self._tables: dict[str, Table] = {}

    def fault(self, key: str, message: str) -> None:
        """Record a fault of a key, or with "" of the table itself. Secrets are masked."""
        message = self.notes.without_secrets(message)
        self._faults.append(": ".join(filter(None, [self._file, self._where(key), message])))

    def warn(self, key: str, message: str) -> None:
        """Record that a key is valid, but may not do what its writer meant."""
        self.notes.warnings.append(f"{self._where(key)}: {message}")

    def _where(self, key: str) -> str:
        return ".".join(filter(None, [self._path, key]))

    def fault_outside(self, message: str) -> None:
        """Record a fault of a flag or an environment variable, without naming the file."""
        self._faults.append(message)

    def refuse(self, message: str) -> NoReturn:
        """Record a fault and raise `ConfigError` at once, for a config too large to read on."""
        self.fault("", message)
        raise ConfigError(self._faults)

    @property
    def fault_count(self) -> int:
        """The number of faults in the whole file so far."""
        return len(self._faults)

    def hint(self, word: str, choices: Iterable[str]) -> str:
        """A "did you mean" for a misspelt word, or nothing."""
        # The search is slow, and nobody reads the hints of a thousand faults.
        return text.suggest(word, choices) if self.fault_count < _MOST_HINTS else ""

    @overload
    def get(self, key: str, parse: Callable[[Any], T]) -> T | None: ...
    @overload
    def get(self, key: str, parse: Callable[[Any], T], default: D) -> T | D: ...
    def get(self, key: str, parse: Callable[[Any], object], default: object = None) -> object:
        """The parsed value, or `default` if the key is missing or `parse` finds a fault."""
        self._asked.add(key)
        if key not in self.data:
            return default
        try:
            return parse(self.data[key])
        except ValueError as error:
            self.fault(key, str(error))
            return default

    def table(self, key: str, parse: Callable[[Any], dict[str, Any]] | None = None) -> "Table":
        """The table under `key`. It is empty if the key is missing."""
        if key not in self._tables:
            path = f"{self._path}.{key}" if self._path else key
            data = self.get(key, parse or mapping, {})
            self._tables[key] = Table(data, self._file, path, self._faults, self.notes)
        return self._tables[key]

    def close(self) -> None:
        """Record a fault for each key that was never read, here and in nested tables."""
        for key in [key for key in self.data if key not in self._asked]:
            hint = self.hint(key, self._asked) or f" (known: {', '.join(sorted(self._asked))})"
            self.fault("", f'unknown key "{key}"{hint}')
        for table in self._tables.values():
            table.close()

    def keys(self) -> set[str]:
        """The dotted paths of all keys that were read, here and in nested tables."""
        below = {key for table in self._tables.values() for key in table.keys()}  # noqa: SIM118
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
    """Parse text, a number or a boolean, and return it as it was written."""
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value) if isinstance(value, int | float) else string(value)


def strings(value: object) -> list[str]:
    """Parse a list, or one string as a list of one."""
    return [scalar(item) for item in value] if isinstance(value, list) else [string(value)]


def whole(least: int) -> Callable[[object], int]:
    """Return a parser of whole numbers from `least` up."""

    def parse(value: object) -> int:
        digits = str(float(value) if isinstance(value, float) else value).strip().removesuffix(".0")
        if not (digits.isascii() and digits.isdigit() and least <= int(digits) < 1 << 63):
            written = f'"{value}"' if isinstance(value, str) else repr(value)
            raise ValueError(f"expected a whole number from {least} up, not {written}")
        return int(digits)

    return parse


def positive(value: object) -> float:
    """Parse a duration that is longer than 0, into seconds."""
    if (seconds := text.parse_duration(value)) <= 0:
        raise ValueError("must be longer than 0")
    return seconds


def choice(choices: Collection[str]) -> Callable[[object], Any]:
    """Return a parser of one of these words. It ignores case, and takes "_" for "-"."""

    def parse(value: object) -> str:
        word = scalar(value).strip().lower().replace("_", "-")
        if word not in choices:
            raise ValueError(
                f'"{scalar(value)}" is none of {", ".join(choices)}{text.suggest(word, choices)}'
            )
        return word

    return parse
