"""Linear recourse with so few whole choices that each is tried, in all scenarios at once."""

from dataclasses import replace
from itertools import product

import numpy as np

from bpsp_opt.arrays import Floats, Ints, quietly
from bpsp_opt.program.form import Form
from bpsp_opt.recourse.linear import LinearRecourse

MOST_CHOICES = 32  # about as many batched solves as take the time of one call of an integer solver


class EnumeratedRecourse:
    """`form` holds only this recourse; `columns` numbers its columns in the whole program."""

    def __init__(self, form: Form, columns: Ints) -> None:
        self.form, self.columns = form, columns
        later = np.arange(form.decisions, form.shape[1])
        self._integers = later[form.integer[later]]
        self._lowest, highest = np.ceil(form.lower[self._integers]), np.floor(form.upper[self._integers])
        self._counts = np.maximum(highest - self._lowest + 1, 0)
        # To the rest of the recourse, the integers are decisions.
        order = np.concatenate([np.arange(form.decisions), self._integers, later[~form.integer[later]]])
        rest = form.part(np.arange(form.shape[0]), order, form.decisions + len(self._integers))
        self._rest = LinearRecourse(replace(rest, integer=np.zeros(len(order), dtype=bool)), np.arange(len(order)))

    @property
    def applies(self) -> bool:
        is_few = self._counts.all() and np.log2(self._counts).sum() <= np.log2(MOST_CHOICES)
        return bool(self.form.is_linear and is_few and self._rest.is_batched and len(self._rest.cost))

    @property
    def microseconds(self) -> float:
        return float(self._counts.prod()) * self._rest.microseconds

    @quietly
    def solve(self, x: Floats, features: Floats) -> tuple[Floats]:
        """Values, which are infinite where infeasible or unbounded."""
        x, least = x[self.columns[: self.form.decisions]], np.full(features.shape[1], np.inf)
        for steps in product(*(range(int(count)) for count in self._counts)):
            choice = self._lowest + steps
            values = self._rest.solve(np.append(x, choice), features)[0]
            least = np.minimum(least, values + self.form.cost[self._integers].dot(choice, features))
        return (least,)
