"""Words for people: durations, sizes, signals, and other programs' text made safe to show."""

import functools
import re
import shlex
import signal
from collections.abc import Iterable, Sequence

# Every pattern begins only at the start of a word and never gives back what a value took, which
# keeps the time linear. A quote that is not closed runs to the end: the text may have been cut.
_START = r"(?<![\w.-])"
_SECRET = (
    r"[\w.-]*(?:passw(?:or)?d|passphrase|secret|token|credentials?|(?:api|access|private)[_-]?key"
    r"|(?<=[_-])(?:(?:require)?pass|pwd|(?:master)?auth))(?:[_-](?:key|value|string))?"
)
_QUOTED = r"""(?:"(?:\\.|[^"\\])*+"?|'[^']*+'?|\\"(?:(?!\\").)*+(?:\\")?)"""
_WORD = rf"""(?:{_QUOTED}|\\.|[^\s"'\\])++"""
_SECRET_FLAG = rf"(?=-)(?!--no-){_SECRET}"
_SECRET_ASSIGNMENT = rf"((?:[\w.-]+=)?{_SECRET}=).+"
_SCRIPT_FLAG = re.compile(r"-[a-z]{0,3}c")
_SECRETS_IN_TEXT = (
    rf"({_START}{_SECRET}=){_WORD}",
    rf"({_START}{_SECRET} ?= ?){_QUOTED}",
    rf"""({_START}{_SECRET}\\?["'] *+: *+)(?:{_QUOTED}|[\w.+-]++)""",
    rf"({_START}{_SECRET_FLAG}(?:\s|\\\n)++)(?!--){_WORD}",
    rf"""({_START}{_SECRET_FLAG}["'], *+)(?!.--){_QUOTED}""",
    rf"""({_START}(?:(?=x-|private-){_SECRET}|password|api[_-]?key): *+)[^\s"']++""",
    r"(\b(?:Bearer|Authorization: *+(?:Basic|Token)) ++)(?!tokens?\b)[\w.~+/=-]++",
    r"(://[^\s/:@]*+:)[^\s/]+(?=@)",
    r"(https?://)[\w-]{20,}+(?=@)",
)
_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """Compile at first use, so that `status`, which masks nothing, starts sooner."""
    return re.compile(pattern, re.IGNORECASE | re.DOTALL)


def mask(text: str) -> str:
    """Hide the values of passwords and tokens."""
    for pattern in _SECRETS_IN_TEXT:
        text = _compiled(pattern).sub(r"\1***", text)
    return text


def printable(text: str) -> str:
    """Return one line that cannot move the cursor, colour or retitle a terminal."""
    if text.isprintable():
        return text
    text = _COLOUR.sub("", text).replace("\t", " ")
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def command_line(argv: Sequence[str]) -> str:
    words: list[str] = []
    for previous, word in zip(["", *argv], argv, strict=False):
        if _compiled(_SECRET_FLAG).fullmatch(previous) and not word.startswith("--"):
            words.append("***")
        elif not _SCRIPT_FLAG.fullmatch(previous) and (
            assignment := _compiled(_SECRET_ASSIGNMENT).fullmatch(word)
        ):
            words.append(f"{assignment[1]}***")
        else:
            # The first word is left bare: a process that sets its title puts all of it there.
            quoted = words and (not word or " " in word)
            words.append(shlex.quote(mask(word)) if quoted else mask(word))
    return printable(" ".join(words))


def suggest(word: str, choices: Iterable[str]) -> str:
    import difflib  # Imported here, since only a mistyped name needs it.

    spellings = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), spellings, 1)
    return f' (did you mean "{spellings[close[0]]}"?)' if close else ""


def no_such_service(word: str, known: Iterable[str]) -> str:
    return printable(f'no service is named "{word}"{suggest(word, known)}')


def last_lines(output: str, most: int = 20) -> list[str]:
    # Where a progress bar has rewritten a line, keep only its last state.
    lines = [line.rstrip().rpartition("\r")[2] for line in output.split("\n") if line.strip()]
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
    if 0.0005 < seconds < 0.0995:
        return f"{seconds * 1000:.0f}ms"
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
