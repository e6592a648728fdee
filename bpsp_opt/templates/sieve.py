"""A sieve for an outcome of unknown shape: a mixture whose size grows with the data."""

from typing import Any

import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.errors import DataError, Error
from bpsp_opt.inference.fit import fit
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.model.distributions.continuous import LogNormal, Normal
from bpsp_opt.model.distributions.counts import NegativeBinomial
from bpsp_opt.model.distributions.mixtures import Mixture
from bpsp_opt.model.distributions.multivariate import Dirichlet
from bpsp_opt.model.model import Model
from bpsp_opt.tables import to_floats


def _mixture(data: Array, size: int, name: str) -> Model:
    seen = data[np.isfinite(data)]
    is_count, is_positive = bool(((seen >= 0) & (seen % 1 == 0)).all()), bool((seen > 0).all())
    scores = np.log(seen + 0.5) if is_count else np.log(seen) if is_positive else seen
    spread = scores.std() or 1e-3 * (1 + abs(scores[0]))
    model: Any = Model()
    # Each centre's prior sits at its own quantile of the data, so that parts do not swap places.
    centre = model.latent("centre", Normal(np.quantile(scores, (np.arange(size) + 0.5) / size), spread / np.sqrt(size)))
    width = model.latent("width", LogNormal(np.log(spread / size), 0.7), size=size)
    if is_count:
        parts: list[Any] = [NegativeBinomial(np.exp(centre[k]), width[k] ** -2) for k in range(size)]
    else:
        parts = [(LogNormal if is_positive else Normal)(centre[k], width[k]) for k in range(size)]
    shape = Mixture(model.latent("share", Dirichlet(np.full(size, 2.0))), parts) if size > 1 else parts[0]
    model.observe(f"{name}_history", shape, data)
    model.predict(name, shape)
    return model


def sieve(data: Any, name: str = "demand", seed: int = 0) -> Posterior:
    """Fit one series of unknown shape, by the mixture with the highest evidence bound.

    For n values, the mixture has at most n^(1/3) parts. They are negative binomial for counts, lognormal for positive
    values, and otherwise normal.

    Parameters
    ----------
    data : array or Series
        At least two values, which are taken as independent. NaN is missing.
    name : str
        The name of the outcome, which is the next value.
    seed : int
        The same seed gives the same fit.

    Returns
    -------
    Posterior

    Examples
    --------
    >>> posterior = bp.sieve([9.5, 10.2, 10.4, 9.9, 10.1, 9.8])
    >>> round(np.median(posterior.scenarios(1000)["demand"]))
    10
    """
    values = to_floats(data, "The sieve's data")
    if values.ndim != 1 or np.isfinite(values).sum() < 2:
        raise DataError(f"The sieve takes one series of at least two values, not a table of shape {values.shape}.")
    best, size = fit(_mixture(values, 1, name), seed=seed), 1
    for parts in range(2, int(np.ceil(np.isfinite(values).sum() ** (1 / 3))) + 1):
        if parts > size + 2:
            break
        try:
            larger = fit(_mixture(values, parts, name), seed=seed)
        except Error:  # a part with no data of its own
            continue
        if larger.elbo > best.elbo:
            best, size = larger, parts
    return best
