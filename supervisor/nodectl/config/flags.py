"""Splits and merges the arguments of `ray start`, without knowing what each flag means."""

from collections.abc import Iterable, Mapping, Sequence

Flag = tuple[str, ...]
"""A flag with its values, as they were typed."""


def split(words: Iterable[str]) -> list[Flag]:
    """Group the words, so that each flag has the values that follow it."""
    flags: list[Flag] = []
    for word in words:
        if flags and not (word.startswith("--") or word == "-v"):
            flags[-1] += (word,)
        else:
            flags.append((word,))
    return flags


def name(flag: Flag) -> str:
    return flag[0].partition("=")[0]


def value(words: Sequence[str], wanted: str) -> str | None:
    """The last value of a flag: "" if it has none, and None if it is not there."""
    for flag in reversed(split(words)):
        if name(flag) == wanted:
            return flag[0].partition("=")[2] or "".join(flag[1:2])
    return None


def without(words: Sequence[str], *names: str) -> tuple[str, ...]:
    """The words, less the named flags and their values."""
    return tuple(word for flag in split(words) if name(flag) not in names for word in flag)


def merge(base: Sequence[str], overrides: Sequence[str]) -> tuple[str, ...]:
    """The words of both. A flag in `overrides` replaces the one of its name in `base`."""
    return *without(base, *map(name, split(overrides))), *overrides


def temp_dir(words: Sequence[str], env: Mapping[str, str]) -> str:
    """Return the folder in which a head makes its session folder."""
    base = env.get("RAY_TMPDIR") or env.get("TMPDIR") or "/tmp"
    return value(words, "--temp-dir") or f"{base.rstrip('/')}/ray"
