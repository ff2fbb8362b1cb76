"""Reads the UAI competitions' model and evidence files: words and numbers, in which lines mean nothing."""

import re
from itertools import islice
from math import prod

import numpy as np

from pgmlang import limits
from pgmlang.errors import Error, Source, Span, count
from pgmlang.formats.imported import Imported, blanked, is_off, to_floats
from pgmlang.ir.arrays import Floats, normalisers
from pgmlang.ir.domain import Domain
from pgmlang.ir.model import Block, Kind, Model, Plate, Variables


class _Words:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.text = blanked(re.compile("#.*"), source.text)
        self.words = self.text.split()
        self.at = 0

    def span(self, at: int) -> Span:
        match = next(islice(re.finditer(r"\S+", self.text), min(at, max(len(self.words) - 1, 0)), None), None)
        return Span(self.source, *match.span()) if match else Span(self.source, 0, 0)

    def take(self, amount: int, what: str) -> list[str]:
        if self.at + amount > len(self.words):
            raise Error(f"the file ends before {what}", self.span(len(self.words)), "was it cut short?")
        self.at += amount
        return self.words[self.at - amount : self.at]

    def integer(self, what: str, low: int, high: int) -> int:
        (word,) = self.take(1, what)
        if not (word.isascii() and word.isdigit() and len(word) < 19 and low <= int(word) <= high):
            hint = f"it is a whole number from {low:,} to {high:,}" if low < high else f"it should be {low:,}"
            raise Error(f"expected {what}, but found {word[:30]}", self.span(self.at - 1), hint)
        return int(word)

    def weights(self, amount: int) -> Floats:
        words = self.take(amount, "the end of a table")
        values = to_floats(words)
        for at in np.flatnonzero(~(values > 0)).tolist():
            if values[at] != 0 or words[at].lower().partition("e")[0].strip("+-0."):
                hint = "a weight is 0, or a number from 1e-308 to 1e308"
                raise Error(f"{words[at][:30]} is not a weight", self.span(self.at - amount + at), hint)
        return values


def read(source: Source) -> Imported:
    words = _Words(source)
    (kind,) = words.take(1, "the word MARKOV or BAYES")
    start = words.span(0)
    if kind.upper() not in ("MARKOV", "BAYES"):
        raise Error(f"expected MARKOV or BAYES, but found {kind[:30]}", start, "is it a UAI model file?")
    size = words.integer("the number of variables", 1, limits.VARIABLES)
    cards = [words.integer("a number of states", 1, limits.STATES) for _ in range(size)]
    limits.require(sum(cards), limits.ALL_STATES, "states in all", start)
    scopes = []
    for _ in range(words.integer("the number of tables", 0, limits.ELEMENTS)):
        length = words.integer("the size of a scope", 0, limits.AXES)
        scopes.append([words.integer("a variable's index", 0, size - 1) for _ in range(length)])
        if len(set(scopes[-1])) < length:
            raise Error("this scope lists a variable twice", words.span(words.at - length - 1), "remove one")
    shapes, tables = [tuple(cards[variable] for variable in scope) for scope in scopes], []
    for cells in map(prod, shapes):
        tables.append(words.weights(words.integer("the length of a table", cells, cells)))
    if words.at < len(words.words):
        raise Error("the file goes on after its last table", words.span(words.at), "check the number of tables")

    remarks, is_directed = [], kind.upper() == "BAYES"
    if is_directed:
        children = sorted(scope[-1] for scope in scopes if scope)
        sums = [np.minimum(t, 2).reshape(-1, s[-1]).sum(axis=1) for t, s in zip(tables, shapes, strict=True) if s]
        is_directed = len(scopes) == size and children == list(range(size)) and not is_off(np.concatenate(sums)).size
        if is_directed:
            tables = [t / np.repeat(normalisers(r), s[-1]) for t, r, s in zip(tables, sums, shapes, strict=True)]
        else:
            remarks.append(("these are not one normalised table a variable, so they are read as factors", start))
    for variable in sorted(set(range(size)).difference(*scopes)):  # only an undirected model leaves any out
        scopes.append([variable])
        shapes.append((cards[variable],))
        tables.append(np.ones(cards[variable]))
    plate_kind = Kind.TABLE if is_directed else Kind.FACTOR
    plates = [
        Plate(plate_kind, np.array([scope], np.int64), shape, table.reshape(1, *shape), start)
        for scope, shape, table in zip(scopes, shapes, tables, strict=True)
    ]
    domains = {card: Domain(tuple(range(card))) for card in set(cards)}
    blocks = [Block(f"x{variable}", (), domains[card], variable, start) for variable, card in enumerate(cards)]
    return Imported(Model(Variables(blocks, np.array(cards)), tuple(plates)), tuple(remarks))


def read_evidence(source: Source) -> list[list[tuple[int, int]]]:
    """Each sample's (variable, state) pairs.

    A file is one record, or a count of records and then those. A record is a count and then that many pairs.
    """
    words = _Words(source)
    numbers = [words.integer("a count, a variable or a state", 0, 10**17) for _ in words.words]
    readings = list(filter(None, [_records(numbers, 0, 1), _records(numbers, 1, numbers[0]) if numbers else None]))
    if not readings:
        hint = "write the number of findings, then a variable and a state for each"
        message = f"its {count(len(numbers), 'number')} fit neither form of a UAI evidence file"
        raise Error(message, words.span(0), hint)
    if len(readings) > 1:
        hint = "put a 1 before it if it is one sample; else give each sample its own file"
        raise Error(f"this reads both as one sample and as {numbers[0]} samples", words.span(0), hint)
    return readings[0]


def _records(numbers: list[int], at: int, amount: int) -> list[list[tuple[int, int]]] | None:
    records: list[list[tuple[int, int]]] = []
    while len(records) < amount and at < len(numbers):
        end = at + 1 + 2 * numbers[at]
        records.append(list(zip(numbers[at + 1 : end : 2], numbers[at + 2 : end : 2], strict=False)))
        at = end
    return records if len(records) == amount and at == len(numbers) else None
