"""The patterns of `process` probes: regular expressions whose cost is bounded.

This uses `regex` because a search with `re` has no timeout, and holds the GIL throughout.
"""

import itertools

import regex

LONGEST_SEARCH = 0.1
"""The timeout, in CPU seconds, for the search of one command line."""
_LONGEST_PATTERN = 200
_ESCAPE_OR_SET = r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]"
_REPEATS = "*+{"


def checked(pattern: str) -> str:
    """Return the pattern, or raise ValueError if it is invalid, too costly or matches any text."""
    if len(pattern) > _LONGEST_PATTERN:
        raise ValueError(f"is longer than {_LONGEST_PATTERN} characters; a part of it will do")
    bare = regex.sub(_ESCAPE_OR_SET, "_", pattern)
    if _nests_repeats(bare) or regex.search(r"\{\d{4}", bare):
        raise ValueError(
            f'"{pattern}" could run for ever; do not repeat a repeat, as in (a+)+, or count to 1000'
        )
    try:
        matches_nothing = regex.search(pattern, "", timeout=LONGEST_SEARCH)
    except Exception as error:  # Beside its own error, `regex` raises RuntimeError and others.
        raise ValueError(f'"{pattern}" is not a regular expression: {error}') from None
    if matches_nothing:
        raise ValueError(f'"{pattern}" needs no text to match, so it tells no processes apart')
    return pattern


def _nests_repeats(bare: str) -> bool:
    has_repeat = [False]  # For each group that is open.
    for char, following in itertools.pairwise(bare + "_"):
        if char == "(":
            has_repeat.append(False)
        elif char == ")" and len(has_repeat) > 1:
            if (inner := has_repeat.pop()) and following in _REPEATS:
                return True
            has_repeat[-1] |= inner
        elif char in _REPEATS:
            has_repeat[-1] = True
    return False


def is_in(pattern: str, line: str) -> bool:
    """Return whether the pattern matches a part of the line. Raises `TimeoutError`."""
    return regex.search(pattern, line, timeout=LONGEST_SEARCH, concurrent=True) is not None
