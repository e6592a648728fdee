"""Big M rows, with each M cut down to what the data can use.

A solver takes 1e-6 for zero, so in `make <= 1e9 * open` it makes 1,000 without opening. No tolerance mends
that, and its cuts are unsound on such numbers too. A smaller M only tightens the row, so every solution of
the capped program solves the user's.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints, Mask, largest_by
from bpsp_opt.program.form import EQUAL
from bpsp_opt.program.instance import Instance
from bpsp_opt.reformulate.units import TYPICAL_SIZE

HEADROOM = 1e3  # an M may be this many times what the rest of its row is seen to need


class BigM:
    """The entries of an instance by which an integer switches an inequality off. False if there are none.

    `rows` marks those inequalities, and `equalities` the equalities that have as large an entry.
    """

    def __init__(self, instance: Instance) -> None:
        self.instance, count = instance, len(instance.rhs)
        terms = instance.matrix.tocoo()
        sizes, is_integer = np.abs(terms.data), instance.integer[terms.col]
        # An entry is big against the row's continuous entries or, if it has none, against its smallest.
        continuous = np.bincount(terms.row, sizes * ~is_integer, count)
        smallest = -largest_by(terms.row, np.where(sizes > 0, -sizes, np.nan), count)
        ordinary = np.where(continuous > 0, continuous, smallest) * TYPICAL_SIZE
        is_inequality = instance.plain_rows & (instance.sense != EQUAL)
        is_inequality[[term.row for term, _ in instance.nonlinear]] = False
        # Raising the column relaxes the row where `relaxes` is positive.
        relaxes = instance.sense[terms.row] * terms.data
        tightest = np.where(relaxes > 0, instance.lower[terms.col], instance.upper[terms.col])
        is_large = is_integer & (sizes > HEADROOM * ordinary[terms.row])
        is_big = is_large & is_inequality[terms.row] & np.isfinite(tightest)
        self.equalities: Mask = (instance.sense == EQUAL) & (np.bincount(terms.row, is_large, count) > 0)

        self._row: Ints = terms.row[is_big]
        self._column: Ints = terms.col[is_big]
        self._value: Floats = terms.data[is_big]
        self._tightest: Floats = tightest[is_big]
        self.rows: Mask = np.bincount(self._row, minlength=count) > 0
        self._rest = sparse.csr_array((terms.data * ~is_big, (terms.row, terms.col)), terms.shape)
        self._tight_rhs = instance.rhs - np.bincount(self._row, self._value * self._tightest, count)

    def __bool__(self) -> bool:
        return bool(self.rows.any())

    def switched_off(self) -> Instance:
        """The continuous relaxation with every such row as loose as one step of each integer makes it."""
        room = np.bincount(self._row, np.abs(self._value), len(self.rows))
        rhs = self._tight_rhs - self.instance.sense * room
        return replace(self.instance, matrix=self._rest, rhs=rhs).relaxed()

    def caps(self, z: Floats | None) -> Floats:
        """An ample M for each row, given a solution that shows how large the columns in such rows get."""
        in_rows = np.unique(self._rest[self.rows].indices)
        reach = TYPICAL_SIZE if z is None else np.abs(z[np.setdiff1d(in_rows, self._column)]).max(initial=TYPICAL_SIZE)
        weights = abs(self._rest).sum(axis=1)
        # A row that is switched on may force a size that no other solution shows, as a minimum order does.
        forcing = self.rows & (weights > 0) & (self.instance.sense * self._tight_rhs > 0)
        forced = np.abs(self._tight_rhs[forcing]) / weights[forcing]
        return HEADROOM * (weights * max(reach, forced.max(initial=0)) + np.abs(self._tight_rhs))

    def cut_by(self, caps: Floats) -> Mask:
        """The rows that these caps change."""
        return np.bincount(self._row, np.abs(self._value) > caps[self._row], len(self.rows)) > 0

    def capped(self, caps: Floats) -> Instance:
        values = np.clip(self._value, -caps[self._row], caps[self._row])
        matrix = self._rest + sparse.csr_array((values, (self._row, self._column)), self._rest.shape)
        rhs = self._tight_rhs + np.bincount(self._row, values * self._tightest, len(self.rows))
        return replace(self.instance, matrix=matrix, rhs=rhs)

    def is_cramped(self, z: Floats, caps: Floats) -> bool:
        """Whether a solution uses so much of a capped M that a larger one might do better."""
        used = self.instance.sense * (self._tight_rhs - self._rest @ z)
        return bool((used > caps / np.sqrt(HEADROOM))[self.cut_by(caps)].any())
