"""`Model`: latents, data and predictions, by name."""

from copy import copy
from functools import singledispatch
from typing import Any

import numpy as np

from bpsp_opt.arrays import Array, Shape
from bpsp_opt.errors import DataError, ModelError, listing, number_between
from bpsp_opt.model.declarations import checked_start, declared_shape, merged_labels, random_ancestors, shuffles
from bpsp_opt.model.distributions.base import Distribution
from bpsp_opt.model.graph import Constant, Gather, Op, Random, elementwise, in_order
from bpsp_opt.model.nodes import Node, as_node, in_label_order
from bpsp_opt.model.observations import Loss, Observation, check_before_outcomes, observed
from bpsp_opt.model.scan import in_a_step
from bpsp_opt.tables import Labels, check_label_counts, reordering, to_labels

MAX_LATENTS = 2_000_000


@singledispatch
def source_of_prior(model: Any, seed: int) -> Any:
    """Registered by `inference/prior.py`, a layer that this one may not import."""
    raise NotImplementedError


class Model:
    """What you believe: priors on latents, how data arise from them, and what is to be predicted.

    A model starts empty. `latent` adds unknowns, `observe` adds data and `predict` adds future values, each under a
    name of its own. `model[name]` returns the node of that name. A model may have up to 2,000,000 latent values.

    Examples
    --------
    >>> model = bp.Model()
    >>> rate = model.latent("rate", bp.Gamma(2, 0.5))
    >>> model.observe("sales", bp.Poisson(rate), [3, 5, 4, 6])
    >>> demand = model.predict("demand", bp.Poisson(rate))
    >>> model
    Model(latents: 'rate'; data: 'sales'; outcomes: 'demand')
    """

    def __init__(self) -> None:
        self.named: dict[str, Node] = {}
        self.latents: list[Random] = []
        self.starts: dict[str, Array] = {}
        self.outcomes: list[Random] = []
        self.observations: list[Observation] = []
        self._matched_by_position: list[tuple[str, Any, set[Op]]] = []

    def latent(self, name: str, prior: Distribution, size: Any = None, labels: Any = None, start: Any = None) -> Node:
        """Add an unknown, which is kept inside its prior's support.

        Parameters
        ----------
        name : str
            A name that nothing else in the model has.
        prior : Distribution
            It must be continuous. Its arguments may be other latents, which makes a hierarchy.
        size : int or tuple of int, optional
            The full shape. By default it comes from `labels`, or else from the prior.
        labels : sequence, or a tuple with one sequence per axis, optional
            Names for the entries. Labelled data are matched to them, and results carry them.
        start : array, optional
            A rough guess, from which a large model fits sooner. By default it is the prior's median.

        Returns
        -------
        Node

        Examples
        --------
        >>> model = bp.Model()
        >>> spread = model.latent("spread", bp.HalfNormal(1))
        >>> model.latent("level", bp.Normal(3, spread), labels=["rye", "wheat"])
        Node(level, shape=(2,))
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
            self.starts[name] = checked_start(name, start, node, prior)
        self.latents.append(node.op)  # type: ignore[arg-type]
        return self.named.setdefault(name, node)

    def predict(self, name: str, dist: Distribution, size: Any = None, labels: Any = None) -> Node:
        """Add an outcome: a future value, which later predictions may use.

        Parameters
        ----------
        name : str
            A name that nothing else in the model has. A `Problem` refers to the outcome by it.
        dist : Distribution
            Its arguments may be numbers, latents or earlier outcomes.
        size, labels : optional
            The full shape and the names of the entries, as for `latent`.

        Returns
        -------
        Node

        Examples
        --------
        >>> model = bp.Model()
        >>> visits = model.predict("visits", bp.Poisson(40), size=7)
        >>> model.predict("orders", bp.Binomial(visits, 0.25))
        Node(orders, shape=(7,))
        """
        node = self._random(name, dist, size, labels, is_outcome=True)
        if not dist.has_quantile:
            raise ModelError(f"The outcome {name!r} cannot be drawn: {dist.name} has no quantile method.")
        self.outcomes.append(node.op)  # type: ignore[arg-type]
        return self.named.setdefault(name, node)

    def derive(self, name: str, node: Any, labels: Any = None) -> Node:
        """Name an expression, so that it appears in scenarios and can feed a program.

        Parameters
        ----------
        name : str
            A name that nothing else in the model has.
        node : Node, number or array
            The expression. A named number is an input that a what-if can change.
        labels : sequence, or a tuple with one sequence per axis, optional
            Names for the entries. By default the expression keeps its own.

        Returns
        -------
        Node

        Examples
        --------
        >>> model = bp.Model()
        >>> week = model.derive("week", model.predict("day", bp.Poisson(10), size=7).sum())
        >>> round(bp.fit(model).scenarios(1000)["week"].mean())
        70
        """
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
        return self.named.setdefault(name, Node(op, merged_labels(given, node.labels)))

    def observe(
        self, name: str, dist: Distribution, data: Any, censored: Any = None, power: float = 1.0, upper: Any = None
    ) -> None:
        """Add data, and say how they arise from the latents.

        Parameters
        ----------
        name : str
            A name that nothing else in the model has.
        dist : Distribution
            The distribution of each cell. It broadcasts against the data, whose rows are the observations.
        data : array, Series or DataFrame
            NaN is missing.
        censored : array of bool, optional
            True where the real value was at least the recorded one, as sales are in a stock-out.
        power : float
            The likelihood is raised to it. Below 1, that tempers a model that you do not fully trust.
        upper : array, optional
            The real value lay from `data` to `upper`, both included. Where `upper` equals the data or is NaN,
            the value is exact. `inf` in `upper` is right censoring, and `-inf` in `data` is left censoring.
            NaN in `data` is missing, whatever `upper` says.

        Examples
        --------
        >>> model = bp.Model()
        >>> rate = model.latent("rate", bp.Gamma(2, 0.5))
        >>> model.observe("sales", bp.Poisson(rate), [3, 5, np.nan, 5], censored=[False, True, False, True])

        These lead times were 3 to 4 days, at most 2 days, and at least 7 days.

        >>> lead_time = bp.Gamma(model.latent("shape", bp.LogNormal(1, 0.5)), 1)
        >>> model.observe("lead_time", lead_time, [3, -np.inf, 7], upper=[4, 2, np.inf])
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
        """Learn from a loss in place of a likelihood, which gives a Gibbs posterior.

        The prior is multiplied by exp(-learning_rate x the sum of the losses).

        Parameters
        ----------
        name : str
            A name that nothing else in the model has.
        losses : Node
            One loss for each row of data. It must depend on a latent.
        learning_rate : float or "auto"
            With "auto", the rate makes the posterior as wide as the estimate varies between samples.

        Examples
        --------
        >>> model = bp.Model()
        >>> centre = model.latent("centre", bp.Normal(0, 100))
        >>> model.observe_loss("errors", (centre - np.array([4.0, 5.0, 9.0])) ** 2, learning_rate=1)
        >>> round(bp.fit(model).draws(1000)["centre"].mean())
        6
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
        """Ignore the observations, to see what the priors alone predict.

        Parameters
        ----------
        seed : int
            It is used to sample priors that have no inverse CDF, such as LKJ. All others are drawn exactly.

        Returns
        -------
        Posterior
            It gives draws and scenarios, and can be solved on, as any other source.

        Examples
        --------
        >>> model = bp.Model()
        >>> model.observe("sales", bp.Poisson(model.latent("rate", bp.Gamma(2, 0.5))), [30, 50])
        >>> round(model.prior().draws(1000)["rate"].mean())
        4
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

    def observing(self, observations: list[Observation]) -> Model:
        twin = self.copy()
        twin.observations = observations
        return twin

    def copy(self) -> Model:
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
        shape = declared_shape(name, size, labels, dist)
        given = self._labels(name, labels, shape)
        self._check_order(name, given, dist.labels, dist.parameters)
        dist = dist.in_label_order(given)
        if not dist.event_ndim:
            for op in dist.parameters:
                if isinstance(op, Constant) and np.isnan(op.value).any():
                    raise DataError(f"An argument of the {dist.name} of {name!r} has a gap (NaN). Fill it.")
        return Node(Random(name, dist, shape, is_outcome), merged_labels(given, dist.labels, shape))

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
        for op in random_ancestors(ops):
            if op.name not in self.named or self.named[op.name].op is not op:
                raise ModelError(f"{name!r} uses {op.name!r} of another model. Define it in this one.")

    def _check_order(self, name: str, given: Labels, carried: Labels, ops: list[Op]) -> None:
        """Refuse one set of labels in two orders, where only position links them through a latent."""
        if not given or given[-1] is None or (carried and carried[-1] is not None):
            return
        length = len(given[-1])
        if any(isinstance(op, Gather) and shuffles(op, length) for op in in_order(ops)):
            return
        vectors: set[Op] = {op for op in random_ancestors(ops) if length in op.shape}
        for other, labels, shared in self._matched_by_position:
            if shared & vectors and reordering(given[-1], labels) is not None:
                raise DataError(
                    f"{name!r} has the labels of {other!r} in another order ({listing(given[-1], 3)} against "
                    f"{listing(labels, 3)}). Put both in one order, or give the latents `labels`."
                )
        self._matched_by_position.append((name, given[-1], vectors))
