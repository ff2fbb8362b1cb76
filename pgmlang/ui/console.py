"""Results go to standard output; notes and errors to standard error."""

import re
import sys
from collections.abc import Iterable
from time import monotonic
from typing import Any

import click

from pgmlang.errors import Error
from pgmlang.session import Result
from pgmlang.ui.render import render

_LABELS = {"error:": "red", "hint:": "green", "note:": "blue"}


class Progress:
    """Shows how a long statement is going: in place on a terminal, and as an occasional line elsewhere."""

    def __init__(self) -> None:
        self._due = 0.0
        self._bar: Any = None

    def __call__(self, text: str) -> None:
        now, is_terminal = monotonic(), sys.stderr.isatty()
        self._due = self._due or now + (1 if is_terminal else 10)
        if now < self._due:
            return
        self._due = now + (0.2 if is_terminal else 10)
        if not is_terminal:
            click.echo(text, err=True)
        elif self._bar is None:
            from tqdm import tqdm  # most runs end before they need it

            self._bar = tqdm(desc=text, bar_format="{desc}", leave=False)
        else:
            self._bar.set_description_str(text)

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._due, self._bar = 0.0, None


progress = Progress()


def show(results: Iterable[Result], as_json: bool = False, with_source: bool = True) -> int:
    """Print each result as it comes, and give their number."""
    printed, was_table = 0, False
    for result in results:
        text = result.to_json() if as_json else render(result, sys.stdout.isatty(), with_source)
        progress.clear()
        is_table = "\n" in text
        click.echo(f"\n{text}" if printed and (is_table or was_table) else text)
        printed, was_table = printed + 1, is_table
    progress.clear()
    return printed


def report(message: Error | str) -> None:
    """An error or a note. Quoted source lines are indented, and take no colour."""
    progress.clear()
    label = re.compile(r"^(\S.*?: )??(error:|hint:|note:)", re.M)
    coloured = label.sub(lambda m: (m[1] or "") + click.style(m[2], fg=_LABELS[m[2]], bold=True), str(message))
    click.echo(coloured, err=True)
