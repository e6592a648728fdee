"""A model's log joint density on unconstrained coordinates, for a batch of draws at once."""

from collections.abc import Callable, Collection, Mapping
from copy import copy
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np
from autograd import make_vjp
from autograd.extend import SparseObject, defvjp, primitive, vspace

from bpsp_opt import clock
from bpsp_opt.arrays import Array, Floats, Shape, chunks, quietly
from bpsp_opt.errors import ModelError
from bpsp_opt.model import special
from bpsp_opt.model.blocks import Blocks
from bpsp_opt.model.distributions.continuous import Normal
from bpsp_opt.model.graph import Constant, Op, Random, in_order, run, typical_values
from bpsp_opt.model.model import Model
from bpsp_opt.model.structure import Structure, batch_shape
from bpsp_opt.model.supports import Support
from bpsp_opt.model.threads import in_threads
from bpsp_opt.tables import entry_names

CHUNK = 1 << 19  # numbers in the largest array of one chunk of draws, so that memory stays flat


@primitive
def _columns(z: Array, span: slice, shape: Shape) -> Array:
    return z[:, span].reshape(len(z), *shape)


def _columns_vjp(_: Array, z: Array, span: slice, shape: Shape) -> Callable[[Array], Any]:
    def add_into(g: Array, total: Array) -> Array:
        total[:, span] += g.reshape(total[:, span].shape)
        return total

    return lambda g: SparseObject(vspace(z), partial(add_into, g))


defvjp(_columns, _columns_vjp)


def _by_draw(part: Array) -> Array:
    return part if np.ndim(part) < 2 else part.sum(axis=tuple(range(1, part.ndim)))


def _total(weights: list[float], needed: list[bool], *parts: Array) -> tuple[Array, list[Array]]:
    """All terms in one traced step: autograd's cost per step outweighs the arithmetic of most."""
    value = sum(weight * _by_draw(part) for weight, part in zip(weights, parts))
    return value, [
        np.full(part.shape, weight) if wanted else None for weight, part, wanted in zip(weights, parts, needed)
    ]


