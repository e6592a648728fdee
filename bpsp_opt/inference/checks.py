"""Does the model fit its data? Each test compares the data with replicates drawn from the posterior."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Array, quietly
from bpsp_opt.errors import ModelError
from bpsp_opt.inference.beliefs import Belief
from bpsp_opt.inference.curvature import cell_log_likelihoods
from bpsp_opt.model.density import Density
from bpsp_opt.model.distributions.truncated import quantile_between
from bpsp_opt.model.graph import in_order
from bpsp_opt.model.observations import Data
from bpsp_opt.report import Report, Reported
from bpsp_opt.sampling import EDGE, uniforms

LEVEL = 0.005  # on each side
DIRECTIONS = 3
ADVICE = {  # for a statistic that is too high, and too low
    "dispersion": (
        "The data vary more than the model allows, so safety stocks will be too small. Try NegativeBinomial for "
        "counts, a scale that is learnt, or a missing predictor.",
        "The data vary less than the model says. Try Binomial for counts, or a scale that is learnt.",
    ),
    "zeros": (
        "There are more zeros than the model expects. Set closed days to NaN, or try ZeroInflated.",
        "There are fewer zeros than the model expects. Check whether zeros were dropped from the table.",
    ),
    "upper tail": ("The largest values are too large for the model. Try StudentT, LogNormal or a Mixture.", ""),
    "lower tail": ("The smallest values are too small for the model. Look for stock-outs, or try StudentT.", ""),
    "information matrix": (
        "The likelihood is misspecified: estimates vary more than the posterior says. Mend the model, or fit "
        "with family='sandwich' for honest intervals on the latents.",
        "The likelihood is misspecified: the posterior is wider than the estimates vary.",
    ),
}


@dataclass(repr=False)
class Check(Reported):
    """`table` has a row per test: the statistic, its replicates' mean, and the share of them above it."""

    table: pd.DataFrame

    @property
    def passed(self) -> bool:
        return not (self.table["advice"] != "").any()

    def report(self) -> Report:
        rows = [
            (
                f"{name}: {test}",
                f"{'FAILS' if row.advice else 'fine '}  {row.observed:.3g} against {row.expected:.3g} expected",
            )
            for (name, test), row in self.table.iterrows()
        ]
        notes = [f"{name}: {advice}" for (name, _), advice in self.table["advice"].items() if advice]
        return Report("The model fits its data" if self.passed else "The model does not fit its data", [rows], notes)


def check(density: Density, belief: Belief, rng: np.random.Generator) -> Check:
    rows = {}
    for seen in (seen for seen in density.model.observations if isinstance(seen, Data) and seen.terms):
        if not seen.distribution.has_quantile:
            continue
        count = int(np.clip(2e7 / seen.values.size, 60, 400))
        z = density.unconstrain(belief.latents(uniforms(count, belief.width, rng)[rng.permutation(count)]))
        for test, (observed, replicated) in _statistics(density, seen, z, rng).items():
            above = np.mean(replicated > observed) + np.mean(replicated == observed) / 2
            advice = ADVICE[test][0] if above < LEVEL else ADVICE[test][1] if above > 1 - LEVEL else ""
            rows[seen.name, test] = np.nanmean(observed), np.nanmean(replicated), above, advice
    if not rows:
        raise ModelError("The model has no observed data that it can simulate, so there is no fit to check.")
    index = pd.MultiIndex.from_tuples(rows, names=["data", "test"])
    return Check(pd.DataFrame(list(rows.values()), index, ["observed", "expected", "p", "advice"]))


def _simulated(density: Density, seen: Data, z: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
    """For one draw: the data with censored values filled in, and two replicates of it."""
    distribution, data = seen.distribution, seen.values
    values, _ = density.evaluate(z[None], in_order(distribution.parameters))
    parameters = distribution.aligned((values[op] for op in distribution.parameters), data.ndim)
    u = np.clip(rng.random((2 + seen.censored.any(), *data.shape)), EDGE, 1 - EDGE)
    drawn = np.where(np.isnan(data), np.nan, distribution.quantile(u[-2:], *parameters))
    if seen.censored.any():
        low, high = np.where(seen.censored, data, -np.inf), np.where(seen.censored, seen.upper, np.inf)
        data = np.where(seen.censored, quantile_between(distribution, u[:1], low, high, *parameters)[0], data)
    return data, drawn[0], drawn[1]


@quietly
def _statistics(density: Density, seen: Data, z: Array, rng: np.random.Generator) -> dict[str, tuple[Array, Array]]:
    pilot = np.array([_simulated(density, seen, draw, rng)[1] for draw in z[:40]])
    centre, scale = pilot.mean(axis=0), pilot.std(axis=0)
    scale = np.sqrt(scale**2 + 0.05 * np.nanmedian(scale) ** 2 + 0.1 * seen.distribution.values_lie_in.discrete)
    steps = 0.02 * (z[:DIRECTIONS] - z[DIRECTIONS : 2 * DIRECTIONS])
    found = []
    for draw in z:
        data, replicate, other = _simulated(density, seen, draw, rng)
        around = np.vstack([draw, draw + steps, draw - steps])
        pair = []
        for y in (data, replicate):
            at, ahead, behind = np.split(cell_log_likelihoods(density, seen, around, y), [1, 1 + DIRECTIONS])
            # White's test: squared scores and curvature agree only under the right likelihood.
            information = np.nansum(((ahead - behind) / 2) ** 2) / np.nansum(2 * at - ahead - behind)
            scores = (y - centre) / scale
            spread = np.nanmean(((y - other) / scale) ** 2) / 2
            pair.append([spread, np.sum(y == 0), np.nanmax(scores), -np.nanmin(scores), information])
        found.append(pair)
    table = np.array(found)
    wanted = [test for test in ADVICE if test != "zeros" or table[:, :, 1].any()]
    return {
        test: (table[:, 0, k], table[:, 1, k])
        for k, test in enumerate(ADVICE)
        if test in wanted and np.isfinite(table[:, :, k]).any()
    }
