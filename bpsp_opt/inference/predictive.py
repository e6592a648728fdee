"""Scenarios of chosen names, from a belief about the latents."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bpsp_opt.arrays import Array, chunks
from bpsp_opt.errors import ModelError, listing
from bpsp_opt.inference.beliefs import Belief
from bpsp_opt.model.model import Model
from bpsp_opt.model.simulate import Simulator
from bpsp_opt.sampling import nested_uniforms, uniforms
from bpsp_opt.scenarios import Scenarios, check_size


class Predictive:
    """A point's first coordinates drive the outcomes, and its last the latents."""

    def __init__(self, model: Model, belief: Belief, changes: list[dict[str, Any]], names: Iterable[str]) -> None:
        self.belief, self.changes = belief, changes
        known = [*model.named, *(name for change in changes for name in change)]
        names = list(names)
        if unknown := [name for name in names if name not in known]:
            raise ModelError(
                f"The posterior has no {listing(unknown)}; it has {listing(known, 20)}. Add it with "
                "model.predict or model.derive before fitting."
            )
        computed = list(model.named) if changes or not names else names  # a what-if may read any name
        self.simulator = Simulator(model, computed)
        self.labels = {n: model[n].labels for n in computed if any(x is not None for x in model[n].labels)}
        self.outcome_width = self.simulator.width
        self.width = self.outcome_width + belief.width
        self.size = max(self.width, sum(model[name].size for name in computed))
        self.microseconds = 0.04 * self.width + self.simulator.microseconds  # a rough cost per scenario

    def points(self, n: int, rng: np.random.Generator, centred: bool = False) -> Array:
        check_size(n, self.size)
        return uniforms(n, self.width, rng, centred)

    def nested_points(
        self, draws: int, repeats: int, rng: np.random.Generator, centred: bool = True
    ) -> tuple[Array, Array]:
        """Points for an even number of draws of the latents, and `repeats` stratified outcomes for each."""
        check_size(draws * repeats, self.size)
        outer = uniforms(draws, self.belief.width, rng, centred)
        # Mirrored draws share their outcomes' points, so that their difference shows the latents alone.
        offsets = uniforms(draws // 2, self.outcome_width, rng, centred)
        return outer, np.tile(nested_uniforms(offsets, repeats, rng), (2, 1))

    def at(self, points: Array) -> Scenarios:
        parts = [
            self.simulator(self.belief.latents(points[rows, self.outcome_width :]), points[rows])
            for rows in chunks(len(points), max(self.width, self.simulator.largest), 1 << 18)
        ]
        return self._scenarios(parts, np.arange(len(points)))

    def given(self, latents: dict[str, Array], points: Array, repeats: int) -> Scenarios:
        """`repeats` consecutive scenarios for each draw of the latents."""
        draws = len(points) // repeats
        parts = [
            self.simulator(
                {name: array[rows] for name, array in latents.items()},
                points[rows.start * repeats : rows.stop * repeats],
                repeats,
            )
            for rows in chunks(draws, repeats * self.simulator.largest, 1 << 18)
        ]
        return self._scenarios(parts, np.repeat(np.arange(draws), repeats))

    def _scenarios(self, parts: list[dict[str, Array]], groups: Array) -> Scenarios:
        values = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        scenarios = Scenarios(values, labels=self.labels, groups=groups)
        scenarios.outcomes = frozenset(name for name, op in self.simulator.targets.items() if op.is_outcome)
        for change in self.changes:
            scenarios = scenarios.assign(**change)
        return scenarios
