"""The manual, kept in step with the code."""

import re

import click
import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import ROOT, SLEEP
from manual import DOCS, first_column, quoted, sections
from nodectl import client
from nodectl.cli.app import nodectl
from nodectl.core.exits import Kind
from nodectl.core.records import DeathTally
from nodectl.core.service import Phase
from nodectl.ray import observer


def commands(group=nodectl, prefix=""):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


def long_options(command):
    return {name for option in command.params for name in option.opts if name.startswith("--")}


def test_the_reference_has_every_command_and_option_and_no_other():
    page = sections("commands.md")

    def options_in(text):
        return {word.split()[0] for word in quoted(text) if re.match(r"--\w", word)}

    shared = options_in(page["Options of every command"])
    assert shared == long_options(nodectl) - {"--version"}
    documented = {
        title.strip("`"): options_in(text) for title, text in page.items() if title[0] == "`"
    }
    assert documented == {name: long_options(command) - shared for name, command in commands()}


@pytest.mark.parametrize(("name", "command"), [("", nodectl), *commands()])
def test_each_help_has_an_example_of_its_command(name, command):
    examples = command.get_help(click.Context(command)).partition("Example:")[2]
    assert f"nodectl {name}" in examples.partition("Options:")[0]


def test_no_summary_is_cut_short(node):
    assert "...\n" not in node("--help").stdout.partition("Commands:")[2]


def test_the_reference_has_every_metric(node):
    node.start(one=SLEEP)
    names = {family.name for family in text_string_to_metric_families(node.http("/metrics")[1])}
    ray = {"joined": True, "store": {"used": 0, "capacity": 1}}
    names |= {
        f"nodectl_{metric.name}"
        for metric in [
            *observer.metrics(ray),
            *observer.usage_metrics({}),
            observer._deaths_metric(DeathTally()),
        ]
    }
    documented = first_column(sections("api.md")["Metrics"])
    assert {f"nodectl_{name.removesuffix('_total')}" for name in documented} == names


def test_the_reference_has_every_field_state_and_kind_of_exit(node):
    page = sections("api.md")
    fields = {*client.Status.__annotations__, *client.Service.__annotations__}
    assert first_column(page["Status"]) == fields | set(Kind) | {"kind"}
    assert quoted(page["Status"]) >= {*Phase, *client.Exit.__annotations__}
    assert quoted(page["The control API"]) >= set(client.Process.__annotations__)
    node.start(one=SLEEP)
    assert first_column(page["Results"]) >= set(node.json("stop")["services"][0])


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *DOCS.rglob("*.md")], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
