"""Columns that only add up costs, as in `min total` with `total == cost`, written out in the objective.

In a row, costs would be resolved only to the row's tolerance, a huge penalty would not be seen as one, and
every product would be tied to every other.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints, Mask
from bpsp_opt.program.bounds import implied_bounds
from bpsp_opt.program.entries import Entries, Triplets
from bpsp_opt.program.form import EQUAL, Form


@dataclass(frozen=True)
class _Definitions:
    """Each of `columns` equals (rhs - terms) / pivot, in its own row."""

    rows: Ints
    columns: Ints
    pivots: Floats
    prices: Floats  # what a unit of the row's rhs costs
    terms: Triplets
    rhs: Entries


class Subtotals:
    """In `form` such columns are held at zero, and their rows are empty. The rows in `spared` stay as they are."""

    def __init__(self, form: Form, spared: Ints) -> None:
        self._levels: list[_Definitions] = []
        while (level := _definitions(form, spared)) is not None:  # a total may be a sum of subtotals
            self._levels.append(level)
            form = _written_out(form, level)
        self.form = form

    def restored(self, z: Floats, features: Floats) -> Floats:
        """The columns of one scenario, or of several on a last axis, with the subtotals added up again."""
        table, features = z.reshape(len(z), -1).copy(), features.reshape(len(features), -1)
        for level in reversed(self._levels):
            rest = level.rhs.at(features) - level.terms.on_paths(table, features, len(level.rhs))
            table[level.columns] = rest[level.rows] / level.pivots[:, None]
        return table.reshape(z.shape)

    def with_prices(self, duals: Floats) -> Floats:
        """With the emptied rows' duals, which are NaN unless all scenarios share the row."""
        duals = duals.copy()
        for level in self._levels:
            terms = level.terms
            varies = terms.value.uncertain | (terms.column >= self.form.decisions)
            is_own = level.rhs.uncertain | (np.bincount(terms.row, varies, len(level.rhs)) > 0)
            duals[level.rows] = np.where(is_own[level.rows], np.nan, level.prices)
        return duals


def _definitions(form: Form, spared: Ints) -> _Definitions | None:
    terms, n = form.matrix, form.shape[1]
    is_lone = (np.bincount(terms.column, minlength=n) == 1) & (form.cost.base != 0) & ~form.cost.uncertain
    is_lone &= (np.arange(n) >= form.decisions) & ~form.integer & ~_in_nonlinear_parts(form)
    sense, pivots = form.sense[terms.row], terms.value.base
    # An inequality will do if the cost presses the column against it.
    is_tight = (sense == EQUAL) | (sense * pivots * form.cost.base[terms.column] > 0)
    is_pivot = is_lone[terms.column] & is_tight & ~terms.value.uncertain & ~form.curved_rows[terms.row]
    places = np.flatnonzero(is_pivot & ~np.isin(terms.row, spared))
    places = places[_needs_no_bounds(form, places)] if places.size else places
    if not places.size:
        return None
    places = places[np.unique(terms.row[places], return_index=True)[1]]
    is_rest = np.isin(terms.row, terms.row[places]) & ~np.isin(np.arange(len(terms)), places)
    columns, pivots = terms.column[places], pivots[places]
    prices = form.cost.base[columns] / pivots
    return _Definitions(terms.row[places], columns, pivots, prices, terms.where(is_rest), form.rhs)


def _in_nonlinear_parts(form: Form) -> Mask:
    parts = [form.quadratic.row, form.quadratic.column, *(each.columns for each in form.sos)]
    parts += [np.fromiter(term.columns.values(), int) for term in form.nonlinear]
    return np.isin(np.arange(form.shape[1]), np.concatenate(parts))


def _needs_no_bounds(form: Form, places: Ints) -> Mask:
    """Whether these entries' rows alone keep their columns within their bounds."""
    terms, columns = form.matrix, form.matrix.column[places]
    lower, upper = form.lower.copy(), form.upper.copy()
    lower[columns], upper[columns] = -np.inf, np.inf
    if not form.rhs.uncertain[terms.row[places]].all():
        rows = terms.where(np.isin(terms.row, terms.row[places]))
        lower, upper = implied_bounds(replace(form, lower=lower, upper=upper, matrix=rows))
    return (lower[columns] >= form.lower[columns]) & (upper[columns] <= form.upper[columns])


def _written_out(form: Form, level: _Definitions) -> Form:
    (m, n), terms = form.shape, level.terms
    prices = np.zeros(m)
    prices[level.rows] = level.prices
    is_kept, is_gone = ~np.isin(np.arange(m), level.rows), np.isin(np.arange(n), level.columns)
    kept = np.flatnonzero(is_kept)
    by_column = sparse.csr_array((prices[terms.row], (terms.column, np.arange(len(terms)))), (n, len(terms)))
    return replace(
        form,
        lower=np.where(is_gone, 0, form.lower),
        upper=np.where(is_gone, 0, form.upper),
        cost=form.cost.times(1.0 * ~is_gone) - terms.value.mapped(by_column),
        offset=form.offset - form.rhs.mapped(sparse.csr_array(-prices[None])),
        matrix=form.matrix.where(is_kept[form.matrix.row]),
        rhs=form.rhs.mapped(sparse.csr_array((np.ones(len(kept)), (kept, kept)), (m, m))),
    )
