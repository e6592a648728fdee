"""A built program over several periods, whose numbers must show which period's data they read."""

from dataclasses import dataclass, replace

import numpy as np

from bpsp_opt.arrays import Floats, Mask
from bpsp_opt.errors import ModelError
from bpsp_opt.program.builders.response import Response
from bpsp_opt.program.entries import Entries
from bpsp_opt.program.form import Form
from bpsp_opt.program.inputs import Inputs
from bpsp_opt.scenarios import Scenarios


def _not_affine() -> ModelError:
    return ModelError(
        "With `time`, a builder's numbers must be affine in its data and outside nonlinear terms, and its structure "
        "must not change. Compute other functions in the model with bp.apply, and pass them as uncertain arguments."
    )


@dataclass(frozen=True)
class AffineInputs(Inputs):
    """The features are the data alone, so a scenario that the law does not cover is refused."""

    response: Response

    def checked_features(self, scenarios: Scenarios, refuse_strays: bool = False) -> tuple[Floats, Mask]:
        table = super().checked_features(scenarios)[0]
        is_trusted = self.response.trusted(table)
        if refuse_strays and not is_trusted.all():
            raise _not_affine()
        return table, is_trusted


def in_the_data(form: Form, response: Response, given: Inputs, factors: Floats) -> tuple[Form, Inputs]:
    """With the law written out in place of the features that stand for the varying numbers."""
    law = response.law()
    if law is None or form.nonlinear:
        raise _not_affine()

    def written_out(entries: Entries) -> Entries:
        varying = law.times(factors).mapped(entries.slopes[:, given.count + np.arange(len(law))])
        return Entries(entries.base + varying.base, varying.slopes)

    form = replace(
        form,
        cost=written_out(form.cost),
        offset=written_out(form.offset),
        rhs=written_out(form.rhs),
        matrix=replace(form.matrix, value=written_out(form.matrix.value)),
        quadratic=replace(form.quadratic, value=written_out(form.quadratic.value)),
    )
    return form, AffineInputs(given.bindings, given.count, given.derive, response)
