"""Results go to standard output; notes and errors to standard error."""

import re
import sys
from collections.abc import Iterable
from time import monotonic

import click

from pgmlang.errors import Error
from pgmlang.session import Result
from pgmlang.ui.render import render

_LABELS = {"error:": "red", "hint:": "green", "note:": "blue"}


class Progress:
    """Shows how a long statement is going: in place on a terminal, and as an occasional line elsewhere."""

    def __init__(self) -> None:
        self._next = 0.0
        self._is_showing = False

    def __call__(self, text: str) -> None:
        now, is_terminal = monotonic(), sys.stderr.isatty()
        if not self._next:
            self._next = now + (1 if is_terminal else 10)
        elif now >= self._next:
            click.echo(f"\r{text}\x1b[K" if is_terminal else text, err=True, nl=not is_terminal)
            self._next, self._is_showing = now + (0.2 if is_terminal else 10), is_terminal

    def clear(self) -> None:
        if self._is_showing:
            click.echo("\r\x1b[K", err=True, nl=False)
        self._next, self._is_showing = 0.0, False


progress = Progress()


def show(results: Iterable[Result], as_json: bool = False, with_source: bool = True) -> int:
    """Print each result as it comes, and give their number."""
    shown, was_table = 0, False
    for result in results:
        text = result.to_json() if as_json else render(result, sys.stdout.isatty(), with_source)
        progress.clear()
        is_table = "\n" in text
        click.echo(f"\n{text}" if shown and (is_table or was_table) else text)
        shown, was_table = shown + 1, is_table
    progress.clear()
    return shown


def report(message: Error | str) -> None:
    """An error or a note. Quoted source lines are indented, and take no colour."""
    progress.clear()
    label = re.compile(r"^(\S.*?: )??(error:|hint:|note:)", re.M)
    coloured = label.sub(lambda m: (m[1] or "") + click.style(m[2], fg=_LABELS[m[2]], bold=True), str(message))
    click.echo(coloured, err=True)
