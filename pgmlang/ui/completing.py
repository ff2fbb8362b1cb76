"""Completes functions, names, and the states of the variable at hand."""

import re
from collections.abc import Callable, Iterable, Iterator

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from pgmlang.session import KEYWORDS, METHODS, USAGES, Session

_BESIDE = re.compile(r"(`[^`]+`|[\w.]+)(?:\[[^]]*\])?\s*(?:==?|!=|(?:in|~)\s*\{[^}]*)\s*$")


class Words(Completer):
    def __init__(self, session: Callable[[], Session], commands: Iterable[str]) -> None:
        self._session, self._commands = session, list(commands)

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        line, names = document.current_line_before_cursor, self._session().names()
        closed = re.match(r'(?:`[^`]*`|"[^"]*"|[^`"])*', line)
        is_open = closed is not None and closed.end() < len(line)
        word = line[closed.end() :] if closed and is_open else re.split(r"[^\w.]", line)[-1]
        beside = _BESIDE.search(line[: len(line) - len(word)])
        if re.fullmatch(r":\w*", line):
            word, choices = line, dict.fromkeys(self._commands, "")
        elif path := re.search(r'(?:^:(?:load|save) +|(?:import |read\(|compare\()")([^"]*)$', line):
            yield from PathCompleter(expanduser=True).get_completions(Document(path[1]), complete_event)
            return
        elif re.search(r"\busing +\w*$", line):
            asked = [name for name in re.findall(r"(\w+)\(", line) if METHODS.get(name)]
            choices = dict.fromkeys(METHODS[asked[-1]] if asked else (), "")
        elif beside and names.get(beside[1]):
            choices = dict.fromkeys(names[beside[1]], "")
        else:
            calls = {name + "(" * (not line.startswith(":")): usage for name, usage in USAGES.items()}
            choices = dict.fromkeys(names, "") | calls | dict.fromkeys(sorted(KEYWORDS), "")
        for choice, meta in choices.items():
            if choice.lstrip('`"').casefold().startswith(word.lstrip('`"').casefold()):
                yield Completion(choice, -len(word), display_meta=meta)
