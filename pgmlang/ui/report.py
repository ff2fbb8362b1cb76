"""A run as one self-contained page: the graph, and each statement beside its result and its plot."""

from __future__ import annotations

from html import escape

from pygments import highlight
from pygments.formatters import HtmlFormatter

from pgmlang.session import Result, Session
from pgmlang.ui.lexer import PgmLexer

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: white }
body { margin: 2em auto; max-width: 78em; padding: 0 1em }
section { display: grid; grid-template-columns: minmax(0, 2fr) minmax(0, 3fr); gap: 1.5em }
section { border-top: 1px solid #ddd; padding: 1em 0 }
section > div, figure { overflow: auto; max-height: 85vh; margin: 0 }
pre { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere } .highlight { background: none !important }
table { border-collapse: collapse; font-variant-numeric: tabular-nums } small { color: #666 }
th, td { text-align: left; vertical-align: top; padding: 0 1em 0 0 } th { font-weight: 500; color: #456 }
figure img { display: block; max-width: 100% } figure input:checked ~ img { max-width: none }
@media (max-width: 50em) { section { display: block } }
"""
_LONGEST_CODE = 20_000


class Report:
    """A page in the making. `program` is the text that is run, whose declarations stand between the results."""

    def __init__(self, title: str, program: str, session: Session) -> None:
        self.title, self.session, self._sections = title, session, list[str]()
        self._lines, self._done = program.splitlines(), 0

    def add(self, result: Result) -> Result:
        code, end = result.source, result.line + result.source.count("\n")
        if self._done < end <= len(self._lines) and result.source in "\n".join(self._lines[result.line - 1 : end]):
            code, self._done = "\n".join(self._lines[self._done : end]), end
        self._add(code, _figure(self.session.picture(result)) + result._repr_html_())
        return result

    def _add(self, code: str, output: str) -> None:
        if len(code) >= _LONGEST_CODE:
            code = f"{code[: _LONGEST_CODE // 2]}\n# ...\n{code[-_LONGEST_CODE // 2 :]}"
        coloured = highlight(code, PgmLexer(), HtmlFormatter())
        self._sections.append(f"<section><div>{coloured}</div><div>{output}</div></section>")

    def page(self, error: Exception | None = None) -> str:
        """The whole HTML. `error` is what stopped the run."""
        if (rest := "\n".join(self._lines[self._done :])).strip() or error:
            self._add(rest, f"<pre>{escape(str(error))}</pre>" if error else "")
        policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
        head = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        head += f'<meta name="viewport" content="width=device-width"><title>{escape(self.title)}</title>'
        style = f"<style>{_STYLE}{HtmlFormatter().get_style_defs('.highlight')}</style>"
        body = f"<h1>{escape(self.title)}</h1>{_figure(self.session.picture())}{''.join(self._sections)}"
        return f"<!doctype html>\n<html><head>{head}{style}</head><body>{body}</body></html>\n"


def _figure(image: str) -> str:
    """An image in its frame. A large one is fitted to the page, with a switch for its full size."""
    switch = '<input type="checkbox" title="full size"> <small>full size</small>' * (len(image) > 40_000)
    return f"<figure>{switch}{image}</figure>" if image else ""
