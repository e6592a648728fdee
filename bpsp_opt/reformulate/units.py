"""Units in which solvers' absolute tolerances make sense, whatever units the user chose."""

from dataclasses import dataclass, replace

import numpy as np

from bpsp_opt.arrays import Floats
from bpsp_opt.program.entries import Triplets
from bpsp_opt.program.form import Form
from bpsp_opt.reformulate import cones
from bpsp_opt.reformulate.magnitudes import Magnitudes, Typical

# What a typical row or column measures after scaling. It is above 1 so that solvers' tolerances, 1e-6 at
# worst, stay clear of the digits that users compare.
TYPICAL_SIZE = 16.0
FEASIBILITY = 1e-6  # by how much a scaled row may be missed, beyond rounding
LEAST_COST, LARGEST_COST = 1e-3, 1e6  # the range in which the simplex method's dual tolerance of 1e-7 works
LARGEST_OUTLIER = 1e9  # for the few costs far above the rest, which are seldom paid
NEGLIGIBLE_COST = 1e-15  # as a share of the largest


@dataclass(frozen=True)
class Units:
    """A scaled row is the user's divided by its unit. A user's column is the scaled one times its unit."""

    rows: Floats
    columns: Floats


def scaled(form: Form, typical: Typical) -> tuple[Form, Units]:
    """An equivalent form whose rows and continuous columns all have about `TYPICAL_SIZE`."""
    if form.nonlinear:  # its terms are expressions in the user's own columns
        return form, Units(np.ones(form.shape[0]), np.ones(form.shape[1]))
    form = cones.in_product_form(form)
    units = _units(form, Magnitudes(form, typical))
    terms, squares, columns = form.matrix, form.quadratic, units.columns
    form = replace(
        form,
        lower=form.lower / columns,
        upper=form.upper / columns,
        cost=form.cost.times(columns),
        rhs=form.rhs.times(1 / units.rows),
        matrix=_times(terms, columns[terms.column] / units.rows[terms.row]),
        quadratic=_times(squares, columns[squares.row] * columns[squares.column]),
        start={},
        sizes=None,
    )
    if any(group.kind == "exp" for group in form.cones):
        form = cones.mixed(form, cones.exponential_shifts(form, units.rows))
    return cones.in_standard_form(form), units


def _times(terms: Triplets, factors: Floats) -> Triplets:
    return replace(terms, value=terms.value.times(factors))


def _units(form: Form, sizes: Magnitudes) -> Units:
    """Powers of two lose no digits, so whole numbers stay whole."""
    rows = np.rint(sizes.rows)
    columns = np.where(np.isnan(sizes.columns), 1.0, 2 ** np.rint(sizes.columns) / TYPICAL_SIZE)
    for group in form.cones:
        if group.kind == "soc":
            entries = group.rows[:, 1:] if group.rows.shape[1] > 1 else group.rows
            rows[group.rows] = rows[entries].max(axis=1, keepdims=True)
        elif group.kind == "exp":
            rows[group.rows[:, 0]] = rows[group.rows[:, 1]]
        elif (balance := cones.balance(group)) is not None:
            rows[balance.products] = (rows[balance.factors] @ balance.exponents)[:, None]
    return Units(2**rows / TYPICAL_SIZE, columns)


def typical_cost(*costs: Floats) -> float:
    """A power of two near the median cost, and not too far below the largest."""
    sizes = _significant(costs)
    return _power_of_two(max(np.median(sizes), sizes.max() / LARGEST_COST))


def cost_unit(*costs: Floats) -> float:
    """What to divide an objective by: its typical cost, or less if the smallest would otherwise be lost."""
    sizes = _significant(costs)
    median = np.median(sizes)
    unit = np.clip(sizes.min() / LEAST_COST, median / LARGEST_COST, median)
    return _power_of_two(max(unit, sizes.max() / LARGEST_OUTLIER))


def _significant(costs: tuple[Floats, ...]) -> Floats:
    sizes = np.abs(np.concatenate([np.ravel(cost) for cost in costs]))
    return sizes[sizes > NEGLIGIBLE_COST * sizes.max()] if sizes.any() else np.ones(1)


def _power_of_two(size: np.floating) -> float:
    return float(2 ** np.rint(np.log2(size)))
