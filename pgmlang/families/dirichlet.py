"""Updates for rows of probabilities, any number of them of any lengths, laid end to end."""

import numpy as np

from pgmlang.ir.arrays import Floats, Ints, starts_of


class Simplices:
    def __init__(self, widths: Ints, prior: Floats) -> None:
        self.widths, self.starts, self.prior = widths, starts_of(widths)[:-1], prior

    def sums(self, cells: Floats) -> Floats:
        return np.add.reduceat(cells, self.starts) if len(cells) else cells

    def normalised(self, weights: Floats) -> Floats:
        """A row with no weight gets its prior's mean."""
        totals = np.repeat(self.sums(weights), self.widths)
        if not totals.all():
            weights = np.where(totals > 0, weights, self.prior)
            totals = np.repeat(self.sums(weights), self.widths)
        return weights / totals

    def mode(self, counts: Floats) -> tuple[Floats, float]:
        """p proportional to counts + prior - 1; and the log prior there, less its constant."""
        extra = self.prior - 1
        chances = self.normalised(counts + extra)
        return chances, float(extra[extra > 0] @ np.log(chances[extra > 0]))

    def expected_logs(self, counts: Floats) -> tuple[Floats, float]:
        """E[log p] = digamma(a) - digamma(sum of a) for a = prior + counts; and KL(posterior || prior)."""
        from scipy.special import digamma

        after = self.prior + counts
        logs = digamma(after) - np.repeat(digamma(self.sums(after)), self.widths)
        normalisers = _log_rising(self.sums(self.prior), self.sums(counts)) - _log_rising(self.prior, counts)
        return logs, normalisers + float((counts * logs).sum())


def _log_rising(start: Floats, count: Floats) -> float:
    """The sum of log Gamma(start + count) - log Gamma(start), by way of Beta, which a huge start cannot swamp."""
    from scipy.special import betaln, gammaln

    is_some = count > 1e-200
    return float((gammaln(count[is_some]) - betaln(start[is_some], count[is_some])).sum())
