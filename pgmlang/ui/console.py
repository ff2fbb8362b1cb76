"""Results go to standard output; notes and errors to standard error."""

import re
import sys
from collections.abc import Iterable

import click

from pgmlang.errors import Error
from pgmlang.interpreter import Result
from pgmlang.ui.render import render

_LABELS = {"error:": "red", "hint:": "green", "note:": "blue"}


def show(results: Iterable[Result], as_json: bool = False, with_source: bool = True) -> int:
    """Print each result as it comes, and give their number."""
    shown, was_table = 0, False
    for result in results:
        text = result.to_json() if as_json else render(result, sys.stdout.isatty(), with_source)
        is_table = "\n" in text
        click.echo(f"\n{text}" if shown and (is_table or was_table) else text)
        shown, was_table = shown + 1, is_table
    return shown


def report(message: Error | str) -> None:
    """An error or a note. Quoted source lines are indented, and take no colour."""
    label = re.compile(r"^(\S.*?: )??(error:|hint:|note:)", re.M)
    coloured = label.sub(lambda m: (m[1] or "") + click.style(m[2], fg=_LABELS[m[2]], bold=True), str(message))
    click.echo(coloured, err=True)
