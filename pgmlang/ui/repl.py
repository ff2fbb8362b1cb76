"""The interactive prompt."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

import click
from platformdirs import user_state_path
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from pgmlang.errors import Error, Source
from pgmlang.interpreter import Session, is_unfinished
from pgmlang.ui.console import report, show

_GREETING = "pgmlang. Enter runs a finished statement, Alt+Enter adds a line, and Ctrl-D leaves."
_HELP = """Declare:  var Rain, Wet : {yes, no}   P(Rain) = [0.2, 0.8]   P(Wet = yes | Rain) = {yes: 0.9, no: 0.1}
Ask:      P(Rain | Wet = yes)   marginals(all)   argmax(all)   observe(Wet = yes)   forget(all)
Learn:    let d = read("file.csv")   var all from d   Rain -> Wet   fit(d)
The manual is in the project's docs folder."""
_LEAVING = {"exit", "quit", "exit()", "quit()", ":quit", ":q"}


def converse(session: Session) -> bool:
    """Run inputs until there are no more, and say whether all went well."""
    if not sys.stdin.isatty():
        failures = sum(not _run(session, Source("<stdin>", text), with_source=True) for text in _piped())
        return failures == 0
    click.echo(_GREETING)
    for number, text in zip(count(1), _typed()):
        _run(session, Source(f"<input {number}>", text), with_source="\n" in text.strip() or ";" in text)
    return True


def _run(session: Session, source: Source, with_source: bool) -> bool:
    try:
        show(session.stream(source), with_source=with_source)
    except Error as error:
        report(error)
    except KeyboardInterrupt:
        report("interrupted: that statement changed nothing")
    else:
        return True
    return False


def _piped() -> Iterator[str]:
    """Whole statements, each after as many line ends as came before it, so that errors give true lines."""
    before, text = 0, ""
    for line in sys.stdin:
        continues = line.split()[:1] in (["then"], ["else"], ["for"], ["where"], ["using"], [], ["#"])
        if text and not continues and not is_unfinished(text):
            yield "\n" * before + text
            before, text = before + text.count("\n"), ""
        text += line
    yield "\n" * before + text


def _typed() -> Iterator[str]:
    keys = KeyBindings()

    @keys.add("enter")
    def _(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        is_insisting = buffer.text.rstrip(" ").endswith("\n\n")
        if is_unfinished(buffer.text) and not is_insisting:
            buffer.newline()
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.newline()

    prompt: PromptSession[str] = PromptSession(
        "pgm> ", multiline=True, prompt_continuation=" ... ", key_bindings=keys, history=_history()
    )
    while True:
        try:
            text = prompt.prompt()
        except KeyboardInterrupt:
            prompt.default_buffer.append_to_history()
            continue
        except EOFError:
            return
        if text.strip() in _LEAVING:
            return
        if text.strip() in ("help", "help()", "?"):
            click.echo(_HELP)
            continue
        yield text


def _history() -> History:
    with suppress(OSError):
        path = user_state_path("pgmlang", ensure_exists=True) / "history"
        path.touch(mode=0o600)
        return FileHistory(path)
    return InMemoryHistory()
