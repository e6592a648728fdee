"""Gibbs posteriors: a loss must have a gradient, and its learning rate can be calibrated."""

from dataclasses import replace

import numpy as np

from bpsp_opt.errors import ModelError, SolverError
from bpsp_opt.inference import curvature
from bpsp_opt.inference.modes.starts import prior_draws
from bpsp_opt.inference.variational import elbo
from bpsp_opt.inference.variational.families import FullRank
from bpsp_opt.model.density import Density
from bpsp_opt.model.model import Model
from bpsp_opt.model.observations import Loss

ROUNDS = 30


def _alone(model: Model, loss: Loss) -> Density:
    return Density(model.observing([replace(loss, weight=1.0)]), prior=False, jacobian=False)


def check_gradients(model: Model, rng: np.random.Generator) -> None:
    for loss in (seen for seen in model.observations if isinstance(seen, Loss)):
        density = _alone(model, loss)
        if not np.nan_to_num(density.value_and_gradient(prior_draws(density, 64, rng))[1]).any():
            raise ModelError(
                f"The loss {loss.name!r} has no gradient in any latent, as a count of errors has none, so a "
                "fit would ignore it. Use a loss that slopes, such as the hinge or the pinball."
            )


def calibrated(model: Model, rng: np.random.Generator) -> Model:
    """With each "auto" rate at d / trace(A^-1 B): the posterior is then as wide as the sandwich, on average."""
    wanted = [seen for seen in model.observations if isinstance(seen, Loss) and seen.calibrate]
    if not wanted:
        return model
    rates, mean = {loss.name: 1.0 for loss in wanted}, Density(model).typical_point()
    for round_ in range(ROUNDS):
        if round_ < 3:  # find the data first, at a rate set by the losses' own scale
            for loss in wanted:
                scale = np.std(curvature.cell_log_likelihoods(Density(model), loss, mean[None]))
                rates[loss.name] = 1 / scale if 0 < scale < np.inf else 1.0
        model = model.observing(
            [replace(seen, weight=rates.get(seen.name, seen.weight)) for seen in model.observations]
        )
        density = Density(model)
        q = elbo.maximise(
            density, elbo.widened(density, elbo.rough_fit(density, rng), "fullrank"), np.random.default_rng(0)
        ).q
        mean = q.mean
        if round_ >= 2:
            changes = {loss.name: _rate(model, loss, q) / rates[loss.name] for loss in wanted}  # type: ignore[arg-type]
            if all(abs(np.log(change)) < 0.03 for change in changes.values()):
                return model
            rates = {name: rates[name] * float(np.clip(change, 0.1, 10)) ** 0.7 for name, change in changes.items()}
    raise SolverError(f"The learning rate of {wanted[0].name!r} did not settle. Give it more rows, or a number.")


def _rate(model: Model, loss: Loss, q: FullRank) -> float:
    density = _alone(model, loss)
    values, vectors = np.linalg.eigh(curvature.averaged_curvature(density, q, np.random.default_rng(0)))
    informed = values > 1e-2 * values[-1]
    spread = np.sum((curvature.row_scores(density, loss, q.mean, q.factor) @ vectors[:, informed]) ** 2, axis=0)
    if not spread.any():
        raise ModelError(f"The rate of {loss.name!r} needs rows of losses that differ. Give one per row, or a number.")
    return float(informed.sum() / np.sum(spread / values[informed]))
