"""Recourse with integers, cones, squares or nonlinear terms, evaluated by solving tiles of scenarios."""

from dataclasses import replace

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints, Mask, chunks
from bpsp_opt.backends import certificate
from bpsp_opt.backends.answer import Answer, Effort
from bpsp_opt.backends.backend import Backend
from bpsp_opt.cores import on_all_cores
from bpsp_opt.errors import SolverError
from bpsp_opt.program.form import Form
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.tiling import Tiling, losses_at
from bpsp_opt.progress import progress
from bpsp_opt.reformulate.units import FEASIBILITY, TYPICAL_SIZE

TILE = 20_000  # entries solved in one call
EXACT = Effort(gap=1e-9, needs_every_column=False)
WHOLE = 1e-9  # the distance from an integer at which a relaxed value is taken as whole


class TiledRecourse:
    """`form` holds only this recourse; `columns` numbers its columns in the whole program."""

    def __init__(self, form: Form, columns: Ints, backend: Backend) -> None:
        self.form, self.columns, self.backend = form, columns, backend
        self._integers = form.integer & (np.arange(form.shape[1]) >= form.decisions)
        self.is_discrete = bool(self._integers.any() or form.sos)
        self._size = len(form.matrix) + sum(form.shape) + 10 * len(form.nonlinear)
        self._first_choice = backend.for_recourse_of(form)

    @property
    def microseconds(self) -> float:
        """A rough cost per scenario."""
        if self.is_discrete:
            return 2000 * (1 + int(self._integers.sum())) + 30 * self._size
        return self._size * (15 if self.form.nonlinear else 2)

    def solve(self, x: Floats, features: Floats) -> tuple[Floats, Floats]:
        """Values (infinite where infeasible or unbounded), and the columns' values by scenario."""
        x, count = x[self.columns[: self.form.decisions]], features.shape[1]
        values, z = np.full(count, np.nan), np.full((self.form.shape[1], count), np.nan)
        if self.is_discrete and self.form.is_linear and count > 1:  # the relaxation is often whole already
            self._by_tiles(x, features, values, z, TILE, relaxed=True)
        # Branching on several scenarios at once would multiply their trees.
        self._by_tiles(x, features, values, z, 1 if self.is_discrete else TILE, relaxed=False)
        return values, z

    def _by_tiles(self, x: Floats, features: Floats, values: Floats, z: Floats, entries: int, relaxed: bool) -> None:
        """Fill in the scenarios whose value is still NaN."""
        left = np.flatnonzero(np.isnan(values))
        tiles = [left[part] for part in chunks(len(left), self._size, entries)]
        # Other solvers are reached through the user's modelling language, which is not safe in threads.
        each = on_all_cores if self.form.is_linear and self.backend.runs_on_highs else map
        with progress("Evaluating", len(tiles)) as step:
            for tile, solved in zip(tiles, each(lambda tile: self._tile(x, features[:, tile], relaxed), tiles)):
                values[tile], z[:, tile] = solved
                step()

    def _tile(self, x: Floats, features: Floats, relaxed: bool) -> tuple[Floats, Floats]:
        tiling, count = Tiling.of_recourse(self.form, features), features.shape[1]
        instance = tiling.weighted(np.ones(count))
        answer = self._given(x, instance.relaxed() if relaxed else instance)
        if answer.z is not None:
            z = tiling.by_scenario(answer.z)
            values = losses_at(self.form, z, features)
            return np.where(self._is_whole(tiling, answer.z), values, np.nan) if relaxed else values, z
        if count == 1:
            value = np.inf if answer.ending == "infeasible" else np.nan if relaxed else -np.inf
            return np.full(1, value), np.full((self.form.shape[1], 1), np.nan)
        halves = [self._tile(x, half, relaxed) for half in np.array_split(features, 2, axis=1)]
        return np.concatenate([half[0] for half in halves]), np.hstack([half[1] for half in halves])

    def _is_whole(self, tiling: Tiling, z: Floats) -> Mask:
        """By scenario: whether its integers are whole, and stay feasible when rounded, as a big M may not."""
        rounded = tiling.instance.rounded(z)
        is_near = tiling.by_scenario(np.abs(z - rounded))[self._integers] < WHOLE
        broken = certificate.broken_rows(tiling.instance, rounded)[tiling.rows.of(np.arange(self.form.shape[0]))]
        return np.asarray(is_near.all(axis=0) & ~broken.any(axis=0))

    def _given(self, x: Floats, instance: Instance) -> Answer:
        """The best recourse. A decision from an interior-point solver is feasible only nearly, so it may shift."""
        leeway = FEASIBILITY * (1 + np.abs(x) / TYPICAL_SIZE) * ~self.form.integer[: len(x)]
        attempts = [(0.0, self._first_choice), (1.0, self._first_choice)]
        attempts += [(1.0, self.backend)] * (self._first_choice.solver is not self.backend.solver)
        failure = None
        for share, backend in attempts:
            try:
                answer = backend.solve(with_decision(instance, x, share * leeway), EXACT)
            except SolverError as error:
                failure = error
                continue
            if answer.ending == "time_limit":
                raise clock.OutOfTime
            if answer.z is not None or (share and answer.ending in ("infeasible", "unbounded")):
                return answer
        raise failure or SolverError("The solver found no recourse for the decision. Check its options.")


def with_decision(instance: Instance, x: Floats, leeway: Floats | float = 0.0) -> Instance:
    """With its first columns held within `leeway` of `x`."""
    lower, upper, integer = instance.lower.copy(), instance.upper.copy(), instance.integer.copy()
    lower[: len(x)], upper[: len(x)], integer[: len(x)] = x - leeway, x + leeway, False
    return replace(instance, lower=lower, upper=upper, integer=integer)
