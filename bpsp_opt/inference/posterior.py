"""`Posterior`: a fitted model, from which draws and scenarios come."""

from collections.abc import Iterable
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt import clock
from bpsp_opt.arrays import Array, power_of_two
from bpsp_opt.errors import ModelError, whole_number
from bpsp_opt.inference import checks, importance, refine
from bpsp_opt.inference.beliefs import Belief, Parametric, PointMass
from bpsp_opt.inference.foreign import foreign_draws
from bpsp_opt.inference.predictive import Predictive
from bpsp_opt.inference.variational import elbo
from bpsp_opt.inference.variational.elbo import Optimum
from bpsp_opt.inference.what_ifs import WhatIfs
from bpsp_opt.model.density import Density
from bpsp_opt.model.model import Model
from bpsp_opt.portable import Portable
from bpsp_opt.sampling import generator
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.tables import entry_names


class Posterior(Portable):
    """Made by `bp.fit` or `Posterior.from_draws`. `family` says how."""

    def __init__(self, model: Model, belief: Belief, family: str, optimum: Optimum | None = None) -> None:
        self.model, self.belief, self.family = model, belief, family
        self.optimum = optimum  # present for a variational fit
        self.changes: WhatIfs | None = None
        self._refined: dict[int, tuple[Belief, str]] = {}

    @classmethod
    def from_draws(cls, model: Model, draws: Any) -> "Posterior":
        """Latents drawn elsewhere: a dict of arrays, an InferenceData or a DataTree."""
        if not isinstance(model, Model):
            raise ModelError(f"from_draws takes a bp.Model first, not {type(model).__name__}.")
        return cls(model.copy(), foreign_draws(model, draws), "draws")

    def predictive(self, names: Iterable[str]) -> Predictive:
        return Predictive(self.model, self.belief, self.changes, names)

    def _sample(self, names: list[str], n: int, seed: int) -> Scenarios:
        predictive, rng = self.predictive(names), generator(seed)
        points = predictive.points(whole_number("The number of draws", n), rng)
        return predictive.at(points[rng.permutation(n)])  # so that any part of it is a fair sample too

    def draws(self, n: int, seed: int = 0) -> dict[str, Array]:
        """Each latent's name to `n` equally weighted draws, on axis 0. Derived latents are included."""
        names = [name for name, node in self.model.named.items() if not node.op.is_outcome]
        sample: Any = self._sample(names, n, seed) if names else {}
        return {name: np.array(sample[name]) for name in names}

    def scenarios(self, n: int, seed: int = 0) -> Scenarios:
        """`n` quasi-Monte Carlo scenarios of every named latent and outcome."""
        return self._sample([], n, seed)

    def summary(self) -> pd.DataFrame:
        """The mean, standard deviation and quantiles of every latent value."""
        size = sum(node.size for node in self.model.named.values() if not node.op.is_outcome)
        draws = self.draws(power_of_two(2**22 / max(size, 1), 256, 2**15))
        names = [e for name in draws for e in entry_names(name, draws[name].shape[1:], self.model[name].labels)]
        table = np.hstack([np.empty((1, 0))] if not draws else [x.reshape(len(x), -1) for x in draws.values()])
        low, middle, high = np.quantile(table, [0.05, 0.5, 0.95], axis=0)
        sd = np.std(table - middle, axis=0)
        return pd.DataFrame({"mean": table.mean(0), "sd": sd, "q05": low, "q50": middle, "q95": high}, names)

    def assign(self, **changes: Any) -> "Posterior":
        """A what-if: new values for some names, and for all that depends on them.

        Derived nodes are computed again, and outcomes are drawn again from the same uniform points. Other
        latents keep their posterior. Earlier what-ifs still hold, and those that are functions follow the
        new values.

        Parameters
        ----------
        **changes
            Each name takes a number, an array, a Series by label, or a function of the scenarios.

        Returns
        -------
        Posterior
            A changed copy.

        Examples
        --------
        >>> busier = posterior.assign(rate=lambda s: 1.2 * s["rate"], price=4)
        """
        changed = copy(self)
        for name, change in changes.items():
            so_far = changed.changes or WhatIfs(self.model.named)
            changed.changes = so_far.assign(name, change, changed.scenarios(2))
        changed.scenarios(2)  # mistakes surface here, not in a later solve
        return changed

    @property
    def assigned(self) -> frozenset[str]:
        """The names that the what-ifs reach."""
        return self.changes.changed_names(self.model) if self.changes else frozenset()

    def holding(self, belief: Belief, family: str) -> "Posterior":
        """The same model and what-ifs, under another belief about the latents."""
        other = Posterior(self.model, belief, family)
        other.changes = self.changes
        return other

    def refine(self, seed: int = 0, time_limit: float | None = None) -> "Posterior":
        """The posterior itself: by importance weights where k-hat allows, else by HMC started from q.

        If that is not known after `time_limit` seconds, a `SolverError` is raised.
        """
        with clock.limit(time_limit):
            if not isinstance(self.belief, Parametric | PointMass):
                return self
            if whole_number("seed", seed, 0) not in self._refined:
                density, rng = Density(self.model, timed=True), generator(seed, 2)
                q = self.optimum.q if self.optimum else elbo.rough_fit(density, rng)
                self._refined[seed] = refine.exact(density, q, rng)
        belief, how = self._refined[seed]
        return self.holding(belief, f"exact, by {how}")

    def check(self, seed: int = 0) -> checks.Check:
        """Tests of the model against its data, with what to try where one fails."""
        belief = self.refine(seed).belief if isinstance(self.belief, PointMass) else self.belief
        if not self.model.latents:
            raise ModelError("The model has no latents, so there is no fit to check.")
        return checks.check(Density(self.model), belief, generator(seed, 3))

    @cached_property
    def log_ratios(self) -> Array:
        """log(joint density / q) at fresh draws from q; None unless the posterior is a fitted q."""
        if not isinstance(self.belief, Parametric):
            return None
        density = self.belief.density
        return importance.log_ratios(density, [self.belief.q], importance.affordable(density), generator(0, 1))[1]

    @property
    def elbo(self) -> float:
        """The lower bound on the log evidence, from fresh draws. NaN where there is no q."""
        return np.nan if self.log_ratios is None else float(np.mean(self.log_ratios))

    @cached_property
    def khat(self) -> float:
        """Pareto k-hat of q against the posterior: under 0.5 is good, and over 0.7 is poor."""
        return np.nan if self.log_ratios is None else importance.smoothed(self.log_ratios)[1]

    def __repr__(self) -> str:
        return f"Posterior({self.family}, of {self.model!r})"
