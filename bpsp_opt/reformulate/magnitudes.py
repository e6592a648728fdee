"""How large each row and column of a program is likely to be, in the user's own units.

Sizes spread outwards from the data. A row is as large as its largest term, and a column is as large as it
must be to fill the row in which it counts most. Every rule commutes with a change of units, so the scaled
program is the same in whatever units it was written. All sizes here are base-2 logarithms, and NaN is unknown.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from bpsp_opt.arrays import Floats, Ints, Mask, largest_by, quietly
from bpsp_opt.program.bounds import implied_bounds
from bpsp_opt.program.entries import Entries
from bpsp_opt.program.form import EQUAL, Form
from bpsp_opt.reformulate import cones

TYPICAL_SCENARIOS = 31
HEADROOM = 10.0  # how far a size may lie above what is known to matter: a spread, or a lower bound
SPIKES = 10.0  # how far a value that is mostly near zero may rise above its size
WHOLE_UNITS = 14.0  # a row spans at most this many of an integer's steps, or tolerances would hide one
COST_RANGE = 30.0  # a column is taken to cost at most this much more than the median one
INTEGER_RANGE = 30.0  # of the coefficients in a row of integers alone
LEAST_SQUARES = {"row": 1.0, "cone": 1.0, "cost": 1e-2, "guess": 1e-4, "ridge": 1e-6}  # the equations' weights


@dataclass(frozen=True)
class Typical:
    """One scenario's features, as a column; and each feature's usual size."""

    scenario: Floats
    sizes: Floats

    @classmethod
    def of(cls, features: Floats, weights: Floats) -> Typical:
        few = features[:, :: max(1, features.shape[1] // TYPICAL_SCENARIOS)]
        lowest, highest = features.min(axis=1), features.max(axis=1)
        peaks = np.maximum(highest, -lowest)
        sizes = np.median(np.abs(few), axis=1)
        sizes = np.where(sizes > 0, sizes, peaks)
        spiky = np.flatnonzero(sizes < peaks / 2**SPIKES)
        # A peak that has next to no weight must not set the unit.
        means = np.einsum("fs,s->f", np.abs(features[spiky]), weights)
        sizes[spiky] = np.clip(means, sizes[spiky], peaks[spiky] / 2**SPIKES)
        # What varies little around a large value must still be told apart.
        ceiling = (highest - lowest) * 2**HEADROOM
        return cls(features[:, :1].copy(), np.where(ceiling > 1e-9 * sizes, np.minimum(sizes, ceiling), sizes))

    def size_of(self, entries: Entries) -> Floats:
        return np.abs(entries.base) + self.uncertain_size_of(entries)

    def uncertain_size_of(self, entries: Entries) -> Floats:
        return abs(entries.slopes) @ self.sizes if entries.slopes.nnz else np.zeros(len(entries))


def _log(sizes: Floats) -> Floats:
    return np.log2(np.where((sizes > 0) & np.isfinite(sizes), sizes, np.nan))


def _known(logs: Floats) -> Mask:
    return ~np.isnan(logs)


class Magnitudes:
    """`rows` and `columns` have the sizes. Integer and fixed columns have none: a big M says nothing of units."""

    @quietly
    def __init__(self, form: Form, typical: Typical) -> None:
        self.form, self.typical = form, typical
        terms, (m, n) = form.matrix, form.shape
        self._is_scalable = ~form.integer & (form.lower < form.upper)
        self._all_coefficients = _log(typical.size_of(terms.value))
        used = self._is_scalable[terms.column] & _known(self._all_coefficients)
        self._row, self._column = terms.row[used], terms.column[used]
        self._coefficient = self._all_coefficients[used]
        self._terms_in_row = np.bincount(self._row, minlength=m)
        self._costs = _log(typical.size_of(form.cost))
        self._balances = [each for each in map(cones.balance, form.cones) if each is not None]
        self._row_ceiling = self._of_integers(form.integer & ~form.binary, 1) + WHOLE_UNITS

        self.rows: Floats = np.full(m, np.nan)
        self.columns: Floats = np.full(n, np.nan)
        self._floor = self._ceiling = self._box = np.full(n, np.nan)
        if form.sizes is not None:
            self.columns = np.where(self._is_scalable, _log(form.sizes), np.nan)
        if self._unknown_columns.any():
            self._find_limits()
        self._from_data()
        if self._unknown_columns.any():
            self._by_least_squares()
        if form.sizes is None and _known(spent := self._costs + self.columns).any():
            # A column in a cone is as large as the cone makes it, whatever it costs.
            is_linear = np.bincount(terms.column, form.curved_rows[terms.row], n) == 0
            self.columns -= is_linear * np.nan_to_num(np.maximum(spent - np.nanmedian(spent) - COST_RANGE, 0))
        self.rows = np.nan_to_num(self.rows)

    @property
    def _unknown_columns(self) -> Mask:
        return self._is_scalable & np.isnan(self.columns)

    def _of_integers(self, columns: Mask, sign: int) -> Floats:
        """Each row's largest coefficient of these columns; or, with a sign of -1, its smallest."""
        terms = self.form.matrix
        own = columns[terms.column]
        return sign * largest_by(terms.row[own], sign * self._all_coefficients[own], len(self.form.sense))

    def _find_limits(self) -> None:
        lower, upper = implied_bounds(self.form)
        self._floor = _log(np.maximum(lower, -upper))
        self._ceiling = _log(np.maximum(np.abs(lower), np.abs(upper)))
        # A bound may be a stand-in for infinity, so it is a size of last resort.
        self._box = np.fmin(np.fmin(_log(np.abs(lower)), _log(np.abs(upper))) + HEADROOM, self._ceiling)

    def _from_data(self) -> None:
        """Sources of sizes, the most telling first. Each reaches as far as it can before the next is used."""
        form, typical = self.form, self.typical
        rhs = _log(typical.size_of(form.rhs))
        uncertain = _log(typical.uncertain_size_of(form.rhs))
        # A row that zero does not satisfy forces that much activity. Any other may be far from binding.
        example = form.rhs.at(typical.scenario)[:, 0]
        forces = (form.sense == EQUAL) | (form.sense * example > 0) | form.curved_rows
        least_step = self._of_integers(~self._is_scalable, -1)
        steps = np.fmax(least_step, self._of_integers(~self._is_scalable, 1) - INTEGER_RANGE)
        alone = np.where(form.curved_rows, np.fmax(rhs, steps), np.where(_known(steps), steps, rhs))
        self.rows = np.where(self._terms_in_row == 0, np.fmin(alone, np.where(forces, np.nan, uncertain)), np.nan)

        self._spread(rows=np.where(forces, uncertain, np.nan))
        self._spread(rows=uncertain)
        self._spread(columns=self._vertices())
        is_bound = (self._terms_in_row == 1) & (form.sense != EQUAL)
        self._spread(rows=np.where(forces & ~is_bound, rhs, np.nan))
        self._spread(columns=self._box)
        self._spread(rows=np.fmin(rhs, least_step))

    def _vertices(self) -> Floats:
        """For a column with a square and a cost, where the two balance."""
        squares = self.form.quadratic
        diagonal = squares.where(squares.row == squares.column)
        vertices = np.full(len(self.columns), np.nan)
        vertices[diagonal.row] = self._costs[diagonal.row] - _log(self.typical.size_of(diagonal.value))
        return vertices

    def _spread(self, rows: Floats | float = np.nan, columns: Floats | float = np.nan) -> None:
        """Give these sizes to what has none, and pass them on through the rows and cones."""
        m, n = self.form.shape
        self._learn(rows, columns)
        while True:
            is_open = np.isnan(self.rows[self._row]) | np.isnan(self.columns[self._column])
            row, column, coefficient = self._row[is_open], self._column[is_open], self._coefficient[is_open]
            by_terms = largest_by(row, coefficient + self.columns[column], m)
            by_rows = -largest_by(column, coefficient - self.rows[row], n)
            if not (self._learn(by_terms, by_rows) or self._learn(self._through_cones(), np.nan)):
                return

    def _learn(self, rows: Floats | float, columns: Floats | float) -> bool:
        """Whether any of these sizes was new."""
        rows, columns = np.broadcast_to(rows, self.rows.shape), np.broadcast_to(columns, self.columns.shape)
        new_rows, new_columns = np.isnan(self.rows) & _known(rows), self._unknown_columns & _known(columns)
        self.rows[new_rows] = np.fmin(rows, self._row_ceiling)[new_rows]
        self.columns[new_columns] = np.fmax(np.fmin(columns, self._ceiling), self._floor)[new_columns]
        return bool(new_rows.any() or new_columns.any())

    def _through_cones(self) -> Floats:
        """A norm is as large as its largest entry, and a product or a factor follows from the rest."""
        found = np.full(len(self.rows), np.nan)
        for group in self.form.cones:
            if group.kind == "soc" and group.rows.shape[1] > 1:
                found[group.rows[:, 0]] = np.fmax.reduce(self.rows[group.rows[:, 1:]], axis=1)
        for balance in self._balances:
            factors = self.rows[balance.factors]
            lacking = np.isnan(factors)
            rest = np.nan_to_num(factors) @ balance.exponents
            product = np.fmax.reduce(self.rows[balance.products], axis=1)
            line, place = np.nonzero(lacking & (lacking.sum(axis=1, keepdims=True) == 1))
            np.fmax.at(found, balance.factors[line, place], (product - rest)[line] / balance.exponents[place])
        return found

    def _by_least_squares(self) -> None:
        """What no data reaches gets the sizes that best balance its rows, its cones and the costs."""
        form, (m, n) = self.form, self.form.shape
        squares, objective = form.quadratic, m + n  # rows, columns and the objective are numbered in turn
        equations = _Equations(m + n + 1)
        equations.add("row", [self._row, m + self._column], [1, -1], self._coefficient)
        priced = np.flatnonzero(self._is_scalable & _known(self._costs))
        equations.add("cost", [np.full(len(priced), objective), m + priced], [1, -1], self._costs[priced])
        diagonal = squares.where((squares.row == squares.column) & self._is_scalable[squares.row])
        curvature = np.nan_to_num(_log(self.typical.size_of(diagonal.value)))
        equations.add("cost", [np.full(len(diagonal), objective), m + diagonal.row], [1, -2], curvature)
        for balance in self._balances:
            for product in balance.products.T:
                equations.add("cone", [product, *balance.factors.T], [1, *-balance.exponents])
        for group in form.cones:
            if group.kind == "soc":
                heads = np.repeat(group.rows[:, 0], group.rows.shape[1] - 1)
                equations.add("cone", [heads, group.rows[:, 1:].ravel()], [1, -1])
            elif group.kind == "exp":  # x / y is an exponent, but z may be far from y
                equations.add("cone", [group.rows[:, 0], group.rows[:, 1]], [1, -1])
                equations.add("guess", [group.rows[:, 2], group.rows[:, 1]], [1, -1])
        spent = self._costs + self.columns
        logs = equations.solve(np.concatenate([self.rows, self.columns, [np.nanmax(spent, initial=-np.inf)]]))
        self._learn(logs[:m], logs[m:-1])


class _Equations:
    """Weighted linear equations in the logarithms of sizes."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.left: list[sparse.csr_array] = []
        self.right: list[Floats] = []

    def add(self, kind: str, unknowns: list[Ints], factors: list[float], right: Floats | float = 0.0) -> None:
        """One equation for each position in the arrays of `unknowns`."""
        lines, weight = len(unknowns[0]), LEAST_SQUARES[kind]
        places = np.tile(np.arange(lines), len(unknowns)), np.concatenate(unknowns)
        self.left.append(sparse.csr_array((weight * np.repeat(factors, lines), places), (lines, self.count)))
        self.right.append(weight * np.broadcast_to(right, lines))

    def solve(self, logs: Floats) -> Floats:
        """`logs`, with those that are not finite filled in."""
        matrix, is_free = sparse.vstack(self.left, format="csc"), ~np.isfinite(logs)
        logs = np.where(is_free, 0.0, logs)
        free = matrix[:, is_free]
        normal = free.T @ free + LEAST_SQUARES["ridge"] ** 2 * sparse.eye_array(free.shape[1])
        logs[is_free] = spsolve(sparse.csc_array(normal), free.T @ (np.concatenate(self.right) - matrix @ logs))
        return logs
