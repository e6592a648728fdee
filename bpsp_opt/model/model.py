"""`Model`: latents, data and predictions, by name."""

from copy import copy
from functools import singledispatch
from typing import Any

import numpy as np

from bpsp_opt.arrays import Array, Shape
from bpsp_opt.errors import DataError, ModelError, listing, number_between, whole_number
from bpsp_opt.model.distributions.base import Distribution
from bpsp_opt.model.graph import Constant, Gather, Op, Random, elementwise, in_order
from bpsp_opt.model.nodes import Node, as_node, in_label_order
from bpsp_opt.model.observations import Loss, Observation, check_before_outcomes, fits, observed
from bpsp_opt.model.scan import in_a_step
from bpsp_opt.tables import Labels, check_label_counts, reordering, to_labels

MAX_LATENTS = 2_000_000


@singledispatch
def source_of_prior(model: Any, seed: int) -> Any:
    """Registered by `inference/prior.py`, a layer that this one may not import."""
    raise NotImplementedError


class Model:
    """What you believe: priors on latents, how data arise from them, and what is to be predicted."""

    def __init__(self) -> None:
        self.named: dict[str, Node] = {}
        self.latents: list[Random] = []
        self.starts: dict[str, Array] = {}
        self.outcomes: list[Random] = []
        self.observations: list[Observation] = []
        self._matched_by_position: list[tuple[str, Any, set[Op]]] = []

    def latent(self, name: str, prior: Distribution, size: Any = None, labels: Any = None, start: Any = None) -> Node:
        """An unknown, kept inside its prior's support. `size` is its full shape.

        `start` is a rough guess from which a large model fits sooner. By default it is the prior's median.
        """
        node = self._random(name, prior, size, labels, is_outcome=False)
        check_before_outcomes(f"The prior of {name!r}", prior.parameters)
        if prior.values_lie_in.discrete:
            raise ModelError(
                f"The latent {name!r} has the discrete prior {prior.name}. Latents are continuous: sum a "
                "discrete one out with Mixture or ZeroInflated, or make it an outcome with predict."
            )
        if prior.has_atoms:
            raise ModelError(
                f"The prior of {name!r} puts a probability on exactly zero, and latents are continuous. Give that "
                "part a small width, as in bp.Mixture([p, 1 - p], [bp.Normal(0, 0.01), slab]); or sum it out, "
                "with a Mixture of the data's two distributions."
            )
        prior.check_has_density(name)
        if node.size + sum(latent.size for latent in self.latents) > MAX_LATENTS:
            raise ModelError(f"With {name!r} the model passes the limit of {MAX_LATENTS:,} latent values.")
        if start is not None:
            self.starts[name] = _start(name, start, node, prior)
        self.latents.append(node.op)  # type: ignore[arg-type]
        return self.named.setdefault(name, node)

    def predict(self, name: str, dist: Distribution, size: Any = None, labels: Any = None) -> Node:
        """A future value, which later predictions may use."""
        node = self._random(name, dist, size, labels, is_outcome=True)
        if not dist.has_quantile:
            raise ModelError(f"The outcome {name!r} cannot be drawn: {dist.name} has no quantile method.")
        self.outcomes.append(node.op)  # type: ignore[arg-type]
        return self.named.setdefault(name, node)

    def derive(self, name: str, node: Any, labels: Any = None) -> Node:
        """Name an expression, so that it appears in scenarios and can feed a program."""
        self._check_new(name)
        node = as_node(node, repr(name))
        self._check_own(name, [node.op])
        given = self._labels(name, labels, node.shape)
        self._check_order(name, given, node.labels, [node.op])
        node = in_label_order(node, given)
        op = node.op
        if any(op is other.op for other in self.named.values()):  # a what-if on one name must spare the other
            op = node.reshape(node.shape).op
        if isinstance(op, Constant):
            op.is_assignable = True
        return self.named.setdefault(name, Node(op, _merged(given, node.labels)))

    def observe(
        self, name: str, dist: Distribution, data: Any, censored: Any = None, power: float = 1.0, upper: Any = None
    ) -> None:
        """Add data.

        Parameters
        ----------
        name
            A name that nothing else in the model has.
        dist
            The distribution of each cell. It broadcasts against the data, whose rows are the observations.
        data
            An array or a pandas object. NaN is missing.
        censored
            True where the real value was at least the recorded one, as sales are in a stock-out.
        power
            The likelihood is raised to it. Below 1, that tempers a model that you do not fully trust.
        upper
            The real value lay from `data` to `upper`, both included. Where `upper` equals the data or is NaN,
            the value is exact. `inf` in `upper` is right censoring, and `-inf` in `data` is left censoring.

        Examples
        --------
        >>> model.observe("sales", bp.Poisson(rate), sales, censored=sold_out)
        >>> model.observe("lead_time", bp.Gamma(shape, rate), [3, -np.inf, 7], upper=[4, 2, np.inf])
        """
        self._check_new(name)
        self._check_distribution(name, dist)
        check_before_outcomes(f"The distribution of {name!r}", dist.parameters)
        dist.check_has_density(name)
        observation = observed(name, dist, data, censored, upper, number_between("power", power, 0, np.inf))
        if len(observation.labels) > 1:
            self._check_order(name, observation.labels, dist.labels, dist.parameters)
        self.observations.append(observation)

    def observe_loss(self, name: str, losses: Node, learning_rate: float | str) -> None:
        """A Gibbs posterior: exp(-learning_rate x the sum of `losses`) stands in for a likelihood.

        With "auto", the rate makes the posterior as wide as the estimate varies between samples.
        """
        self._check_new(name)
        if not isinstance(losses, Node) or isinstance(losses.op, Constant):
            raise ModelError(f"The losses of {name!r} must be a node that depends on a latent.")
        self._check_own(name, [losses.op])
        check_before_outcomes(f"The loss {name!r}", [losses.op])
        calibrate = isinstance(learning_rate, str) and learning_rate == "auto"
        rate = 1.0 if calibrate else number_between("learning_rate (or 'auto')", learning_rate, 0, np.inf)
        self.observations.append(Loss(name, [elementwise("negative", losses.op)], rate, calibrate))

    def prior(self, seed: int = 0) -> Any:
        """A source that ignores the observations, to see what the priors alone predict.

        Parameters
        ----------
        seed
            For sampling priors that have no inverse CDF, such as LKJ. All others are drawn exactly.

        Returns
        -------
        Posterior
            It gives draws and scenarios, and can be solved on, as any other.

        Examples
        --------
        >>> model.prior().scenarios(1000).to_frame().describe()
        """
        return source_of_prior(self, seed)

    def __getitem__(self, name: str) -> Node:
        if not isinstance(name, str) or name not in self.named:
            raise ModelError(f"The model has no node named {name!r}. It has {listing(self.named, 20)}.")
        return self.named[name]

    def implied_labels(self, name: str) -> Labels:
        """A node's labels or, for a vector without any, those of the table that it meets by position."""
        node = self[name]
        met = [labels for _, labels, vectors in self._matched_by_position if node.op in vectors]
        return (met[0],) if met and node.ndim == 1 and node.labels[0] is None else node.labels

    def observing(self, observations: list[Observation]) -> "Model":
        twin = self.copy()
        twin.observations = observations
        return twin

    def copy(self) -> "Model":
        """A model that later additions to this one leave alone."""
        twin = copy(self)
        vars(twin).update({key: value.copy() for key, value in vars(self).items()})
        return twin

    def __repr__(self) -> str:
        groups = {"latents": self.latents, "data": self.observations, "outcomes": self.outcomes}
        parts = (f"{kind}: {listing((x.name for x in items), 12) or 'none'}" for kind, items in groups.items())  # type: ignore[attr-defined]
        return f"Model({'; '.join(parts)})"

    def _random(self, name: str, dist: Distribution, size: Any, labels: Any, is_outcome: bool) -> Node:
        self._check_new(name)
        self._check_distribution(name, dist)
        shape = _shape(name, size, labels, dist)
        given = self._labels(name, labels, shape)
        self._check_order(name, given, dist.labels, dist.parameters)
        dist = dist.in_label_order(given)
        if not dist.event_ndim:
            for op in dist.parameters:
                if isinstance(op, Constant) and np.isnan(op.value).any():
                    raise DataError(f"An argument of the {dist.name} of {name!r} has a gap (NaN). Fill it.")
        return Node(Random(name, dist, shape, is_outcome), _merged(given, dist.labels, shape))

    def _labels(self, name: str, labels: Any, shape: Shape) -> Labels:
        given = to_labels(labels, len(shape), repr(name))
        check_label_counts(given, shape, repr(name))
        return given

    def _check_new(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise ModelError(f"The first argument is a name, such as 'demand'; not {name!r}.")
        if in_a_step.get():
            raise ModelError(
                f"{name!r} is defined inside the step of bp.scan, which builds one graph for all rows. Define it "
                "outside with one entry per row, and pass it to bp.scan as an input."
            )
        if name in self.named or any(name == observation.name for observation in self.observations):
            raise ModelError(f"The model already has something named {name!r}. Choose another name.")

    def _check_distribution(self, name: str, dist: Any) -> None:
        if not isinstance(dist, Distribution):
            raise ModelError(f"{name!r} needs a distribution, such as bp.Normal(0, 1); not {dist!r}.")
        self._check_own(name, dist.parameters)

    def _check_own(self, name: str, ops: list[Op]) -> None:
        for op in _random_ancestors(ops):
            if op.name not in self.named or self.named[op.name].op is not op:
                raise ModelError(f"{name!r} uses {op.name!r} of another model. Define it in this one.")

    def _check_order(self, name: str, given: Labels, carried: Labels, ops: list[Op]) -> None:
        """Refuse one set of labels in two orders, where only position links them through a latent."""
        if not given or given[-1] is None or (carried and carried[-1] is not None):
            return
        length = len(given[-1])
        if any(isinstance(op, Gather) and _shuffles(op, length) for op in in_order(ops)):
            return
        vectors: set[Op] = {op for op in _random_ancestors(ops) if length in op.shape}
        for other, labels, shared in self._matched_by_position:
            if shared & vectors and reordering(given[-1], labels) is not None:
                raise DataError(
                    f"{name!r} has the labels of {other!r} in another order ({listing(given[-1], 3)} against "
                    f"{listing(labels, 3)}). Put both in one order, or give the latents `labels`."
                )
        self._matched_by_position.append((name, given[-1], vectors))


def _start(name: str, start: Any, node: Node, prior: Distribution) -> Array:
    guess = in_label_order(as_node(start, f"The start of {name!r}"), node.labels).op
    if isinstance(guess, Constant) and fits(guess.shape, node.shape):
        values = np.broadcast_to(guess.value, node.shape)
        if prior.values_lie_in.contains(values).all():
            return values
    raise ModelError(f"The start of {name!r} must be numbers of shape {node.shape}: {prior.values_lie_in.description}.")


def _random_ancestors(ops: list[Op]) -> list[Random]:
    return [op for op in in_order(ops, lambda op: isinstance(op, Random)) if isinstance(op, Random)]


def _shuffles(op: Gather, length: int) -> bool:
    return op.shape == op.args[0].shape == (length,) and bool((np.diff(op.index) < 0).any())


def _merged(given: Labels, carried: Labels, shape: Shape = ()) -> Labels:
    carried = (None,) * (len(given) - len(carried)) + carried
    if shape:
        carried = tuple(x if x is not None and len(x) == n else None for x, n in zip(carried, shape))
    return tuple(own if own is not None else other for own, other in zip(given, carried))


def _shape(name: str, size: Any, labels: Any, dist: Distribution) -> Shape:
    if size is not None:
        sizes = size if isinstance(size, tuple | list) else (size,)
        shape = tuple(whole_number(f"The size of {name!r}", n) for n in sizes)
    elif labels is None:
        shape = dist.shape
    else:
        per_axis = isinstance(labels, tuple) and not any(np.isscalar(axis) for axis in labels)
        axes = to_labels(labels, len(labels) if per_axis else max(1, len(dist.shape)), repr(name))
        own = (1,) * (len(axes) - len(dist.shape)) + dist.shape
        shape = tuple(len(axis) if axis is not None and n == 1 else n for axis, n in zip(axes, own))
    if not fits(dist.shape, shape) or 0 in shape:
        raise ModelError(
            f"{name!r} has size {shape}, but its {dist.name} has shape {dist.shape}. `size` is the full "
            "shape, and the distribution must broadcast to it."
        )
    return shape
