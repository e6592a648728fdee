"""Telling whether a model is the one that was saved: by its latents, and by its log density at a few points.

The density covers priors, data and the arithmetic between them, however a release builds its graph. It does not
show a bound that is far from those points, so their unconstrained coordinates are compared too.
"""

from typing import Any

import numpy as np

from bpsp_opt.arrays import Floats, quietly
from bpsp_opt.errors import DataError, listing
from bpsp_opt.model.density import Density
from bpsp_opt.model.model import Model

PROBES = 3
TOLERANCE = 1e-11  # of the summed sizes of a log density's terms, for another machine's rounding
COORDINATE_TOLERANCE = 1e-8  # wider, since a distance from a bound or a Cholesky factor loses digits


def outline(model: Model) -> dict[str, Any]:
    def labels(name: str) -> list[Any]:
        return [None if axis is None else [str(label) for label in axis] for axis in model[name].labels]

    return {
        "latents": [{"name": op.name, "shape": list(op.shape), "labels": labels(op.name)} for op in model.latents],
        "observations": [{"name": seen.name, "power": seen.weight} for seen in model.observations],
    }


@quietly
def log_densities(model: Model, points: dict[str, Floats]) -> tuple[Floats, Floats]:
    """Points x (each latent's prior, then each observation): the log density, and the summed sizes of its terms."""
    names = [*(op.name for op in model.latents), *(seen.name for seen in model.observations)]
    values, sizes = np.zeros((2, PROBES, len(names)))
    if model.latents:
        density = Density(model, jacobian=False)
        for name, weight, part in density.terms(density.unconstrain(points)):
            part = np.reshape(part, (PROBES, -1)) if np.ndim(part) else np.full((PROBES, 1), part)
            values[:, names.index(name)] += weight * part.sum(axis=1)
            sizes[:, names.index(name)] += weight * np.abs(part).sum(axis=1)
    return values, sizes


def coordinates(model: Model, points: dict[str, Floats]) -> Floats:
    """The points on the unconstrained scale, on which q is stored."""
    return Density(model).unconstrain(points) if model.latents else np.zeros((PROBES, 0))


def _another_model(path: Any, difference: str) -> DataError:
    return DataError(
        f"'{path}' was saved from another model: {difference}. Build the model as it was then, from the same table. "
        "To go on to new data, load it that way and call bp.fit(new_model, start=loaded)."
    )


def check_outline(path: Any, model: Model, saved: dict[str, Any]) -> None:
    now = outline(model)
    for kind in now:
        names, old_names = ([item["name"] for item in side[kind]] for side in (now, saved))
        if names != old_names:
            raise _another_model(path, f"its {kind} were {listing(old_names, 12)}, not {listing(names, 12)}")
    for latent, old in zip(now["latents"], saved["latents"]):
        if latent["shape"] != old["shape"]:
            shapes = f"{tuple(old['shape'])}, not {tuple(latent['shape'])}"
            raise _another_model(path, f"{latent['name']!r} had the shape {shapes}")
        if latent["labels"] != old["labels"]:
            raise _another_model(path, f"{latent['name']!r} had other labels, or had them in another order")


@quietly
def check_densities(path: Any, model: Model, points: dict[str, Floats], saved: Floats) -> None:
    try:
        values, sizes = log_densities(model, points)
    except np.linalg.LinAlgError:
        raise _another_model(path, "its covariance matrices differ") from None
    allowed = TOLERANCE * (100 + np.nan_to_num(sizes, posinf=0))
    is_same = (np.abs(values - saved) <= allowed) | (~np.isfinite(values) & ~np.isfinite(saved))
    parts = [f"the prior of {op.name!r} differs" for op in model.latents]
    parts += [f"the data or the distribution of {seen.name!r} differ" for seen in model.observations]
    for part, same in zip(parts, is_same.all(axis=0)):
        if not same:
            raise _another_model(path, part)


def check_coordinates(path: Any, model: Model, points: dict[str, Floats], saved: Floats) -> None:
    is_same = np.isclose(coordinates(model, points), saved, rtol=0, atol=COORDINATE_TOLERANCE, equal_nan=True)
    if not is_same.all():
        latent = Density(model).owner(int(is_same.all(axis=0).argmin()))
        raise _another_model(path, f"the prior of {latent.name!r} had other bounds")
