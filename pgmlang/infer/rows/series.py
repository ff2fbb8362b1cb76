"""Scans series: one step is compiled, and the steps are joined by a matrix over the hidden state.

Only the state at the edges of chunks is kept, so memory does not grow with the length of a series.
"""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from math import prod

import numpy as np

from pgmlang.infer.rows import scan
from pgmlang.infer.rows.model import Asked, Numbers, RowModel, Tally, Template
from pgmlang.infer.rows.stage import Batch, Stage, offsets_over, strides_of
from pgmlang.infer.workers import share
from pgmlang.ir.arrays import Bools, Floats, Ints
from pgmlang.ir.rows import Rows

_CELLS_A_CHUNK = 1 << 17
_FEWEST_STEPS = 64


class _Underflow(Exception):
    """The pass must be made again on logarithms."""


class Scanner:
    def __init__(self, model: RowModel, is_hidden: Bools, asked: Asked, threads: int) -> None:
        assert model.later is not None
        self.model, self.asked, self.threads = model, asked, threads
        later, before = model.later, {old: new for new, old in model.previous.items()}
        self.behind = sorted({v for scope in later.scopes() for v in scope if v in before and is_hidden[v]})
        # A family that joins hidden variables across the step is the same matrix in every step.
        self.links = [f for f in later.families if set(f.scope) & set(self.behind) and is_hidden[list(f.scope)].all()]
        rest = Template(tuple(family for family in later.families if family not in self.links), later.bells)
        passed = [before[v] for v in self.behind]
        extra = {v for family in self.links for v in family.scope if v not in before}
        extra |= {v for scope in rest.scopes() for v in scope if v in self.behind}
        self.state = [*sorted(extra - set(passed)), *passed]
        own = [v for v in range(len(model.cards)) if v not in before]
        self.stages = [Stage(model, template, is_hidden, self.state, asked, own) for template in (model.first, rest)]
        self.width, self.size = (prod(model.cards[variables].tolist()) for variables in (passed, self.state))

    def _link_cells(self) -> list[Ints]:
        """For each link, its (I, S) cells."""
        cards, found = self.model.cards, []
        for scope, offset, _ in self.links:
            strides = strides_of(scope, cards)
            in_state = {v: stride for v, stride in strides.items() if v not in self.behind}
            found.append(
                offset + offsets_over(self.behind, strides, cards)[:, None] + offsets_over(self.state, in_state, cards)
            )
        return found

    def _chain(self, numbers: Numbers, in_logs: bool) -> scan.Chain:
        logs = sum((numbers.logs[cells] for cells in self._link_cells()), np.zeros((self.width, self.size)))
        opening, cards = np.zeros(self.size), self.model.cards
        for copied in set(self.state) & set(self.behind):  # the state repeats this variable of the step before
            own, theirs = (offsets_over(axes, {copied: 1}, cards) for axes in (self.state, self.behind))
            logs[own != theirs[:, None]] = -np.inf
        opens = {v for scope in self.model.first.scopes() for v in scope}
        for absent in set(self.state) - opens:
            opening[offsets_over(self.state, {absent: 1}, cards) > 0] = -np.inf
        least = numbers.logs[numbers.logs > -np.inf].min(initial=0)
        factors = max(len(stage.template.families) for stage in self.stages) + len(self.links)
        zeros_are_true = bool(least * factors > -340) and not numbers.normals
        transition, opening = (logs, opening) if in_logs else (np.exp(logs), np.exp(opening))
        return scan.Chain(transition, transition.T.copy(), opening, in_logs, zeros_are_true)

    def _cuts(self, rows: Rows) -> list[int]:
        """Chunks end with a series wherever one ends in their second half."""
        length, cuts = max(_FEWEST_STEPS, _CELLS_A_CHUNK // max(self.size, 8)), [0]
        while (end := cuts[-1] + length) < rows.size:
            firsts = np.flatnonzero(rows.is_first[end - length // 2 : end + 1])
            cuts.append(end - length // 2 + int(firsts[-1]) if len(firsts) else end)
        return [*cuts, rows.size]

    def _emit(
        self, numbers: Numbers, rows: Rows, in_logs: bool
    ) -> tuple[list[tuple[Batch, Bools | slice]], Floats, Floats]:
        """The stages under their steps, each step's (n, S) weights, and the logs of their scales."""
        if not rows.is_first.any():
            batch = self.stages[1].over(numbers, rows, in_logs)
            return [(batch, slice(None))], *batch.roots()
        emitted, scales = np.empty((rows.size, self.size)), np.empty(rows.size)
        batches: list[tuple[Batch, Bools | slice]] = []
        for stage, at in zip(self.stages, (rows.is_first, ~rows.is_first), strict=True):
            if at.any():
                batches.append((stage.over(numbers, rows.take(at), in_logs), at))
                emitted[at], scales[at] = batches[-1][0].roots()
        return batches, emitted, scales

    def run(self, numbers: Numbers, rows: Rows, counts: bool) -> tuple[Tally, list[Floats]]:
        try:
            return self._run(numbers, rows, counts, self._chain(numbers, in_logs=False))
        except _Underflow:
            return self._run(numbers, rows, counts, self._chain(numbers, in_logs=True))

    def messages(self, numbers: Numbers, rows: Rows) -> Floats:
        """(n, S): the log weight that all other steps give each state."""
        return np.concatenate(
            self._run(numbers, rows, False, self._chain(numbers, in_logs=True), gives_messages=True)[1]
        )

    def _run(
        self, numbers: Numbers, rows: Rows, counts: bool, chain: scan.Chain, gives_messages: bool = False
    ) -> tuple[Tally, list[Floats]]:
        chunks = [rows.take(slice(*ends)) for ends in pairwise(self._cuts(rows))]
        is_backward = counts or gives_messages or self.asked != Asked()
        entering, leaving = (np.full((len(chunks), self.width), 0.0 if chain.in_logs else 1.0) for _ in range(2))
        looks_ahead = is_backward and not self.asked.only_past

        def carry(is_forward: bool) -> None:
            for at in range(1, len(chunks)) if is_forward else range(len(chunks) - 1, 0, -1):
                if chunks[at].is_first[0]:
                    continue
                chunk = chunks[at - 1] if is_forward else chunks[at]
                emitted = self._emit(numbers, chunk, chain.in_logs)[1]
                if is_forward:
                    entering[at] = entering[at - 1]
                    self._forward(chain, emitted, chunk, entering[at])
                else:
                    leaving[at - 1] = leaving[at]
                    scan.backward.compiled(chain, emitted, chunk.is_first, leaving[at - 1])

        def finish(at: int) -> tuple[Tally, Floats | None]:
            chunk, tally = chunks[at], Tally(numbers)
            batches, emitted, scales = self._emit(numbers, chunk, chain.in_logs)
            history, loglik, failed = self._forward(chain, emitted, chunk, entering[at].copy())
            tally.loglik, tally.impossible = loglik + float((scales * chunk.weights).sum()), [failed] * (failed >= 0)
            if not is_backward:
                return tally, None
            future = np.full(history.shape, 0.0 if chain.in_logs else 1.0)
            if looks_ahead:
                future = scan.backward.compiled(chain, emitted, chunk.is_first, leaving[at].copy())
            pairs = np.zeros(chain.transition.shape)
            if not scan.combine.compiled(chain, emitted, chunk.is_first, chunk.weights, history, future, pairs):
                raise _Underflow
            if gives_messages:
                return tally, emitted
            for cells in link_cells if counts else ():
                np.add.at(tally.counts, cells, pairs if chain.in_logs else pairs * chain.transition)
            answers = None
            for batch, steps in batches:
                found = batch.finish(tally if counts else None, emitted[steps])[1]
                if found is not None:
                    answers = np.empty((len(found), chunk.size)) if answers is None else answers
                    answers[:, steps] = found
            return tally, answers

        link_cells = self._link_cells()
        if not all(chunk.is_first[0] for chunk in chunks):
            list(share(carry, [True, False] if looks_ahead else [True], self.threads))
        total, answers, first = Tally(numbers), [], 0
        for chunk, (tally, found) in zip(chunks, share(finish, range(len(chunks)), self.threads, each=8), strict=True):
            tally.impossible = [first + row for row in tally.impossible]
            total.add(tally)
            answers += [] if found is None else [found]
            first += chunk.size
        return total, answers

    def _forward(self, chain: scan.Chain, emitted: Floats, chunk: Rows, passed: Floats) -> tuple[Floats, float, int]:
        found = scan.forward.compiled(chain, emitted, chunk.is_first, chunk.weights, passed)
        if found[2] >= 0 and not chain.in_logs:
            raise _Underflow
        return found

    def path(self, numbers: Numbers, rows: Rows) -> Ints:
        """(state variables, n): their most probable joint path, all else summed out; -1 in an impossible series."""
        chain, passed = self._chain(numbers, in_logs=True), np.zeros(self.width)
        choices, spans = (
            np.empty((rows.size, self.width + 1, 2), np.int64),
            [slice(*e) for e in pairwise(self._cuts(rows))],
        )
        emit = partial(self._emit, numbers, in_logs=True)
        for at, (_, emitted, _) in zip(spans, share(emit, list(map(rows.take, spans)), self.threads), strict=True):
            scan.best_steps.compiled(chain, emitted, rows.is_first[at], passed, choices[at])
        path, cards = scan.best_path.compiled(choices, rows.is_first), self.model.cards
        states = [offsets_over(self.state, {variable: 1}, cards)[path] for variable in self.state]
        return np.where(path >= 0, np.array(states, np.int64).reshape(-1, rows.size), -1)
