"""Words for people: durations, sizes, signals, and other programs' text made safe to show."""

import re
import shlex
import signal
from collections.abc import Iterable, Sequence

_SECRET = r"[\w.-]*(?:passw(?:or)?d|passphrase|secret|token|(?:api|access|private)[_-]?key)"
_NAME = rf"(?<![\w.-]){_SECRET}(?:[_-](?:key|value|string))?"
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s"',&;]\S*)"""
_SECRET_FLAG = re.compile(rf"-{_SECRET}(?:[_-]key)?", re.IGNORECASE)
_SECRET_ASSIGNMENT = re.compile(rf"({_SECRET}(?:[_-]key)?=).+", re.IGNORECASE | re.DOTALL)
_SECRETS_IN_TEXT = (
    re.compile(rf"""({_NAME}["']?(?:=|(?<=["']): ?)){_VALUE}""", re.IGNORECASE),
    re.compile(rf"((?<!\S)-{_SECRET}(?:[_-]key)? +)(?!-){_VALUE}", re.IGNORECASE),
    re.compile(r"(\b(?:Bearer|Authorization: Basic) +)[\w.~+/=-]+", re.IGNORECASE),
    re.compile(r"(://[^\s/:@]*:)[^\s/]+(?=@)"),
)
_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


def mask(text: str) -> str:
    """Hide the values of passwords and tokens."""
    for pattern in _SECRETS_IN_TEXT:
        text = pattern.sub(r"\1***", text)
    return text


def printable(text: str) -> str:
    """One line that cannot move the cursor, colour or retitle a terminal."""
    if text.isprintable():
        return text
    text = _COLOUR.sub("", text).replace("\t", " ")
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def command_line(argv: Sequence[str]) -> str:
    words: list[str] = []
    for previous, word in zip(["", *argv], argv, strict=False):
        if _SECRET_FLAG.fullmatch(previous) and not word.startswith("--"):
            words.append("***")
        elif assignment := _SECRET_ASSIGNMENT.fullmatch(word):
            words.append(f"{assignment[1]}***")
        else:
            # The first word is left bare: a process that sets its title puts all of it there.
            quoted = words and (not word or " " in word)
            words.append(shlex.quote(mask(word)) if quoted else mask(word))
    return printable(" ".join(words))


def suggest(word: str, choices: Iterable[str]) -> str:
    import difflib  # Only a mistake pays for it.

    close = difflib.get_close_matches(word.lower(), list(choices), 1)
    return f' (did you mean "{close[0]}"?)' if close else ""


def no_such_service(word: str, known: Iterable[str]) -> str:
    return printable(f'no service is named "{word}"{suggest(word, known)}')


def last_lines(output: str, most: int = 20) -> list[str]:
    lines = [line.rstrip() for line in output.split("\n") if line.strip()]
    return [shorten(mask(printable(line[:2000])), 400) for line in lines[-most:]]


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: max(most - 1, 0)] + "…"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def duration(seconds: float) -> str:
    seconds = max(seconds, 0)
    if seconds < 59.95:
        return f"{seconds:.1f}s".replace(".0s", "s")
    whole = round(seconds)
    for size, unit, lesser, lesser_unit in ((86400, "d", 3600, "h"), (3600, "h", 60, "m")):
        if whole >= size:
            rest = whole % size // lesser
            return f"{whole // size}{unit}" + (f"{rest}{lesser_unit}" if rest else "")
    return f"{whole // 60}m" + (f"{whole % 60}s" if whole % 60 else "")


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" or count >= 100 else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def listing(items: Sequence[str], most: int = 5) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
