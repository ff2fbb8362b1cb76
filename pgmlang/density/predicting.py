"""`predict` and `impute`: on tables; or by matrix products, for a machine that is large or too wide as tables."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from pgmlang.density import scoring
from pgmlang.density.boltzmann import LayeredTarget
from pgmlang.density.choice import MOST_TABULAR_MEMBERS, as_machine, member_count
from pgmlang.density.likelihood import MOST_EXACT_COST
from pgmlang.density.scoring import Bench
from pgmlang.engines.boltzmann.machine import Array, BoltzmannMachine
from pgmlang.engines.boltzmann.summing import Summer, by_mean_field
from pgmlang.ir.arrays import Floats, Ints
from pgmlang.ir.data import Column, Data
from pgmlang.lower.budget import TooCostly
from pgmlang.lower.encoding import EncodedData

_MOST_ROUNDS = 20


def predict(
    bench: Bench, coded: EncodedData, may_move: bool, targets: list[int], given: str, sees_other_steps: bool
) -> Data:
    on_tables = partial(scoring.predict, bench, coded, targets, given, sees_other_steps)
    return _on_tables_or_machine(bench, coded, may_move, on_tables, lambda machine: machine.predict(targets))


def impute(bench: Bench, coded: EncodedData, may_move: bool) -> Data:
    return _on_tables_or_machine(bench, coded, may_move, partial(scoring.impute, bench, coded), OnRows.impute)


def _on_tables_or_machine(
    bench: Bench,
    coded: EncodedData,
    may_move: bool,
    on_tables: Callable[[], Data],
    on_machine: Callable[[OnRows], Data],
) -> Data:
    if may_move and member_count(bench.model) > MOST_TABULAR_MEMBERS / 10 and (machine := OnRows.of(bench, coded)):
        return on_machine(machine)
    try:
        return on_tables()
    except TooCostly:
        if may_move and (machine := OnRows.of(bench, coded)):
            return on_machine(machine)
        raise


class OnRows(NamedTuple):
    bench: Bench
    coded: EncodedData
    machine: BoltzmannMachine
    codes: Array
    ids: Ints  # of the units

    @staticmethod
    def of(bench: Bench, coded: EncodedData) -> OnRows | None:
        if (lowered := as_machine(bench, coded, None, keeps_params=False)) is None:
            return None
        target, surface = lowered.target, lowered.surface
        assert isinstance(target, LayeredTarget)
        machine = target.layers.machine(surface.logs(np.zeros(surface.size))[0])
        return OnRows(bench, coded, machine, target.codes, bench.model.variables.declared[target.layers.order])

    def _means(self, codes: Array, runs: int) -> Floats:
        summer = Summer(self.machine.layers, codes)
        if summer.cost * runs <= MOST_EXACT_COST and self.bench.patience:
            return summer.run(self.machine, with_means=True).means
        self.bench.on_variational()
        return by_mean_field(self.machine, codes)[1]

    def predict(self, targets: list[int]) -> Data:
        """The targets that data never shows share one run."""
        units, columns = np.argsort(self.ids)[np.searchsorted(np.sort(self.ids), targets)], []
        is_shown, shared = (self.codes[:, units] >= 0).any(axis=0), None
        for target, unit, is_own in zip(targets, units.tolist(), is_shown.tolist(), strict=True):
            if is_own:
                on = self._means(np.where(np.arange(len(self.ids)) == unit, -1, self.codes), int(is_shown.sum()))[
                    :, unit
                ]
            else:
                shared = self._means(self.codes, 1) if shared is None else shared
                on = shared[:, unit]
            columns += scoring.predicted(
                self.bench, self.coded, target, np.stack([1 - on, on]), (on > 0.5).astype(np.int8)
            )
        return self.coded.data.with_columns(columns)

    def impute(self) -> Data:
        """From mean field, each hole takes its likelier state given the latent units' means, until none moves."""
        is_hole, codes = (self.codes < 0) & (self.coded.source[self.ids] >= 0), self.codes.copy()
        if is_hole.any():
            self.bench.on_variational()
            codes[is_hole] = by_mean_field(self.machine, self.codes)[1][is_hole] > 0.5
        for _ in range(_MOST_ROUNDS * bool(is_hole.any())):
            states, before = by_mean_field(self.machine, codes)[1], codes.copy()
            self.machine.sweep(states, np.zeros(states.shape), self.machine.layers.colours, is_hole)
            codes[is_hole] = states[is_hole]
            if np.array_equal(before, codes):
                break
        variables, coded = self.bench.model.variables, self.coded
        shown = [
            (coded.data.columns[coded.source[v]].name, at, v)
            for at, v in enumerate(self.ids.tolist())
            if coded.source[v] >= 0
        ]
        return coded.data.with_columns(
            [Column.of_states(name, codes[:, at], variables.domain(v)) for name, at, v in shown]
        )
