"""The words of `ray start`, taken apart only as far as merging them needs."""

from collections.abc import Iterable, Sequence

Flag = tuple[str, ...]
"""A flag with its values, as they were typed."""


def split(words: Iterable[str]) -> list[Flag]:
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
    return tuple(word for flag in split(words) if name(flag) not in names for word in flag)


def merge(base: Sequence[str], overrides: Sequence[str]) -> tuple[str, ...]:
    return *without(base, *map(name, split(overrides))), *overrides
