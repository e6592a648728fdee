"""Parts of a continuous program that count for too little of its objective for a solver to see.

A series a millionth the size of another adds 1e-12 to a sum of squares or to a norm. So the minor part is
solved again on its own, in costs of its own size. The major part is held still, and the rows that the two
share are priced at their duals.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bpsp_opt.arrays import Floats, Ints, Mask, largest_by
from bpsp_opt.program.form import AT_LEAST, Cones
from bpsp_opt.program.instance import Instance, violation
from bpsp_opt.reformulate.units import TYPICAL_SIZE

WEAK = 1 / 32  # an entry below this share of its row's largest does not tie its column to the row
MINOR = 1e-3  # a part that moves the objective by less than this share of the largest part's effect
SLACK = 1e-5  # a row with this share of its size to spare has no price
ROUNDING = 1e-8  # entries of a norm below this share of their typical size are a solver's zero


@dataclass(frozen=True)
class Tiers:
    """`columns` and `rows` mark the minor part of an instance."""

    instance: Instance
    columns: Mask
    rows: Mask
    duals: Floats

    @classmethod
    def of(cls, instance: Instance, z: Floats, duals: Floats) -> Tiers | None:
        """From a solution and its duals. None if no part is minor."""
        m, n = instance.matrix.shape
        duals = np.where(_slack_rows(instance, z), 0.0, duals)
        terms = instance.matrix.tocoo()
        leader = np.arange(m)  # the rows of a cone count as one
        for cones in instance.cones:
            leader[cones.rows] = cones.rows[:, :1]
        row, sizes = leader[terms.row], np.abs(terms.data)
        is_strong = sizes >= WEAK * largest_by(row, sizes, m)[row]
        first, second = row[is_strong], m + terms.col[is_strong]
        effect = np.abs(instance.cost) + np.bincount(terms.col, sizes * np.abs(duals[terms.row]) * ~is_strong, n)
        if instance.quadratic is not None:
            squares, diagonal = instance.quadratic.tocoo(), instance.quadratic.diagonal()
            ties = np.abs(squares.data) >= WEAK * np.maximum(diagonal[squares.row], diagonal[squares.col])
            first, second = np.append(first, m + squares.row[ties]), np.append(second, m + squares.col[ties])
            effect += TYPICAL_SIZE * diagonal

        graph = sparse.coo_array((np.ones(len(first)), (first, second)), (m + n, m + n))
        count, part = connected_components(graph, directed=False)
        effects = np.bincount(part[m:], effect, count)
        is_minor = (effects > 0) & (effects < MINOR * effects.max())
        return cls(instance, is_minor[part[m:]], is_minor[part[leader]], duals) if is_minor.any() else None

    def major(self, z: Floats) -> Instance:
        return self.instance.part(~self.rows, ~self.columns, z)

    def minor(self, z: Floats) -> Instance:
        """Its first columns and rows are the minor ones of the whole, in order."""
        instance = self.instance
        prices = np.where(self.rows, 0.0, self.duals)
        norms = [self._in_norms(cones) for cones in instance.cones if cones.kind == "soc"]
        for cones, own in norms:
            prices[cones[own]] = 0
        priced = replace(instance, cost=instance.cost - instance.matrix.T @ prices)
        minor = replace(priced.part(self.rows, self.columns, z), offset=0.0)
        for cones, own in norms:
            minor = self._with_norms(minor, cones, own, z) if len(cones) else minor
        return minor

    def _in_norms(self, cones: Cones) -> tuple[Ints, Mask]:
        """The major cones in which some entries hold only minor columns, and those entries."""
        pattern = abs(self.instance.matrix)
        is_own = (pattern @ self.columns > 0) & (pattern @ ~self.columns == 0) & ~self.rows
        own = is_own[cones.rows]
        own[:, 0] = False
        return cones.rows[own.any(axis=1)], own[own.any(axis=1)]

    def _with_norms(self, minor: Instance, cones: Ints, own: Mask, z: Floats) -> Instance:
        """Pay for the amount t by which the minor entries r lengthen each norm.

        With R the norm of the other entries, t (t + 2 R) >= |r|^2. That is exact, and each factor can have
        its own unit.
        """
        instance, count = self.instance, len(cones)
        entries = (instance.matrix @ z - instance.rhs)[cones]
        others = np.linalg.norm(np.where(own, 0, entries)[:, 1:], axis=1)
        others[others < ROUNDING * TYPICAL_SIZE] = 0
        largest = abs(instance.matrix[cones.ravel()]).max(axis=1).toarray().reshape(cones.shape)
        r_unit = (largest * own).max(axis=1)
        v_unit = r_unit + 2 * others / TYPICAL_SIZE
        t_unit = r_unit**2 / v_unit

        first = len(minor.cost)
        minor = minor.with_columns(count, 0, np.inf, np.maximum(self.duals[cones[:, 0]], 0) * t_unit)
        t = sparse.eye_array(count, first + count, k=first)
        v, v_constant = sparse.diags_array(t_unit / v_unit) @ t, 2 * others / v_unit
        factors = (2 * own[:, 1:] / r_unit[:, None]).ravel()
        r = sparse.diags_array(factors) @ instance.matrix[cones[:, 1:].ravel()][:, self.columns]
        start = len(minor.rhs)
        minor = minor.with_rows(t + v, AT_LEAST, -v_constant).with_rows(t - v, AT_LEAST, v_constant)
        minor = minor.with_rows(r, AT_LEAST, factors * instance.rhs[cones[:, 1:].ravel()])
        heads = start + np.arange(2 * count).reshape(2, count).T
        tails = start + 2 * count + np.arange(len(factors)).reshape(count, -1)
        return replace(minor, cones=[*minor.cones, Cones("soc", np.hstack([heads, tails]))])


def _slack_rows(instance: Instance, z: Floats) -> Mask:
    """An interior-point method leaves these a tiny dual, which would outweigh a minor part's own costs."""
    surplus = instance.matrix @ z - instance.rhs
    is_slack = instance.plain_rows & (violation(instance.sense, surplus) < -SLACK * TYPICAL_SIZE)
    for cones in instance.cones:
        if cones.kind == "soc":
            entries = surplus[cones.rows]
            room = entries[:, 0] - np.linalg.norm(entries[:, 1:], axis=1)
            is_slack[cones.rows[room > SLACK * TYPICAL_SIZE]] = True
    return is_slack
