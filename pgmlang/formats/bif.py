"""Reads the Bayesian Interchange Format: version 0.1, JavaBayes's 0.15, and aGrUM's dialect."""

from __future__ import annotations

import re

import numpy as np

from pgmlang import limits
from pgmlang.errors import Error, Source, Span, count, did_you_mean
from pgmlang.formats.bif_tables import STRING, BifFamily, Tables, span_of, split_names
from pgmlang.formats.imported import Imported, require_decoded
from pgmlang.ir.domain import Domain, spell, state_named
from pgmlang.ir.model import Block, Model, Variables

_COMMENT = re.compile(rf"({STRING})|(?<!:)//[^\n]*|/\*.*?(?:\*/|\Z)", re.S)
# Free text up to a `;`. Some writers leave that out, so a line that begins something else ends it too.
_PROPERTY = rf"\s*+property\b(?:{STRING}|[^;\n]|\n(?!\s*(?:[(}}]|(?:property|type|table|default)\b)))*+;?"
_TYPE = rf'\s*+type\s+discrete\s*\[\s*(?P<count>\d{{1,9}})\s*\]\s*\{{(?P<states>(?:[^{{}}"]++|{STRING})*+)\}}\s*+;?'
_ENTRY = rf'\s*+(?:\((?:[^)"]++|{STRING})*+\)|(?:table|default)\b)[^;]*+;'
_NAME = rf'\s*+(?P<name>(?:[^{{}};"]++|{STRING})*+)\{{'
_END = r"(?P<end>\s*+\}\s*+;?)?"
_NETWORK = re.compile(rf"\s*+network\b{_NAME}(?:{_PROPERTY})*+{_END}", re.I)
_VARIABLE = re.compile(rf"\s*+variable\b{_NAME}(?:{_PROPERTY})*+(?:{_TYPE})?(?:{_PROPERTY})*+{_END}", re.I)
_FAMILY = re.compile(
    rf'\s*+(?P<head>probability\s*+\((?P<scope>(?:[^)"{{]++|{STRING})*+)\))\s*+\{{'
    rf"(?P<body>(?:{_ENTRY}|{_PROPERTY})*+){_END}",
    re.I,
)
_OBSERVED = re.compile(r'property\s+"?observed\s+([^=";]+?)\s*"?\s*;')
_PROPERTIES = re.compile(rf"({_ENTRY})|{_PROPERTY}", re.I)


def read(source: Source) -> Imported:
    return _Reader(source).read()


def _blanked(match: re.Match[str]) -> str:
    """Spaces of the same length, so that places hold; but what the first group matched stays."""
    return match[1] or " " * len(match[0])


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source, self.text = source, source.text
        if "/" in self.text:
            self.text = _COMMENT.sub(_blanked, self.text)
        self.blocks: dict[str, Block] = {}
        self.domains: dict[tuple[str, ...], Domain] = {}
        self.remarks: list[tuple[str, Span]] = []

    def read(self) -> Imported:
        text, at, families = self.text, 0, []
        while True:
            if match := _FAMILY.match(text, at):
                families.append(self.closed(match, "a row such as `(yes) 0.2, 0.8;`, `table`, `default`"))
            elif match := _VARIABLE.match(text, at):
                self.variable(self.closed(match, "`type discrete [n] { ... };` once"))
            elif match := _NETWORK.match(text, at):
                self.closed(match, "nothing")
            elif text[at:].strip():
                raise self.expected("a network, variable or probability block", at)
            else:
                break
            at = match.end()
        if not self.blocks:
            raise Error("this file declares no variables", Span(self.source, 0, 1), "is it a BIF file?")
        tables = Tables(self.source)
        for match in families:
            tables.add(self.family(match))
        for name in sorted(self.blocks.keys() - tables.families.keys())[:1]:
            raise Error(f"{name} has no probability block", self.blocks[name].span, "was the file cut short?")
        cards = np.array([len(block.domain.states) for block in self.blocks.values()])
        return Imported(Model(Variables(self.blocks.values(), cards), tables.plates()), tuple(self.remarks))

    def closed(self, block: re.Match[str], contents: str) -> re.Match[str]:
        if block["end"] is not None:
            return block
        if self.text.find("}", block.end()) < 0:
            end = len(self.text.rstrip())
            raise Error("the file ends inside a block", Span(self.source, end - 1, end), "was it cut short?")
        raise self.expected(f"{contents}, a property or }}".removeprefix("nothing, "), block.end())

    def expected(self, what: str, at: int) -> Error:
        at = len(self.text) - len(self.text[at:].lstrip())
        hint = "each entry ends with `;`, and each block is enclosed in { }"
        return Error(f"expected {what}", Span(self.source, at, at + 1), hint)

    def variable(self, match: re.Match[str]) -> None:
        names, span = split_names(match["name"], 1), span_of(self.source, match, "name")
        if len(names) != 1 or not names[0]:
            raise Error("expected the variable's name", span, "write variable Name { ... }")
        name = names[0]
        require_decoded(name + (match["states"] or ""), span)
        if match["count"] is None:
            raise Error(f"{name} has no states", span, "add: type discrete [ 2 ] { yes, no };")
        if name in self.blocks:
            error = Error(f"{name} is already defined", span, "remove one")
            raise error.note("it was first defined here", self.blocks[name].span)
        if "observed" in match[0] and (observed := _OBSERVED.search(match[0])):
            asked = f"observe(`{name}` = {spell(state_named(observed[1]))})"
            self.remarks.append((f"the file's finding on {name} is not in force until you {asked}", span))
        domain = self.domains.get(match.group("count", "states")) or self.domain(name, match)
        self.blocks[name] = Block(name, (), domain, len(self.blocks), span)

    def domain(self, name: str, match: re.Match[str]) -> Domain:
        stated = int(match["count"])
        words = split_names(match["states"], stated)
        domain = self.domains[match.group("count", "states")] = Domain(tuple(map(state_named, words)))
        if len(words) != stated or not words:
            message = f"{name} is said to have {count(stated, 'state')}, but lists {len(words)}"
            raise Error(message, span_of(self.source, match, "count"), "make the two agree, on at least one")
        if len(set(words)) < len(words):
            span = span_of(self.source, match, "states")
            raise Error(f"{name} lists a state twice", span, "give each state its own name")
        return domain

    def family(self, match: re.Match[str]) -> BifFamily:
        written, body, head = match["scope"], match["body"], Span(self.source, *match.span("head"))
        names = split_names(written)
        if not all(map(self.blocks.__contains__, names)):
            names = names if '"' in written else [name.strip() for name in re.split("[,|]", written)]
            for name in [name for name in names if name not in self.blocks][:1]:
                hint = did_you_mean(name, self.blocks, "every variable needs a variable block")
                raise Error(f"there is no variable {name}", span_of(self.source, match, "scope"), hint)
        if not names or len(set(names)) < len(names):
            raise Error("expected a variable, then its distinct parents", head, "write ( C | A, B )")
        limits.require(len(names), limits.AXES, "axes", head)
        scope = list(map(self.blocks.__getitem__, names))
        entries = _PROPERTIES.sub(_blanked, body) if "property" in body.lower() else body
        return BifFamily(head, scope[0], scope[1:], entries, match.start("body"))
