"""The option `checkpoint`: finds what a run depends on, so that it resumes only as the same run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256

from pgmlang.calls.saving import program_text
from pgmlang.data.stream import Stream
from pgmlang.elaborate import values
from pgmlang.elaborate.values import Value
from pgmlang.execution.checkpoint import NO_CHECKPOINT, Checkpoint, CheckpointFile
from pgmlang.ir.data import Data
from pgmlang.ir.learned import Learned
from pgmlang.runtime.call import Invocation
from pgmlang.runtime.declared import Declared
from pgmlang.syntax import tree


@contextmanager
def checkpoint_of(call: Invocation, declared: Declared, data: Data) -> Iterator[Checkpoint]:
    """The file stays when the run ends, so that a program stopped later on need not do this again."""
    if "checkpoint" not in (options := call.options):
        yield NO_CHECKPOINT
        return
    from importlib.metadata import version

    (method, method_options), lets = call.method, call.runtime.state.lets
    given = {name: node for name, node in (options | method_options).items() if name != "checkpoint"}
    texts = sorted((name, "".join(node.span.text.split())) for name, node in given.items())
    named = [
        lets[name].value if name in lets else None for node in given.values() for name in sorted(tree.names_in(node))
    ]
    plain = _plain(named)
    # What an earlier fit found matters only if this one starts from it, or keeps it in a written table.
    is_afresh = "resume" not in options and not any(table.replaces for table in declared.learned.tables.values())
    subjects = {
        "another version of pgmlang": version("pgmlang"),
        "another kind of call": call.node.name.text,
        "another model": program_text(declared.with_learned(Learned()) if is_afresh else declared),
        "other data, or data cut into other pieces": _data_digest(data),
        "other options, seed or memory": repr((method, texts, plain, call.fixed_seed(), call.budget)),
    }
    digests = {name: sha256(text.encode(errors="replace")).hexdigest() for name, text in subjects.items()}
    checkpoint = CheckpointFile(call["checkpoint"], digests)
    yield checkpoint
    checkpoint.write()


def _plain(value: Value) -> object:
    if isinstance(value, list):
        return [_data_digest(item) if isinstance(item, Data) else _plain(item) for item in value]
    return values.to_python(value) if values.is_plain(value) else None


def _data_digest(data: Data) -> str:
    if isinstance(data, Stream):
        return "".join(data.map(_data_digest))
    digest = sha256(repr((data.weight, data.by)).encode())
    for name, codes, levels, numbers, _ in data.columns:
        digest.update(repr((name, levels)).encode() + numbers.tobytes())
        digest.update(b"" if codes is None else codes.tobytes())
    return digest.hexdigest()
