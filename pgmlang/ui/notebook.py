"""The `%%pgm` cell of IPython and Jupyter. Its session is the notebook's variable `pgm`."""

from __future__ import annotations

import sys
from typing import Any
from weakref import WeakKeyDictionary

from pgmlang.errors import Error, Source
from pgmlang.session import Session
from pgmlang.ui.render import render


def install(shell: Any) -> None:
    from IPython.display import display

    running: list[str | None] = [None]  # the cell's id, where the front end gives one
    inputs: WeakKeyDictionary[Session, dict[str, Source]] = WeakKeyDictionary()
    shell.events.register("pre_run_cell", lambda info: running.__setitem__(0, info.cell_id))

    def pgm(line: str, cell: str) -> None:
        """Runs the cell in the session `pgm`, or in the one named after %%pgm, which it makes if need be."""
        name = line.strip() or "pgm"
        if name not in shell.user_ns:
            shell.user_ns[name] = Session(on_note=lambda text: print(text, file=sys.stderr))
        if not isinstance(session := shell.user_ns[name], Session):
            raise _reported(Error(f"{name} is not a session", None, "name another after %%pgm"))
        try:
            earlier, key = inputs.setdefault(session, {}), running[0] or cell
            if key in earlier:
                session.retract(earlier[key])
            earlier[key] = Source("<cell>", cell)
            for result in session.stream(earlier[key]):
                page = result._repr_html_(with_source=True) + session.picture(result)
                display({"text/plain": render(result, is_terminal=False), "text/html": page}, raw=True)
        except Error as error:
            raise _reported(error) from None

    shell.register_magic_function(pgm, "cell")


def _reported(error: Error) -> Exception:
    """The exception that stops a run of all cells, and shows the error's report with no traceback."""
    from IPython.core.error import UsageError

    usage_error: Exception = UsageError(str(error))
    return usage_error
