"""Reads the pages of the manual."""

import re

from harness import ROOT

DOCS = ROOT / "docs"


def sections(page):
    parts = re.split(r"(?m)^#+ (.*)\n", (DOCS / "reference" / page).read_text())
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def quoted(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def first_column(text):
    return quoted(" ".join(re.findall(r"(?m)^\| ([^|]*) \|", text)))
