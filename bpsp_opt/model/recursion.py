"""A recursion as one operation of the graph, with a gradient that costs a few passes whatever its length.

The forward loop runs on plain arrays. Backward, the step's Jacobians at all times come from one batch, in
which time is folded into the axis of draws. What is left of backpropagation through time is a linear recursion.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd import make_vjp
from autograd.extend import defvjp_argnums, primitive
from autograd.tracer import isbox

from bpsp_opt.arrays import Array, Floats, Ints
from bpsp_opt.model.graph import Constant, Op, Slot, in_order
from bpsp_opt.model.links import NO_TAGS, UNTAGGED, Links, places_within

MAX_COUPLED = 64  # state entries that affect each other; beyond it, tracing the loop beats forming Jacobians


class Step:
    """The graph from slots for the state, the inputs' rows and the fixed values to the next state."""

    def __init__(self, states: Sequence[Op], rows: Sequence[Op], fixed: Sequence[Op], results: list[Op]) -> None:
        self.states, self.rows, self.fixed, self.results = list(states), list(rows), list(fixed), results
        self.slots = [*states, *rows, *fixed]
        order = in_order(results)
        self.constants = [op for op in order if isinstance(op, Constant)]
        self.body = [op for op in order if not isinstance(op, Constant | Slot)]
        self.ends = np.cumsum([state.size for state in states])

    def compiled(self, traced: bool) -> Callable[[list[Array]], list[Array]]:
        """A function from the slots' values to the next state, with the graph looked up once."""
        place = {op: i for i, op in enumerate([*self.slots, *self.constants, *self.body])}
        calls = [(op.compute if traced else op.untraced(), [place[arg] for arg in op.args]) for op in self.body]
        constants, results = [op.value for op in self.constants], [place[op] for op in self.results]

        def advance(values: list[Array]) -> list[Array]:
            values = values + constants
            for function, arguments in calls:
                values.append(function(*[values[i] for i in arguments]))
            return [values[i] for i in results]

        return advance

    def flat(self, parts: Sequence[Array], leading: int) -> Array:
        """The state's parts side by side, after their `leading` axes."""
        parts = [anp.reshape(part, (*part.shape[:leading], -1)) for part in parts]
        return parts[0] if len(parts) == 1 else anp.concatenate(parts, axis=-1)

    def parts(self, flat: Array) -> list[Array]:
        return [
            flat[..., end - state.size : end].reshape((*flat.shape[:-1], *state.shape))
            for state, end in zip(self.states, self.ends)
        ]

    def next_tags(self, links: Links, state: Ints, others: Sequence[Ints]) -> Ints:
        tags: dict[Op, Ints] = dict(zip(self.slots, [*self.parts(state), *others]))
        for op in self.body:
            tags[op] = op.tags(links, *(tags.get(arg, NO_TAGS) for arg in op.args))
        return np.concatenate([np.broadcast_to(tags[op], op.shape).ravel() for op in self.results])

    @cached_property
    def coupled(self) -> tuple[Ints, Ints]:
        """Each state entry's place among those that it is coupled to; and by place, those entries themselves."""
        entries = np.arange(self.ends[-1])
        links = Links(len(entries))
        links.link(entries, self.next_tags(links, entries, [NO_TAGS] * (len(self.rows) + len(self.fixed))))
        groups = links.components()
        places = places_within(groups)
        if places.max() >= MAX_COUPLED:
            return places, entries[None]
        members = np.zeros((places.max() + 1, groups.max() + 1), dtype=np.intp)
        members[places, groups] = entries
        return places, members[:, groups]


def _forward(step: Step, *batches: Array) -> Array:
    """Draws x times x state entries."""
    count, fixed_from = len(step.states), len(step.states) + len(step.rows)
    traced = any(map(isbox, batches))
    advance = step.compiled(traced)
    state, fixed = list(batches[:count]), list(batches[fixed_from:])
    inputs = [anp.swapaxes(batch, 0, 1) for batch in batches[count:fixed_from]]
    history = []
    for rows in zip(*(inputs if traced else map(np.ascontiguousarray, inputs))):
        state = advance([*state, *rows, *fixed])
        history.append(state)
    stack = anp.stack if traced else np.array
    return anp.swapaxes(step.flat([stack(part) for part in zip(*history)], 2), 0, 1)


