"""Recourse with integers, cones, squares or nonlinear terms, evaluated by solving tiles of scenarios."""

from dataclasses import replace

import numpy as np

from bpsp_opt.arrays import Array, chunks
from bpsp_opt.errors import SolverError
from bpsp_opt.program.form import Form
from bpsp_opt.progress import progress
from bpsp_opt.solvers import backend
from bpsp_opt.solvers.samples import FEASIBILITY, Settings
from bpsp_opt.solvers.tiling import Tiling, losses_at

TILE = 20_000  # entries


class TiledRecourse:
    """`form` holds only this recourse; `columns` numbers its columns in the whole program."""

    def __init__(self, form: Form, columns: Array, settings: Settings, native: backend.Native) -> None:
        self.form, self.columns, self.native = form, columns, native
        self.is_discrete = bool(form.integer[form.decisions :].any() or form.sos)
        solver = None if form.is_linear else settings.solver
        self.settings = replace(settings, solver=solver, deadline=np.inf, gap=1e-9, proves=True)
        self.size = len(form.matrix) + sum(form.shape) + 10 * len(form.nonlinear)
        slow = form.nonlinear or solver is not None
        branching = 2000 * (1 + form.integer[form.decisions :].sum())
        self.microseconds = branching + 30 * self.size if self.is_discrete else self.size * (15 if slow else 2)

    def solve(self, x: Array, features: Array) -> tuple[Array, Array]:
        """Values (infinite where infeasible or unbounded), and the columns' values by scenario."""
        values, z = np.empty(features.shape[1]), np.full((self.form.shape[1], features.shape[1]), np.nan)
        x, left = x[self.columns[: self.form.decisions]], np.arange(len(values))
        if self.is_discrete and self.form.is_linear and len(values) > 1:  # the relaxation is often whole already
            self._by_tiles(x, features, values, z, self.size, relaxed=True)
            whole = z[self.form.decisions :][self.form.integer[self.form.decisions :]]
            left = np.flatnonzero((values < np.inf) & ~(np.abs(whole - np.rint(whole)) < 1e-7).all(axis=0))
        # Branching on several scenarios at once would multiply their trees.
        own_values, own_z = values[left], np.full((len(z), len(left)), np.nan)
        self._by_tiles(x, features[:, left], own_values, own_z, TILE if self.is_discrete else self.size, relaxed=False)
        values[left], z[:, left] = own_values, own_z
        return values, z

    def _by_tiles(self, x: Array, features: Array, values: Array, z: Array, size: int, relaxed: bool) -> None:
        tiles = list(chunks(len(values), size, TILE))
        with progress("Evaluating", len(tiles)) as step:
            for tile in tiles:
                self._fill(x, features[:, tile], values[tile], z[:, tile], relaxed)
                step()

    def _fill(self, x: Array, features: Array, values: Array, z: Array, relaxed: bool) -> None:
        form, first = self.form, self.form.decisions
        tiling = Tiling(form, np.ones(form.shape[0], dtype=bool), np.arange(form.shape[1]) >= first, features)
        flat = tiling.weighted(np.ones(len(values)))
        flat.integer[: None if relaxed else first] = False
        for leeway in (0.0, FEASIBILITY):  # a decision from an interior-point solver is feasible only nearly
            flat.lower[:first], flat.upper[:first] = (x + sign * leeway * (1 + np.abs(x)) for sign in (-1, 1))
            try:
                answer = backend.solve(flat, self.settings, self.native)
            except SolverError:
                if leeway:
                    raise
                continue
            if answer.z is not None:
                z[:] = tiling.by_scenario(answer.z)
                values[:] = losses_at(form, z, features)
                return
        if len(values) == 1:
            values[:] = np.inf if answer.status == "infeasible" else -np.inf
            return
        for half in (slice(len(values) // 2), slice(len(values) // 2, None)):
            self._fill(x, features[:, half], values[half], z[:, half], relaxed)
