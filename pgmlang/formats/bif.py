"""Reads the Bayesian Interchange Format: version 0.1, JavaBayes's 0.15, and aGrUM's dialect."""

from __future__ import annotations

import re
from itertools import chain, product
from math import prod
from typing import NamedTuple

import numpy as np

from pgmlang import limits
from pgmlang.errors import Error, Source, Span, count, did_you_mean, listing
from pgmlang.formats.imported import Imported, is_off, row_sums, to_floats
from pgmlang.ir.arrays import normalisers
from pgmlang.ir.domain import Domain, spell, state_named
from pgmlang.ir.model import Block, Kind, Model, Plate, Variables

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_COMMENT = re.compile(rf"({_STRING})|(?<!:)//[^\n]*|/\*.*?(?:\*/|\Z)", re.S)
_WORD = re.compile(rf'{_STRING}|[^\s,|"]+')
_HEAD = re.compile(
    rf'\s*+(network|variable|probability)\b\s*+(?:\(((?:[^)"{{]++|{_STRING})*+)\)|((?:[^{{}};"]++|{_STRING})*+))\s*+\{{',
    re.I,
)
_TYPE = re.compile(
    rf'\s*+type\s+discrete\s*\[\s*(\d{{1,9}})\s*\]\s*\{{((?:[^{{}}"]++|{_STRING})*+)\}}\s*+;?', re.I
)
# Free text up to a `;`. Some writers leave that out, so a line that begins something else ends it too.
_PROPERTY = re.compile(
    rf"\s*+property\b((?:{_STRING}|[^;\n]|\n(?!\s*(?:[(}}]|(?:property|type|table|default)\b)))*+);?", re.I
)
_ROW = re.compile(rf'\s*+\(((?:[^)"]++|{_STRING})*+)\)([^;(){{}}]*+);')
_UNLABELLED = re.compile(r"\s*+(table|default)\b([^;(){}]*+);", re.I)
_CLOSE = re.compile(r"\s*+\}\s*+;?")
_SPACE = re.compile(r"\s*")


class _Family(NamedTuple):
    """A probability block, as text. Each entry's two groups are its label or keyword, and its numbers."""

    head: re.Match[str]
    rows: list[re.Match[str]]
    unlabelled: dict[str, re.Match[str]]
    is_noisy: bool


def read(source: Source) -> Imported:
    return _Reader(source).read()