def _backward(argnums: Sequence[int], states: Floats, args: tuple[Any, ...], _: Any) -> Callable[[Floats], Any]:
    step, *batches = args
    draws, times, size = states.shape
    count, fixed_from = len(step.states), len(step.states) + len(step.rows)

    def fold(by_time: Floats) -> Floats:
        return by_time.reshape(times * draws, *by_time.shape[2:])

    before = fold(np.concatenate([step.flat(batches[:count], 1)[None], states.swapaxes(0, 1)[:-1]]))
    others = [fold(x.swapaxes(0, 1)) for x in batches[count:fixed_from]]
    others += [fold(np.broadcast_to(x, (times, *x.shape))) for x in batches[fixed_from:]]
    wanted = [argnum - 1 for argnum in argnums if argnum > count]
    advance = step.compiled(traced=True)

    def from_state(state: Array) -> Array:
        return step.flat(advance([*step.parts(state), *others]), 1)

    def from_others(chosen: Sequence[Array]) -> Array:
        values = [*step.parts(before), *others]
        for position, i in enumerate(wanted):
            values[i] = chosen[position]
        return step.flat(advance(values), 1)

    def pull_back(gradient: Floats) -> list[Floats]:
        # One product gives a row of the Jacobian for every group of coupled entries at once.
        places, partners = step.coupled
        product = make_vjp(from_state)(before)[0]
        rows = [product(np.broadcast_to(1.0 * (places == k), before.shape)) for k in range(len(partners))]
        jacobians = np.stack(rows, axis=1).reshape(times, draws, len(partners), size)
        adjoints = np.concatenate([np.zeros((1, draws, size)), gradient.swapaxes(0, 1)])
        if len(partners) == 1:
            for earlier, later, slope in zip(adjoints[-2::-1], adjoints[::-1], jacobians[::-1, :, 0]):
                earlier += slope * later
        else:
            for earlier, later, jacobian in zip(adjoints[-2::-1], adjoints[::-1], jacobians[::-1]):
                earlier += np.einsum("dkj,dkj->dj", jacobian, later[:, partners])
        found = dict(enumerate(step.parts(adjoints[0])))
        if wanted:
            pulled = make_vjp(from_others)([others[i - count] for i in wanted])[0](fold(adjoints[1:]))
            for i, folded in zip(wanted, pulled):
                by_time = folded.reshape(times, draws, *folded.shape[1:])
                found[i] = by_time.swapaxes(0, 1) if i < fixed_from else by_time.sum(axis=0)
        return [found[argnum - 1] for argnum in argnums]

    return pull_back


_forward_with_adjoint = primitive(_forward)
defvjp_argnums(_forward_with_adjoint, _backward)


class Recursion(Op):
    """Times x state entries. Its arguments are the values of the step's slots: starts, inputs and fixed values."""

    def __init__(self, step: Step, times: int, *args: Op) -> None:
        super().__init__((times, int(step.ends[-1])), *args)
        self.step = step

    @property
    def largest(self) -> int:
        return self.shape[0] * max(self.shape[1], *(op.largest for op in (*self.step.slots, *self.step.body)))

    @property
    def work(self) -> int:
        return self.size + self.shape[0] * sum(op.work for op in self.step.body)

    def compute(self, *values: Array) -> Array:
        draws = max((len(v) for v, op in zip(values, self.args) if not isinstance(op, Constant)), default=1)
        batches = [
            np.broadcast_to(v, (draws, *op.shape)) if isinstance(op, Constant) else v
            for v, op in zip(values, self.args)
        ]
        has_adjoint = self.step.coupled[0].max() < MAX_COUPLED
        return (_forward_with_adjoint if has_adjoint else _forward)(self.step, *batches)

    def tags(self, links: Links, *tags: Ints) -> Ints:
        count, fixed_from = len(self.step.states), len(self.step.states) + len(self.step.rows)
        full = [np.broadcast_to(own, op.shape) for own, op in zip(tags, self.args)]
        others = [*(links.reduce(own, (0,))[0] for own in full[count:fixed_from]), *full[fixed_from:]]
        state = np.concatenate([own.ravel() for own in full[:count]])
        while True:  # until the tags have spread as far as they can
            later = np.broadcast_to(links.join(state, self.step.next_tags(links, state, others)), state.shape)
            if np.array_equal(later > UNTAGGED, state > UNTAGGED):
                return later
            state = later
