"""`Posterior`: a fitted model, from which draws and scenarios come."""

from collections.abc import Iterable
from copy import copy
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt import clock
from bpsp_opt.arrays import Array, Floats, power_of_two
from bpsp_opt.errors import ModelError, listing, whole_number
from bpsp_opt.inference import checks, export, importance, refine
from bpsp_opt.inference.beliefs import Belief, Parametric, PointMass
from bpsp_opt.inference.diagnostics import Sampling, chains, diagnostic_table
from bpsp_opt.inference.foreign import foreign_draws
from bpsp_opt.inference.predictive import Predictive
from bpsp_opt.inference.storage import contents
from bpsp_opt.inference.variational import elbo
from bpsp_opt.inference.variational.elbo import Optimum
from bpsp_opt.inference.variational.families import Family, MeanField
from bpsp_opt.inference.what_ifs import WhatIfs
from bpsp_opt.model.density import Density
from bpsp_opt.model.model import Model
from bpsp_opt.portable import Portable
from bpsp_opt.report import Report, Reported, number
from bpsp_opt.sampling import generator
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.tables import entry_names

POOR_KHAT = 0.7


class Posterior(Portable, Reported):
    """A fitted model, from which draws and scenarios come. Printing it gives a report.

    It is made by `bp.fit`, `bp.load`, `Model.prior` or `Posterior.from_draws`. It can be pickled to a worker process,
    lambdas included, but only `save` gives a file to keep.

    Attributes
    ----------
    family : str
        How it was made, such as "meanfield" or "exact, by HMC".
    model : Model
        A copy of the model, as it was then.
    elbo : float
        The lower bound on the log evidence. It is NaN without a q.
    khat : float
        Pareto k-hat of q against the posterior: under 0.5 is good, and over 0.7 is poor. It is NaN without a q.
    diagnostics : DataFrame
        `r_hat` and `ess` by latent entry, once it is refined. The report then shows divergences and k-hat.

    Examples
    --------
    >>> model = bp.Model()
    >>> model.observe("sales", bp.Poisson(model.latent("rate", bp.Gamma(2, 1))), [3, 5, 4, 6])
    >>> posterior = bp.fit(model)
    >>> posterior.family, round(posterior.elbo)
    ('fullrank', -9)
    """

    def __init__(
        self, model: Model, belief: Belief, family: str, optimum: Optimum | None = None, seed: int | None = None
    ) -> None:
        self.model, self.belief, self.family = model, belief, family
        self.optimum, self._seed = optimum, seed  # present for a variational fit
        self.q: Family | None = None  # the approximation that it is, or that it was refined from
        if isinstance(belief, Parametric | PointMass):
            self.q = belief.q if isinstance(belief, Parametric) else MeanField(belief.z, belief.sd)
        self.sampling: Sampling | None = None  # present once it is refined
        self.changes: WhatIfs | None = None
        self._refined: dict[int, tuple[Belief, Sampling]] = {}

    @classmethod
    def from_draws(cls, model: Model, draws: Any) -> Posterior:
        """Make a posterior from latents that were drawn elsewhere, as by PyMC, NumPyro or Stan.

        Parameters
        ----------
        model : Model
            It declares the same latents, and what to predict. It needs no data.
        draws : dict, InferenceData or DataTree
            A dict holds an array for each latent, with the draws on axis 0.

        Returns
        -------
        Posterior

        Examples
        --------
        >>> model = bp.Model()
        >>> demand = model.predict("demand", bp.Poisson(model.latent("rate", bp.HalfFlat())))
        >>> round(bp.Posterior.from_draws(model, {"rate": [9.0, 11.0]}).scenarios(1000)["demand"].mean())
        10
        """
        if not isinstance(model, Model):
            raise ModelError(f"from_draws takes a bp.Model first, not {type(model).__name__}.")
        return cls(model.copy(), foreign_draws(model, draws), "draws")

    def predictive(self, names: Iterable[str]) -> Predictive:
        return Predictive(self.model, self.belief, self.changes, names)

    def _sample(self, names: list[str], n: int, seed: int) -> Scenarios:
        predictive, rng = self.predictive(names), generator(seed)
        points = predictive.points(whole_number("The number of draws", n), rng)
        rng.shuffle(points)  # so that any part of it is a fair sample too
        return predictive.at(points)

    def draws(self, n: int, seed: int = 0) -> dict[str, Floats]:
        """Draw the latents, and the named expressions that depend on no outcome.

        Parameters
        ----------
        n : int
            The number of draws.
        seed : int
            The same seed gives the same draws.

        Returns
        -------
        dict
            From each name to its equally weighted draws, on axis 0.

        Examples
        --------
        >>> model = bp.Model()
        >>> rate = model.latent("rate", bp.Gamma(2, 1), size=3)
        >>> model.prior().draws(100)["rate"].shape
        (100, 3)
        """
        names = [name for name, node in self.model.named.items() if not node.op.is_outcome]
        sample: Any = self._sample(names, n, seed) if names else {}
        return {name: np.array(sample[name]) for name in names}

    def scenarios(self, n: int, seed: int = 0) -> Scenarios:
        """Draw every named latent and outcome together, by quasi-Monte Carlo.

        Parameters
        ----------
        n : int
            The number of scenarios.
        seed : int
            The same seed gives the same scenarios.

        Returns
        -------
        Scenarios

        Examples
        --------
        >>> model = bp.Model()
        >>> demand = model.predict("demand", bp.Poisson(model.latent("rate", bp.Gamma(2, 1))))
        >>> list(model.prior().scenarios(100).to_frame())
        ['rate', 'demand', 'weight']
        """
        return self._sample([], n, seed)

    def summary(self) -> pd.DataFrame:
        """Describe every latent value. A q is described as it is, so call `refine` first for the posterior itself.

        Returns
        -------
        DataFrame
            A row for each entry, with its mean, its standard deviation and its 5%, 50% and 95% quantiles.

        Examples
        --------
        >>> model = bp.Model()
        >>> level = model.latent("level", bp.Normal(10, 2))
        >>> model.prior().summary().round(1)
               mean   sd  q05   q50   q95
        level  10.0  2.0  6.7  10.0  13.3
        """
        size = sum(node.size for node in self.model.named.values() if not node.op.is_outcome)
        draws = self.draws(power_of_two(2**22 / max(size, 1), 256, 2**15))
        names = [e for name in draws for e in entry_names(name, draws[name].shape[1:], self.model[name].labels)]
        table = np.hstack([np.empty((1, 0))] if not draws else [x.reshape(len(x), -1) for x in draws.values()])
        low, middle, high = np.quantile(table, [0.05, 0.5, 0.95], axis=0)
        sd = np.std(table - middle, axis=0)
        return pd.DataFrame({"mean": table.mean(0), "sd": sd, "q05": low, "q50": middle, "q95": high}, names)

    def assign(self, **changes: Any) -> Posterior:
        """Ask a what-if: give new values to some names, and compute again all that depends on them.

        Outcomes are drawn again from the same uniform points. Other latents keep their posterior. Earlier what-ifs
        still hold, and those that are functions follow the new values.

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
        >>> model = bp.Model()
        >>> demand = model.predict("demand", bp.Poisson(model.latent("rate", bp.Gamma(100, 10))))
        >>> round(model.prior().assign(rate=lambda s: 1.2 * s["rate"]).scenarios(1000)["demand"].mean())
        12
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

    def holding(self, belief: Belief, family: str) -> Posterior:
        """The same model and what-ifs, under another belief about the latents."""
        other = Posterior(self.model, belief, family)
        other.changes = self.changes
        return other

    def refine(self, seed: int = 0, time_limit: float | None = None) -> Posterior:
        """Find the posterior itself: by importance weights where they are reliable, and otherwise by HMC.

        Independent parts of the model are searched for modes, weighted and sampled each on its own.

        Parameters
        ----------
        seed : int
            The same seed gives the same draws, which are kept for the next call.
        time_limit : float, optional
            The most seconds that it may take.

        Returns
        -------
        Posterior
            It has the same model and what-ifs. One that already consists of draws is returned as it is.

        Raises
        ------
        SolverError
            If chains from dispersed starts disagree, if more than 1% of their moves diverge, or if the time runs
            out. The message names the latent and a remedy.

        Examples
        --------
        >>> model = bp.Model()
        >>> model.observe("sales", bp.Poisson(model.latent("rate", bp.Gamma(2, 1))), [3, 5, 4, 6])
        >>> bp.fit(model).refine().family
        'exact, by importance sampling'
        """
        with clock.limit(time_limit):
            if not isinstance(self.belief, Parametric | PointMass):
                return self
            if whole_number("seed", seed, 0) not in self._refined:
                rng = generator(seed, 2)
                density = (self.optimum.bound.density if self.optimum else Density(self.model)).timed()
                q = self.optimum.q if self.optimum else elbo.rough_fit(density, rng)
                self._refined[seed] = refine.exact(density, q, rng)
        belief, sampling = self._refined[seed]
        refined = self.holding(belief, f"exact, by {sampling.method}")
        refined.q, refined.sampling = self.q, sampling
        return refined

    @cached_property
    def diagnostics(self) -> pd.DataFrame:
        """By latent entry: rank-normalised split `r_hat`, and the effective sample size `ess`.

        They judge draws, so they are NaN until the posterior is refined. Judge a q by `khat`.
        """
        return diagnostic_table(self.model, self.belief, self.sampling)

    def to_arviz(self) -> Any:
        """Export four chains with their labels, the data and the pointwise log likelihood. It needs `arviz`.

        A q is exported as it is, so call `refine` first for the posterior itself. What-ifs are left out.

        Returns
        -------
        DataTree

        Examples
        --------
        >>> model = bp.Model()
        >>> model.observe("sales", bp.Poisson(model.latent("rate", bp.Gamma(2, 1))), [3, 5, 4, 6])
        >>> exported = bp.fit(model).refine().to_arviz()
        >>> round(float(exported.posterior["rate"].mean()), 1)
        4.0
        """
        if not self.model.latents:
            raise ModelError("The model has no latents, so there are no draws to export.")
        return export.to_arviz(self.model, chains(self.model, self.belief, self.sampling))

    def save(self, path: str | PathLike[str]) -> None:
        """Write one `.npz` file, with no pickle, which `bp.load` reads. An interrupted save leaves the old file whole.

        Parameters
        ----------
        path : str or path
            The file's exact name. A posterior with what-ifs cannot be saved, since those are code.

        Examples
        --------
        >>> from tempfile import TemporaryDirectory
        >>> model = bp.Model()
        >>> rate = model.latent("rate", bp.Gamma(2, 1))
        >>> with TemporaryDirectory() as folder:
        ...     bp.fit(model).save(f"{folder}/fit.npz")
        """
        if self.changes:
            raise ModelError(
                f"A what-if is code, which a file does not hold, and this one changes {listing(sorted(self.assigned))}."
                " Save the posterior from before `assign`, and assign again after loading."
            )
        curvature = self.optimum.bound.curvature if self.optimum else None
        parts = self.model, self.belief, self.family, self.q, self._seed, self.sampling, curvature
        contents.save(path, contents.Contents(*parts))

    def check(self, seed: int = 0) -> checks.Check:
        """Test the model against its data: their dispersion, zeros and tails, and White's information matrix.

        Parameters
        ----------
        seed : int
            It fixes the replicates with which the data are compared.

        Returns
        -------
        Check
            It has `passed`, and a `table` with a row for each test. Printing it says what to try where one fails.

        Examples
        --------
        >>> model = bp.Model()
        >>> model.observe("sales", bp.Poisson(model.latent("rate", bp.Gamma(2, 0.1))), [1, 40, 0, 35, 2, 60])
        >>> bp.fit(model).check().passed
        False
        """
        belief = self.refine(seed).belief if isinstance(self.belief, PointMass) else self.belief
        if not self.model.latents:
            raise ModelError("The model has no latents, so there is no fit to check.")
        return checks.check(Density(self.model), belief, generator(seed, 3))

    @cached_property
    def log_ratios(self) -> Array:
        """log(joint density / q) at fresh draws from q; None unless the posterior is a fitted q."""
        if not isinstance(self.belief, Parametric):
            return None
        return importance.log_ratios(self.belief.density, self.belief.q, generator(0, 1))

    @property
    def elbo(self) -> float:
        """The lower bound on the log evidence, from fresh draws. NaN where there is no q."""
        return np.nan if self.log_ratios is None else float(np.mean(self.log_ratios))

    @cached_property
    def khat(self) -> float:
        """Pareto k-hat of q against the posterior: under 0.5 is good, and over 0.7 is poor."""
        return np.nan if self.log_ratios is None else importance.smoothed(self.log_ratios)[1]

    def report(self) -> Report:
        rows = [("Latent values", f"{sum(op.size for op in self.model.latents):,}")]
        notes = []
        if self.sampling is not None:
            rows += self.sampling.rows()
        elif isinstance(self.belief, Parametric):
            rows += [("ELBO", number(self.elbo)), ("k-hat", f"{self.khat:.2f}")]
            if self.khat > POOR_KHAT:
                notes.append("q is a poor likeness of the posterior. `refine` gives the posterior itself.")
        return Report(f"Posterior({self.family}, of {self.model!r})", [rows], notes)
