"""The interactive prompt."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, takewhile

import click
from platformdirs import user_state_path
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.lexers import PygmentsLexer

from pgmlang.errors import Error, Source, printable
from pgmlang.session import is_unfinished
from pgmlang.ui.completing import Words
from pgmlang.ui.console import report, show
from pgmlang.ui.lexer import PgmLexer
from pgmlang.ui.workbench import COMMANDS, Workbench

_GREETING = "pgmlang. Enter runs a finished statement, Tab completes, :help helps, and Ctrl-D leaves."
_LEAVING = {"exit", "quit", "exit()", "quit()", ":quit", ":q"}


def interact(workbench: Workbench) -> bool:
    """Run inputs until there are no more, and say whether all went well."""
    if not sys.stdin.isatty():
        inputs = takewhile(lambda text: text.strip() not in _LEAVING, _piped())
        return sum(not _run(workbench, Source("<stdin>", text), with_source=True) for text in inputs) == 0
    click.echo(_GREETING)
    for number, text in zip(count(1), _typed(workbench)):
        with_source = "\n" in text.strip() or ";" in text or text.startswith(":")
        _run(workbench, Source(f"<input {number}>", text), with_source)
    return True


def _run(workbench: Workbench, source: Source, with_source: bool) -> bool:
    try:
        show(workbench.run(source), with_source=with_source)
    except Error as error:
        report(error)
    except KeyboardInterrupt:
        report("interrupted: that statement changed nothing")
    else:
        return True
    return False


def _is_unfinished(text: str) -> bool:
    return not text.lstrip().startswith(":") and is_unfinished(text)


def _piped() -> Iterator[str]:
    """Whole statements, each after as many line ends as came before it, so that errors give true lines."""
    before, text = 0, ""
    for line in sys.stdin:
        continues = line.split()[:1] in (["then"], ["else"], ["for"], ["where"], ["using"], [], ["#"])
        if text.lstrip().startswith(":") or (text and not continues and not is_unfinished(text)):
            yield "\n" * before + text
            before, text = before + text.count("\n"), ""
        text += line
    yield "\n" * before + text


def _typed(workbench: Workbench) -> Iterator[str]:
    keys = KeyBindings()

    @keys.add("enter")
    def _(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        is_insisting = buffer.text.rstrip(" ").endswith("\n\n")
        if buffer.complete_state and buffer.complete_state.current_completion:
            buffer.complete_state = None
        elif _is_unfinished(buffer.text) and not is_insisting:
            buffer.newline()
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.newline()

    prompt: PromptSession[str] = PromptSession(
        "pgm> ",
        multiline=True,
        prompt_continuation=" ... ",
        key_bindings=keys,
        history=_history(),
        lexer=PygmentsLexer(PgmLexer),
        completer=Words(lambda: workbench.session, COMMANDS),
        complete_while_typing=False,
    )
    while True:
        given = workbench.session.evidence()
        try:
            text = prompt.prompt(bottom_toolbar=printable(f"given {given}") if given else "no evidence")
        except KeyboardInterrupt:
            prompt.default_buffer.append_to_history()
            continue
        except EOFError:
            return
        if text.strip() in _LEAVING:
            return
        yield ":help" if text.strip() in ("help", "help()", "?") else text


def _history() -> History:
    with suppress(OSError):
        path = user_state_path("pgmlang", ensure_exists=True) / "history"
        path.touch(mode=0o600)
        return FileHistory(path)
    return InMemoryHistory()