class Density:
    """The unconstrained coordinates are those of all latents, side by side.

    Without `jacobian` the density is that of the natural scale, whose mode is the MAP estimate; without
    `prior` too, it is the likelihood.
    """

    def __init__(self, model: Model, prior: bool = True, jacobian: bool = True) -> None:
        self.model, self.prior, self.jacobian = model, prior, jacobian
        self.supports: dict[Random, Support] = {op: op.distribution.values_lie_in for op in model.latents}
        self.flat: Collection[Random] = ()
        self.is_timed = False
        self.free_shapes = {op: self.supports[op].free_shape(op.shape) for op in model.latents}
        ends = np.cumsum([0, *map(prod, self.free_shapes.values())])
        self.spans = {op: slice(a, b) for op, a, b in zip(model.latents, ends, ends[1:])}
        self.dim = int(ends[-1])
        self.order = in_order([*model.latents, *(t for seen in model.observations for t in seen.terms)])
        computed = [op for op in self.order if not isinstance(op, Constant)]
        factoring = sum(4 * op.size * op.shape[-1] for op in model.latents if op.distribution.event_ndim == 2)
        self.width = max([1, self.dim, *(op.largest for op in computed)])
        self.work = max(1, sum(op.work for op in computed) + factoring)  # numbers computed for one draw
        terms = [(seen.weight, term) for seen in model.observations for term in seen.terms]
        self._by_entry = [(weight, term.by_entry) for weight, term in terms if not isinstance(term, Constant)]

    def _changed(self, **attributes: Any) -> Density:
        twin = copy(self)
        vars(twin).update(attributes)
        return twin

    def timed(self) -> Density:
        """A twin that raises `clock.OutOfTime` after the deadline, which ends every loop that evaluates it."""
        return self._changed(is_timed=True)

    def in_charts(self, charts: Mapping[Random, Support]) -> Density:
        """The same distribution, in other coordinates for some latents."""
        return self._changed(supports={**self.supports, **charts})

    def without_prior_of(self, *latents: Random) -> Density:
        return self._changed(flat=latents)

    @property
    def is_known_normal(self) -> bool:
        """Whether the latents are independent normals that no observation involves, as a filter's state is."""
        return not self._by_entry and all(
            type(op.distribution) is Normal and all(isinstance(arg, Constant) for arg in op.args)
            for op in self.model.latents
        )

    @cached_property
    def structure(self) -> Structure:
        return Structure(self.spans, [term for _, term in self._by_entry])

    @cached_property
    def blocks(self) -> Blocks:
        return self.structure.best_blocks()

    def evaluate(self, z: Array, order: list[Op]) -> tuple[dict[Op, Array], dict[Random, Array]]:
        """The values of `order` at `z`, and each latent's log Jacobian if it has one."""
        jacobians = {}

        def realise(op: Random, values: dict[Op, Array]) -> Array:
            free = _columns(z, self.spans[op], self.free_shapes[op])
            parameters = op.aligned(values[arg] for arg in op.args)
            value, jacobians[op] = self.supports[op].constrain(free, parameters)
            return value

        return run(order, realise), jacobians

    @quietly
    def constrain(self, z: Floats) -> dict[str, Floats]:
        values, _ = self.evaluate(z, in_order(self.model.latents))
        return {op.name: values[op] for op in self.model.latents}

    @quietly
    def unconstrain(self, latents: Mapping[str, Floats]) -> Floats:
        values = run(in_order(self.model.latents), lambda op, _: latents[op.name])
        free = [
            self.supports[op].unconstrain(values[op], op.aligned(values[arg] for arg in op.args))
            for op in self.model.latents
        ]
        return np.concatenate([z.reshape(len(z), -1) for z in free], axis=1)

    def converted(self, z: Floats, source: Density) -> Floats:
        """Points in the coordinates of `source`, in this density's."""
        if source.supports is self.supports:
            return z
        result = self.unconstrain(source.constrain(z))
        for op, span in self.spans.items():
            if self.supports[op] is source.supports[op]:  # spared the rounding of a round trip
                result[:, span] = z[:, span]
        return result

    def typical_point(self) -> Floats:
        values = typical_values(list(self.model.latents))
        typical = {op.name: value for op, value in zip(self.model.latents, values)}
        usual = np.nan_to_num(self.unconstrain(typical)[0])
        if not self.model.starts:
            return usual
        given = self.unconstrain(typical | {name: start[None] for name, start in self.model.starts.items()})[0]
        return np.where(np.isfinite(given), given, usual)

    def terms(self, z: Array) -> list[tuple[str, float, Array]]:
        """The log density's parts: the name of a latent or an observation, a weight, and values by draw."""
        values, jacobians = self.evaluate(z, self.order)
        parts = []
        for op in (op for op in self.model.latents if op not in self.flat):
            if self.prior:
                parameters = op.aligned(values[arg] for arg in op.args)
                parts.append((op.name, 1.0, op.distribution.log_prior(values[op], *parameters)))
            if self.jacobian and jacobians[op] is not None:
                parts.append((op.name, 1.0, jacobians[op]))
        for seen in self.model.observations:
            parts += [
                (seen.name, seen.weight, np.sum(values[t]) if isinstance(t, Constant) else values[t])
                for t in seen.terms
            ]
        return parts

    def _sum(self, z: Array) -> Array:
        _, weights, parts = zip(*self.terms(z), ("", 0.0, _columns(z, slice(0), (0,))))  # the last one gives the shape
        return special.per_draw_sum(partial(_total, list(weights)), *parts)

    def _with_gradient(self, z: Floats) -> tuple[Floats, Floats]:
        pull_back, value = make_vjp(self._sum)(z)
        return value, pull_back(np.ones(len(z)))

    def _summed_by_block(self, summing: list[Any], z: Floats) -> tuple[Floats]:
        values, jacobians = self.evaluate(z, self.structure.order)
        parts = []
        for op in self.model.latents:
            part = op.distribution.log_density(values[op], *op.aligned(values[arg] for arg in op.args))
            if jacobians[op] is not None:
                part = part + np.reshape(jacobians[op], (len(z), *batch_shape(op), -1)).sum(axis=-1)
            parts.append(None if op in self.flat else part)
        parts += [weight * values[term] for weight, term in self._by_entry]
        total = np.zeros((summing[0].shape[0], len(z)))
        for matrix, part in zip(summing, parts):
            if matrix.nnz and part is not None:
                total += matrix @ part.reshape(len(z), -1).T
        return (total.T,)

    @quietly
    def _chunk(self, function: Callable[[Floats], Any], failed: list[Floats], z: Floats) -> list[Floats]:
        if self.is_timed:
            clock.check()
        try:
            return function(z)
        except np.linalg.LinAlgError:  # one draw's matrix fails the whole batch: find which
            if len(z) == 1:
                return failed
            return _joined([self._chunk(function, failed, half) for half in np.array_split(z, 2)])
        except (NotImplementedError, TypeError, ValueError) as error:
            raise ModelError(
                f"A prior or an observation uses a function that autograd cannot differentiate ({error}). "
                "Write it with NumPy's arithmetic or with autograd.numpy."
            ) from error

    def _in_chunks(self, function: Callable[[Floats], Any], failed: list[Floats], z: Floats) -> list[Floats]:
        """`function` gives arrays by draw. `failed` stands in for a draw at which a matrix cannot be factored."""
        parts = [z[part] for part in chunks(len(z), self.width, CHUNK)]
        if len(parts) == 1:
            return self._chunk(function, failed, z)
        return _joined(in_threads(partial(self._chunk, function, failed), parts))

    def value_and_gradient(self, z: Floats) -> tuple[Floats, Floats]:
        value, gradient = self._in_chunks(self._with_gradient, [np.array([-np.inf]), np.zeros((1, self.dim))], z)
        return value, gradient

    def __call__(self, z: Array) -> Array:
        """The log density of each row of `z`. Autograd can differentiate it."""

        def value_and_partials(needed: list[bool], z: Floats) -> tuple[Floats, list[Array]]:
            if needed[0]:
                value, gradient = self.value_and_gradient(z)
                return value, [gradient]
            return self._in_chunks(lambda part: [self._sum(part)], [np.array([-np.inf])], z)[0], [None]

        return special.per_draw_sum(value_and_partials, z)

    def by_block(self, z: Floats, blocks: Blocks, whole: Floats | None = None) -> Floats:
        """Draws x blocks: each block's log density given the shared coordinates, up to a constant.

        It is minus infinity where it is undefined. `whole` is the joint log density, if that is at hand.
        """
        if blocks.terms is None:
            values = (self(z) if whole is None else whole)[:, None]
        else:
            failed = [np.full((1, blocks.count), -np.inf)]
            [values] = self._in_chunks(partial(self._summed_by_block, blocks.terms), failed, z)
        return np.where(values < np.inf, values, -np.inf)

    def owner(self, index: int) -> Random:
        return next(op for op, span in self.spans.items() if span.start <= index < span.stop)

    def coordinate_name(self, index: int) -> str:
        op = self.owner(index)
        if self.free_shapes[op] != op.shape:
            return op.name
        return entry_names(op.name, op.shape, self.model[op.name].labels)[index - self.spans[op].start]

    @quietly
    def not_finite_at(self, z: Floats) -> list[str]:
        """Whose term is not finite at some draw."""
        try:
            return list(dict.fromkeys(n for n, _, part in self.terms(z) if not np.isfinite(part).all()))
        except np.linalg.LinAlgError:
            return ["a covariance matrix"]


def _joined(results: list[list[Floats]]) -> list[Floats]:
    return [np.concatenate(parts) for parts in zip(*results)]
