"""Scenarios of chosen names, from a belief about the latents."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Array, Floats, chunks
from bpsp_opt.errors import ModelError, listing
from bpsp_opt.inference.beliefs import Belief
from bpsp_opt.inference.what_ifs import Assignment, WhatIfs
from bpsp_opt.model.graph import Op, in_order
from bpsp_opt.model.model import Model
from bpsp_opt.model.nodes import Node
from bpsp_opt.model.simulate import Simulator, is_latent, runs_users_code, uniform_spans
from bpsp_opt.model.threads import MAX_THREADS, in_threads
from bpsp_opt.sampling import nested_uniforms, uniforms
from bpsp_opt.scenarios import Scenarios, check_size

CHUNK = 1 << 18  # numbers in the largest array of one chunk of scenarios, so that it stays in the cache


class _Unshared(np.ndarray):
    """Marks an array that nothing else holds."""


class _Drawn(Scenarios):
    """Takes over such arrays. Paging in fresh memory for a copy takes as long as drawing them."""

    def _add(self, name: str, data: Any, labels: Any) -> None:
        is_unshared = isinstance(data, _Unshared)
        super()._add(name, data[:1] if is_unshared else data, labels)
        if is_unshared:
            self._values[name] = np.asarray(data)


class Predictive:
    """A point's first coordinates drive the outcomes, and its last the latents."""

    def __init__(self, model: Model, belief: Belief, changes: WhatIfs | None, names: Iterable[str]) -> None:
        named = changes.named if changes else model.named
        names = list(names)
        if unknown := [name for name in names if name not in named]:
            raise ModelError(
                f"The posterior has no {listing(unknown)}; it has {listing(named, 20)}. Add it with "
                "model.predict or model.derive before fitting."
            )
        self.belief = belief
        self.nodes = {name: named[name] for name in names or named}
        self.assigned = changes.changed_names(model) if changes else frozenset()
        drawn = model.named if changes else self.nodes  # a what-if may read any name
        self.spans = uniform_spans(node.op for node in drawn.values())
        self.simulator = Simulator({name: node.op for name, node in drawn.items()}, self.spans)
        self.has_users_code = runs_users_code(in_order(node.op for node in (*model.named.values(), *named.values())))
        self.outcome_width = self.simulator.width
        self.width = self.outcome_width + belief.width
        self.size = max(self.width, sum(node.size for node in (drawn | self.nodes).values()))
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

    def at(self, points: Floats) -> Scenarios:
        """One scenario for each point."""
        return self._scenarios(lambda rows: self.belief.latents(points[rows, self.outcome_width :]), points, 1)

    def given(self, latents: dict[str, Floats], points: Floats, repeats: int) -> Scenarios:
        """`repeats` consecutive scenarios for each draw of the latents."""
        return self._scenarios(lambda rows: {name: x[rows] for name, x in latents.items()}, points, repeats)

    def _scenarios(self, latents: Callable[[slice], dict[str, Floats]], points: Floats, repeats: int) -> Scenarios:
        draws = len(points) // repeats
        known: dict[Op, Floats] = {}

        def simulated(nodes: dict[str, Node]) -> Scenarios:
            targets = {name: node.op for name, node in nodes.items()}
            # A what-if is a function of all the scenarios at once, so it cannot be computed in chunks.
            for op in in_order(targets.values(), given=is_latent) if self.assigned else ():
                if isinstance(op, Assignment) and op not in known:
                    known[op] = simulated(op.seen).assign(**{op.name: op.change})[op.name]
            simulator = Simulator(targets, self.spans, known) if self.assigned else self.simulator
            values = {name: np.empty((len(points), *op.shape), order="F") for name, op in targets.items()}

            def fill(rows: slice) -> None:
                if rows.start:
                    clock.check()
                own = slice(rows.start * repeats, rows.stop * repeats)
                part = simulator(latents(rows), points[own], repeats, {op: x[own] for op, x in known.items()})
                for name, array in values.items():
                    array[own] = part[name]

            parts = list(chunks(draws, max(points.shape[1], repeats * simulator.largest), CHUNK))
            in_threads(fill, parts, most=1 if self.has_users_code else MAX_THREADS)
            scenarios = _Drawn(
                {name: array.view(_Unshared) for name, array in values.items()},
                labels={name: node.labels for name, node in nodes.items() if any(x is not None for x in node.labels)},
                groups=np.repeat(np.arange(draws), repeats),
            )
            scenarios.outcomes = frozenset(name for name, op in targets.items() if op.is_outcome)
            if self.assigned:
                known.update({op: scenarios[name] for name, op in targets.items() if op.args})
            return scenarios

        scenarios = simulated(self.nodes)
        scenarios.assigned = self.assigned
        return scenarios
