"""Which constraint, in which period, leaves no feasible move."""

from dataclasses import replace

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Floats
from bpsp_opt.backends.answer import Effort
from bpsp_opt.backends.backend import Backend
from bpsp_opt.errors import Error, InfeasibleError
from bpsp_opt.periods.stages import Stages
from bpsp_opt.program.form import Name
from bpsp_opt.program.tiling import Tiling
from bpsp_opt.reformulate.elastic import with_penalties

LEVEL = Name("level")
MISSED = 1e-6  # of a scaled row
CERTAIN_ROWS = 1e3  # cost this much more to miss, so that the blame falls on a row that meets an outcome
REMEDY = "Let it be missed at a price, with a recourse variable for what is short or left over; or loosen the limits"


def out_of_time() -> Error:
    return clock.OutOfTime()


def of_path(stages: Stages, features: Floats, where: str, before: Floats | None = None, levels: bool = False) -> Error:
    """For one path of outcomes, on which the columns that are not NaN in `before` have been chosen already."""
    row = blamed_row(stages, features, before)
    if row is not None:
        name, period = stages.form.row_names[row], stages.period_of(int(stages.rows[row]))
        return InfeasibleError(f"In {period} no move meets the constraint {name}, {where}. {REMEDY}.")
    if levels:
        return InfeasibleError(f"The `OnAverage` targets cannot be met, {where}. Lower them, or loosen the limits.")
    return InfeasibleError(f"No policy meets the constraints, {where}. {REMEDY}.")


def blamed_row(stages: Stages, features: Floats, before: Floats | None = None) -> int | None:
    """The first row that is missed, where as little is missed as can be and that as late as can be."""
    form = stages.form
    instance = Tiling.of_recourse(replace(form, decisions=0), features[:, None]).instance
    if before is not None:
        instance = instance.fixing(~np.isnan(before), before)
    prices = np.where(form.certain_linear_rows, CERTAIN_ROWS, 1) * (2 - stages.rows / stages.count)
    elastic = with_penalties(instance, np.arange(form.shape[0]), prices, prices)
    with clock.overtime():
        z = Backend("").solve(elastic, Effort(gap=0.1, proves=False, needs_every_column=False)).z
    missed = [] if z is None else np.flatnonzero(z[form.shape[1] :].reshape(2, -1).sum(axis=0) > MISSED).tolist()
    return min(missed, key=lambda row: stages.rows[row], default=None)
