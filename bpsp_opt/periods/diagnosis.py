"""Which constraint, in which period, leaves no feasible move."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints
from bpsp_opt.backends.answer import Effort
from bpsp_opt.backends.backend import Backend
from bpsp_opt.errors import Error, InfeasibleError
from bpsp_opt.periods.stages import Stages
from bpsp_opt.program.form import Name
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.tiling import Tiling
from bpsp_opt.reformulate.elastic import with_penalties

if TYPE_CHECKING:
    from bpsp_opt.periods.tree import Tree

LEVEL = Name("level")
MISSED = 1e-6  # of a scaled row
CERTAIN_ROWS = 1e3  # cost this much more to miss, so that the blame falls on a row that meets an outcome
REMEDY = "Let it be missed at a price, with a recourse variable for what is short or left over; or loosen the limits"


def of_path(stages: Stages, features: Floats, where: str, before: Floats | None = None, levels: bool = False) -> Error:
    """For one path of outcomes, on which the columns that are not NaN in `before` have been chosen already."""
    return _error(stages, blamed_row(stages, features, before), where, levels)


def of_tree(tree: Tree, levels: bool) -> Error:
    """The tree's first rows are copies of the form's, and its last are the levels."""
    stages, origins = tree.stages, tree.origins
    form = tree.form.part(np.arange(len(origins)), np.arange(tree.form.shape[1]))
    instance = Tiling.of_recourse(form, np.zeros((1, 1))).instance
    return _error(stages, _first_missed(stages, instance, origins), "in some of the scenarios", levels)


def _error(stages: Stages, row: int | None, where: str, levels: bool) -> Error:
    if row is not None:
        name, period = stages.form.row_names[row], stages.period_of(int(stages.rows[row]))
        return InfeasibleError(f"In {period} no move meets the constraint {name}, {where}. {REMEDY}.")
    if levels:
        return InfeasibleError("No policy meets the `OnAverage` targets. Lower them, or loosen the limits.")
    return InfeasibleError(f"No policy meets the constraints, {where}. {REMEDY}.")


def blamed_row(stages: Stages, features: Floats, before: Floats | None = None) -> int | None:
    form = stages.form
    instance = Tiling.of_recourse(replace(form, decisions=0), features[:, None]).instance
    if before is not None:
        instance = instance.fixing(~np.isnan(before), before)
    return _first_missed(stages, instance, np.arange(form.shape[0]))


def _first_missed(stages: Stages, instance: Instance, origins: Ints) -> int | None:
    """The first row that is missed, where as little is missed as can be and that as late as can be."""
    prices = (np.where(stages.form.certain_linear_rows, CERTAIN_ROWS, 1) * (2 - stages.rows / stages.count))[origins]
    elastic = with_penalties(instance, np.arange(len(origins)), prices, prices)
    with clock.overtime():
        z = Backend("").solve(elastic, Effort(gap=0.1, proves=False, needs_every_column=False)).z
    missed = [] if z is None else origins[z[len(instance.cost) :].reshape(2, -1).sum(axis=0) > MISSED].tolist()
    return min(missed, key=lambda row: stages.rows[row], default=None)
