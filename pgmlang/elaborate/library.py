"""The standard library: one template in each file of `stdlib/`."""

from functools import cache
from importlib.resources import files

from pgmlang.errors import Source, raise_all
from pgmlang.syntax import tree
from pgmlang.syntax.parser import parse


def library_names() -> list[str]:
    return sorted(f.name.removesuffix(".pgm") for f in files("pgmlang.stdlib").iterdir() if f.name.endswith(".pgm"))


@cache
def from_library(name: str) -> tree.Template:
    text = files("pgmlang.stdlib").joinpath(f"{name}.pgm").read_text(encoding="utf-8")
    (template,), errors = parse(Source(f"stdlib/{name}.pgm", text, is_library=True))
    raise_all(errors)
    assert isinstance(template, tree.Template)
    return template
