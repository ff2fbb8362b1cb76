"""The calls that read and write files, and `split`."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from pgmlang.calls.exporting import flat, unmarked
from pgmlang.calls.saving import program_text, session_text, spelt_name
from pgmlang.data.resampling import Population
from pgmlang.data.stream import Stream
from pgmlang.elaborate import values
from pgmlang.elaborate.values import Deferred
from pgmlang.errors import Error, Span, listing
from pgmlang.execution.atomic import write_whole
from pgmlang.execution.forking import require_polars
from pgmlang.execution.paths import expand_home
from pgmlang.formats.writers import WRITERS, written
from pgmlang.ir.answer import Answer
from pgmlang.ir.data import Data
from pgmlang.runtime.call import Invocation
from pgmlang.runtime.declared import Declared
from pgmlang.runtime.registry import built_in
from pgmlang.runtime.state import State
from pgmlang.session.result import frame_of
from pgmlang.syntax import tree


@built_in('read("file.csv")', is_query=False)
def read(call: Invocation) -> Answer:
    (node,), named = call.arguments(
        1, 1, ("weight", "by", "missing", "header", "separator", "decimal", "encoding", "sheet")
    )
    pattern, has_header = call.text(node, "a path"), call.flag(named.pop("header", None), True)
    listed = named.pop("missing", None)
    missing = (
        values.to_python(call.evaluator.constant(listed, "a missing code"))
        if listed and not isinstance(listed, tree.List)
        else None
    )
    if isinstance(listed, tree.List):
        missing = [values.to_python(call.evaluator.constant(item, "a missing code")) for item in listed.items]
    texts = {name: call.text(option, name) for name, option in named.items()}
    if not re.fullmatch(r"[\t -!#-~]", texts.get("separator", ",")):
        raise Error(
            "this cannot be the separator", named["separator"].span, 'write one character, such as ";" or "\\t"'
        )
    if texts.get("decimal", ".") not in (".", ","):
        raise Error("this cannot be the decimal mark", named["decimal"].span, 'write "." or ","')
    if call.runtime.is_check:
        raise Deferred

    require_polars()
    from pgmlang.data import reading, streaming

    codes = [
        str(code).strip() for code in (missing if isinstance(missing, list) else [] if missing is None else [missing])
    ]
    paths = reading.files_matching(node.span.source.folder, pattern)
    options, executor = reading.Options(missing=codes, header=has_header, **texts), call.runtime.engine.executor
    data = streaming.read(paths, options, executor, call.budget.memory_bytes, call.remark, call.runtime.progress)
    call.runtime.note_read(paths)
    return Answer(data, is_inferred=False)


@built_in("split(data, 0.8)", is_query=False)
def split(call: Invocation) -> Answer:
    (node, share), options = call.arguments(2, 2, ("seed",))
    fraction, random = call.number(share, "a share", 0, 1), call.random(options)
    population = Population(call.data(node), call.runtime.state.declared.builder.has_time)
    if population.total < 2:
        hint = "a series is never cut; `by` in `read` tells several apart"
        raise Error("there must be at least two rows, or two series, to split", node.span, hint)
    first = round(fraction * population.total)
    parts = population.deal([first, population.total - first], random)
    return Answer([population.part(counts, random) for counts in parts], is_inferred=False)


def refuse_to_replace(path: Path, state: State, span: Span | None) -> None:
    if path.exists() and any(
        os.path.exists(read) and path.samefile(read) for read in (*state.files, *state.data_files)
    ):
        raise Error(f"{path.name} has been read by this run, so it will not be replaced", span, "choose another name")


def target_of(call: Invocation, node: tree.Expr, extensions: Collection[str]) -> Path:
    path = call.path(node)
    if path.suffix.lower() not in extensions:
        raise Error(
            f"{call.node.name.text} cannot write {path.name}",
            node.span,
            f"the name must end in {listing(extensions).replace(' and ', ' or ')}",
        )
    if call.runtime.is_check:
        raise Deferred
    refuse_to_replace(path, call.runtime.state, node.span)
    return path


@built_in('write(value, "file.csv")', is_query=False)
def write(call: Invocation) -> None:
    (node, target), _ = call.arguments(2, 2)
    if isinstance(node, tree.String) and not isinstance(target, tree.String):
        raise Error("the file's name comes second", node.span, f"write({target.span.brief}, {node.span.brief})")
    answer = call.evaluator.answer(node)
    value, path = answer.value, target_of(call, target, (".csv", ".tsv", ".parquet", ".xlsx"))
    if value is None or not values.is_plain(value):
        raise Error(
            f"this is {values.describe(value)}, which cannot be written", node.span, "write data, or a query's result"
        )
    query = node.name.text if isinstance(node, tree.Call) else None
    _write_table(value if isinstance(value, Data) else values.to_python(value), query, answer.axes, path)


def _write_table(value: Any, query: str | None, axes: tuple[str, ...], path: Path) -> None:
    require_polars()
    from pgmlang.data import writing

    frames = value.map(frame_of, None, ()) if isinstance(value, Stream) else iter([frame_of(value, query, axes)])
    write_whole(path, partial(writing.write, frames, extension=path.suffix.lower()))


@built_in('save("file.pgm")', is_query=False)
def save(call: Invocation) -> None:
    (node,), _ = call.arguments(1, 1)
    declared, path = call.runtime.state.declared, target_of(call, node, (".pgm", *WRITERS))
    save_model(declared, path)
    if note := unmarked(declared.model, declared.learned, path.suffix.lower()):
        call.remark(note)


def save_model(declared: Declared, path: Path) -> None:
    declared.require_current_fit()
    if (extension := path.suffix.lower()) == ".pgm":
        content = program_text(declared).encode()
    elif extension in WRITERS:
        content = written(flat(declared.model, declared.learned, extension), extension).encode()
    else:
        raise Error(f"cannot write {path.name}", None, f"the name must end in one of {listing(['.pgm', *WRITERS])}")
    write_whole(path, lambda scratch: scratch.write_bytes(content))


def save_session(state: State, path: Path) -> None:
    """Data from a plain `read` is read again. Any other could come out differently, so it goes in a file alongside."""
    if path.suffix.lower() != ".pgm":
        hint = 'end it in .pgm; for other formats, write save("f.bif")'
        raise Error(f"a program cannot be called {path.name}", None, hint)
    refuse_to_replace(path, state, None)
    quoted, numbers = partial(json.dumps, ensure_ascii=False), count(1)

    def alongside(data: Data) -> str:
        refuse_to_replace(own := path.with_suffix(f".{next(numbers)}.parquet"), state, None)
        _write_table(data, None, (), own)
        options = [f"{key} = {quoted(column)}" for key, column in (("weight", data.weight), ("by", data.by)) if column]
        return f"read({', '.join([quoted(own.name), *options])})"

    def keep(name: str, value: Data | list[Data]) -> str:
        node = state.texts[name].value
        if (
            isinstance(node, tree.Call)
            and node.name.text == "read"
            and isinstance(file := node.arguments[0], tree.String)
        ):
            moved = os.path.relpath(node.span.source.folder / expand_home(file.text), path.parent)
            return f"let {spelt_name(name)} = {node.span.text.replace(file.span.text, quoted(moved), 1)}"
        text = alongside(value) if isinstance(value, Data) else f"[{', '.join(map(alongside, value))}]"
        return f"let {spelt_name(name)} = {text}"

    content = session_text(state, keep).encode()
    write_whole(path, lambda scratch: scratch.write_bytes(content))