def _words(text: str, expected: int | None = None) -> list[str]:
    """Names, quoted or bare. Commas are white space, unless they alone give the expected number of names."""
    if '"' in text:
        return [
            re.sub(r"\\(.)", r"\1", word[1:-1]) if word[0] == '"' else word for word in _WORD.findall(text)
        ]
    words = text.replace(",", " ").replace("|", " ").split()
    if expected is not None and len(words) != expected == text.count(",") + 1:
        return [word.strip() for word in text.split(",")]
    return words


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source, self.text = source, source.text
        if "//" in self.text or "/*" in self.text:
            self.text = _COMMENT.sub(lambda found: found[1] or " " * len(found[0]), self.text)
        self.blocks: dict[str, Block] = {}
        self.domains: dict[tuple[str, str], Domain] = {}
        self.families: list[_Family] = []
        self.remarks: list[tuple[str, Span]] = []

    def span(self, found: re.Match[str], group: int = 0) -> Span:
        text = found[group]
        return Span(
            self.source, found.end(group) - len(text.lstrip()), found.start(group) + len(text.rstrip())
        )

    def expected(self, what: str, at: int) -> Error:
        at = max(_SPACE.match(self.text, at).end(), at)  # type: ignore[union-attr]
        if self.text.find("}", at) < 0 and "variable" not in what:
            end = len(self.text.rstrip())
            return Error("the file ends inside a block", Span(self.source, end - 1, end), "was it cut short?")
        hint = "each entry ends with `;`, and each block is enclosed in { }"
        return Error(f"expected {what}", Span(self.source, at, at + 1), hint)

    def read(self) -> Imported:
        at, end = 0, len(self.text.rstrip())
        while at < end:
            head = _HEAD.match(self.text, at)
            if head is None or (head[1].lower() == "probability") != (head[2] is not None):
                raise self.expected("a network, variable or probability block", at)
            read_block = {"network": self.network, "variable": self.variable, "probability": self.family}
            at = read_block[head[1].lower()](head)
        if not self.blocks:
            raise Error("this file declares no variables", Span(self.source, 0, 1), "is it a BIF file?")
        limits.require(len(self.blocks), limits.VARIABLES, "variables", Span(self.source, 0, 1))
        cards = np.array([len(block.domain) for block in self.blocks.values()])
        return Imported(Model(Variables(self.blocks.values(), cards), self.tables()), tuple(self.remarks))

    def network(self, head: re.Match[str]) -> int:
        at = head.end()
        while not (close := _CLOSE.match(self.text, at)):
            if not (found := _PROPERTY.match(self.text, at)):
                raise self.expected("a property or }", at)
            at = found.end()
        return close.end()

    def variable(self, head: re.Match[str]) -> int:
        names, span, domain, at = _words(head[3], 1), self.span(head, 3), None, head.end()
        if len(names) != 1 or not names[0]:
            raise Error("expected the variable's name", span, "write variable Name { ... }")
        name = names[0]
        while not (close := _CLOSE.match(self.text, at)):
            if domain is None and (found := _TYPE.match(self.text, at)):
                domain = self.domains.get((found[1], found[2])) or self.domain(name, found)
            elif found := _PROPERTY.match(self.text, at):
                if observed := re.fullmatch(r'\s*"?observed\s+([^="]+?)\s*"?\s*', found[1]):
                    asked = f"observe(`{name}` = {spell(state_named(observed[1]))})"
                    self.remarks.append(
                        (f"the file's finding on {name} is not in force until you {asked}", span)
                    )
            else:
                raise self.expected("`type discrete [n] { ... };`, a property or }", at)
            at = found.end()
        if domain is None:
            raise Error(f"{name} has no states", span, "add: type discrete [ 2 ] { yes, no };")
        if name in self.blocks:
            raise Error(f"{name} is already defined", span, "remove one").note(
                "first here", self.blocks[name].span
            )
        self.blocks[name] = Block(name, (), domain, len(self.blocks), span)
        return close.end()

    def domain(self, name: str, found: re.Match[str]) -> Domain:
        words = _words(found[2], int(found[1]))
        domain = self.domains[found[1], found[2]] = Domain(tuple(map(state_named, words)))
        if len(words) != int(found[1]) or not words:
            message = f"{name} is said to have {count(int(found[1]), 'state')}, but lists {len(words)}"
            raise Error(message, self.span(found), "make the two agree, with at least one state")
        if len(domain.positions) < len(words):
            raise Error(f"{name} lists a state twice", self.span(found, 2), "give each state its own name")
        return domain

    def family(self, head: re.Match[str]) -> int:
        rows, unlabelled, is_noisy, at, match_row = [], {}, False, head.end(), _ROW.match
        while True:
            while found := match_row(self.text, at):
                rows.append(found)
                at = found.end()
            if close := _CLOSE.match(self.text, at):
                self.families.append(_Family(head, rows, unlabelled, is_noisy))
                return close.end()
            if found := _UNLABELLED.match(self.text, at):
                if unlabelled.setdefault(found[1].lower(), found) is not found:
                    raise Error(f"this is the block's second {found[1]}", self.span(found), "remove one")
            elif found := _PROPERTY.match(self.text, at):
                is_noisy |= found[1].split()[:1] == ["function"]
            else:
                raise self.expected(
                    "a row such as `(yes) 0.2, 0.8;`, `table`, `default`, a property or }", at
                )
            at = found.end()

    def scope(self, head: re.Match[str]) -> list[Block]:
        """The parents, then the child."""
        names = _words(head[2])
        if any(name not in self.blocks for name in names):
            names = [name.strip() for name in re.split("[,|]", head[2])] if '"' not in head[2] else names
        for name in names:
            if name not in self.blocks:
                hint = did_you_mean(name, self.blocks, "every variable needs a variable block")
                raise Error(f"there is no variable {name}", self.span(head, 2), hint)
        if not names or len(set(names)) < len(names):
            raise Error(
                "expected a variable, then its distinct parents", self.span(head), "write ( C | A, B )"
            )
        return [self.blocks[name] for name in (*names[1:], names[0])]

    def tables(self) -> tuple[Plate, ...]:
        scopes = [self.scope(family.head) for family in self.families]
        shapes = [tuple([len(block.domain.states) for block in scope]) for scope in scopes]
        sizes, tabled = list(map(prod, shapes)), set()
        for family, scope in zip(self.families, scopes, strict=True):
            if scope[-1].name in tabled:
                raise Error(f"{scope[-1].name} already has a table", self.span(family.head), "remove one")
            tabled.add(scope[-1].name)
            if len(scope) > limits.AXES:
                limits.require(len(scope), limits.AXES, "axes", self.span(family.head))
        for name, block in self.blocks.items():
            if name not in tabled:
                raise Error(f"{name} has no probability block", block.span, "was the file cut short?")
        limits.require(sum(sizes), limits.STATEMENT_CELLS, "table cells", Span(self.source, 0, 1))

        # All the numbers are converted and checked together, which is far quicker than a table at a time.
        rows = [self.rows(*pair) for pair in zip(self.families, scopes, strict=True)]
        words = list(chain.from_iterable(row for table in rows for row, _ in table))
        values = to_floats(words)
        lengths = np.repeat([shape[-1] for shape in shapes], [len(table) for table in rows])
        sums = row_sums(values, lengths)
        for wrong in is_off(sums)[:1]:
            row, entry = list(chain.from_iterable(rows))[wrong]
            if np.isnan(sums[wrong]):
                word = row[int(np.isnan(to_floats(row)).argmax())]
                raise Error(f"{word} is not a probability", self.span(entry), "write a number from 0 to 1")
            hint = "each row must sum to 1; in a `table`, the child's state changes slowest"
            raise Error(f"these probabilities sum to {sums[wrong]:.6g}", self.span(entry), hint)
        values /= np.repeat(normalisers(sums), lengths)

        plates, first = [], 0
        for family, scope, shape, size in zip(self.families, scopes, shapes, sizes, strict=True):
            ids, cells = np.array([[block.first for block in scope]]), values[first : first + size]
            span = Span(self.source, family.head.start(1), family.head.end())
            plates.append(Plate(Kind.TABLE, ids, shape, cells.reshape(1, *shape), span))
            first += size
        return tuple(plates)

    def rows(self, family: _Family, scope: list[Block]) -> list[tuple[list[str], re.Match[str]]]:
        """For each setting of the parents in order, its numbers and the entry that gave them.

        Labelled rows come before a `table`, and that before a `default`.
        """
        *parents, child = scope
        width, settings = len(child.domain.states), list(product(*[parent.domain.keys for parent in parents]))
        found: dict[tuple[str, ...], tuple[list[str], re.Match[str]]] = {}
        for row in family.rows:
            label = tuple(_words(row[1], len(parents)))
            if label in found:
                raise Error("this row is given twice", self.span(row), "remove one")
            found[label] = self.numbers(row, width, child), row
        rest: list[tuple[list[str], re.Match[str]]] = []
        if entry := family.unlabelled.get("table"):
            cells = self.numbers(entry, width * len(settings), child)
            rest = [(cells[at :: len(settings)], entry) for at in range(len(settings))]
        elif entry := family.unlabelled.get("default"):
            rest = [(self.numbers(entry, width, child), entry)] * len(settings)
        rows = [found.pop(setting, None) for setting in settings]
        for label, (_, row) in found.items():
            raise self.bad_label(label, parents, row)
        if not rest and None in rows:
            setting = [
                f"{p.name} = {state}" for p, state in zip(parents, settings[rows.index(None)], strict=True)
            ]
            hint = (
                "noisy-MAX (`property function`) is not read; export full tables"
                if family.is_noisy
                else "add it"
            )
            message = (
                f"{child.name} has no row for {listing(setting)}"
                if setting
                else f"{child.name} has no numbers"
            )
            raise Error(message, self.span(family.head), hint)
        return [row or rest[at] for at, row in enumerate(rows)]

    def numbers(self, entry: re.Match[str], wanted: int, child: Block) -> list[str]:
        words = entry[2].replace(",", " ").split()
        if len(words) != wanted:
            hint = f"{child.name} has {count(len(child.domain), 'state')}; a decimal mark is a point"
            raise Error(f"expected {count(wanted, 'number')}, but found {len(words)}", self.span(entry), hint)
        return words

    def bad_label(self, label: tuple[str, ...], parents: list[Block], row: re.Match[str]) -> Error:
        for parent, state in zip(parents, label, strict=False):
            if len(label) == len(parents) and state not in parent.domain.keys:
                return Error(
                    f"{parent.name} has no state {state}", self.span(row, 1), parent.domain.suggest(state)
                )
        hint = (
            f"give a state for each of {listing(parent.name for parent in parents)}"
            if parents
            else "use `table`"
        )
        return Error(f"this row names {count(len(label), 'state')}, not {len(parents)}", self.span(row), hint)
