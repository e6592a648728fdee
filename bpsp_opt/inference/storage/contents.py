"""What a saved posterior consists of, and its conversion to and from named arrays."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from bpsp_opt.arrays import Shape
from bpsp_opt.errors import Error
from bpsp_opt.inference.beliefs import Belief, IndependentParticles, Parametric, Particles, PointMass, Prior
from bpsp_opt.inference.diagnostics import Sampling
from bpsp_opt.inference.preconditioner import Preconditioner
from bpsp_opt.inference.storage import archive, identity
from bpsp_opt.inference.variational.families import Family, FullRank, LowRank, MeanField, StudentT
from bpsp_opt.model.blocks import BlockMatrix
from bpsp_opt.model.density import Density
from bpsp_opt.model.model import Model
from bpsp_opt.model.observations import Loss
from bpsp_opt.sampling import generator, uniforms

MOST_CURVATURE = 1 << 22  # numbers: a larger one is found again, to keep the file small
KINDS = {Parametric: "q", PointMass: "point", Particles: "draws", IndependentParticles: "draws", Prior: "prior"}
FAMILIES: dict[str, tuple[type[Family], tuple[str, ...]]] = {
    "meanfield": (MeanField, ("mean", "sd")),
    "fullrank": (FullRank, ("mean", "factor")),
    "student": (StudentT, ("mean", "factor", "df")),
    "lowrank": (LowRank, ("mean", "own", "loadings")),
}


@dataclass
class Contents:
    model: Model
    belief: Belief
    family: str
    q: Family | None
    seed: int | None  # of the ELBO's draws, if q is its maximum and is the belief
    sampling: Sampling | None
    curvature: Preconditioner | None  # by which the fit stepped, and by which the next one can


def _by_latent(prefix: str, model: Model, values: dict[str, Any]) -> dict[str, Any]:
    """By number, since a name may hold any character."""
    return {f"{prefix}.{i}": values[op.name] for i, op in enumerate(model.latents)}


def _curvature_arrays(curvature: Preconditioner | None) -> dict[str, Any]:
    if curvature is None or curvature.bands:
        return {}
    parts = {part: getattr(curvature, part) for part in ("sd", "border", "border_root", "coupling")}
    for k, (group, stack) in enumerate(zip(curvature.roots.groups, curvature.roots.stacks)):
        parts |= {f"blocks.{k}": group, f"roots.{k}": stack.reshape(*group.shape, -1)}
    is_kept = sum(x.size for x in parts.values()) <= MOST_CURVATURE and all(
        np.isfinite(x).all() for x in parts.values()
    )
    return {f"curvature.{part}": x for part, x in parts.items() if is_kept}


def save(path: Any, contents: Contents) -> None:
    model, belief, q = contents.model, contents.belief, contents.q
    points = belief.latents(uniforms(identity.PROBES, belief.width, generator(0)))
    arrays = _by_latent("probe", model, points) | {"log_density": identity.log_densities(model, points)[0]}
    arrays["coordinates"] = identity.coordinates(model, points)
    arrays |= _curvature_arrays(contents.curvature)
    if q is not None:
        arrays |= {f"q.{part}": getattr(q, part) for part in FAMILIES[q.name][1]}
    if isinstance(belief, Particles) and not isinstance(belief, PointMass):
        arrays |= _by_latent("draws", model, belief.values) | {"weights": belief.weights}
        arrays |= {} if belief.sets is None else {"sets": belief.sets.astype(np.uint8)}
    if isinstance(belief, IndependentParticles):
        arrays |= _by_latent("block", model, belief.block_of)
    sampling = None if contents.sampling is None else asdict(contents.sampling)
    if sampling is not None:
        by_chain = sampling.pop("by_chain")
        arrays |= {} if by_chain is None else {"chains": by_chain}
        sampling["khat"] = None if np.isnan(sampling["khat"]) else sampling["khat"]
    description = {"kind": KINDS[type(belief)], "family": contents.family, "q": q and q.name, "seed": contents.seed}
    archive.write(path, description | {"sampling": sampling} | identity.outline(model), arrays)


def load(path: Any, model: Model) -> Contents:
    description, arrays = archive.read(path)
    try:
        return _Reader(path, description, arrays).contents(model)
    except Error:
        raise
    except (AttributeError, KeyError, IndexError, TypeError, ValueError) as error:
        raise archive.damaged(path, repr(error)) from error


@dataclass
class _Reader:
    path: Any
    description: dict[str, Any]
    arrays: dict[str, Any]

    def array(self, name: str, shape: Shape, below: int | None = None) -> Any:
        """Finite floats, or whole numbers under `below`. A length of -1 stands for any."""
        array = self.arrays[name]
        fits = array.ndim == len(shape) and all(n in (-1, own) for n, own in zip(shape, array.shape))
        if below is None and fits and array.dtype.kind == "f" and np.isfinite(array).all():
            return array.astype(float, copy=False)
        if below is not None and fits and array.dtype.kind in "iu" and ((array >= 0) & (array < below)).all():
            return array.astype(np.intp)
        raise archive.damaged(self.path, f"its array {name!r} has a wrong shape or wrong values")

    def by_latent(self, prefix: str, model: Model, leading: Shape, below: int | None = None) -> dict[str, Any]:
        return {
            op.name: self.array(f"{prefix}.{i}", (*leading, *op.shape), below) for i, op in enumerate(model.latents)
        }

    def checked(self, model: Model) -> Model:
        """A copy, with the learning rates that the fit calibrated."""
        model = model.observing([] if self.description["family"] == "prior" else list(model.observations))
        identity.check_outline(self.path, model, self.description)
        for i, (seen, saved) in enumerate(zip(model.observations, self.description["observations"])):
            if isinstance(seen, Loss) and seen.calibrate:
                model.observations[i] = replace(seen, weight=float(saved["power"]))
        points = self.by_latent("probe", model, (identity.PROBES,))
        identity.check_densities(self.path, model, points, self.arrays["log_density"])
        identity.check_coordinates(self.path, model, points, self.arrays["coordinates"])
        return model

    def q(self, dim: int) -> Any:
        if self.description["q"] is None:
            return None
        family, parts = FAMILIES[self.description["q"]]
        shapes: dict[str, Shape] = {"factor": (dim, dim), "loadings": (dim, -1), "df": ()}
        given = {part: self.array(f"q.{part}", shapes.get(part, (dim,)))[()] for part in parts}
        scales = [
            np.diag(x) if part == "factor" else x for part, x in given.items() if part not in ("mean", "loadings")
        ]
        if not all(np.all(scale > 0) for scale in scales):
            raise archive.damaged(self.path, "a scale of q is not positive")
        return family(*given.values())

    def curvature(self, dim: int) -> Preconditioner | None:
        if "curvature.sd" not in self.arrays:
            return None
        count = sum(name.startswith("curvature.blocks.") for name in self.arrays)
        groups = [self.array(f"curvature.blocks.{k}", (-1, -1), dim) for k in range(count)]
        stacks = [self.array(f"curvature.roots.{k}", (*x.shape, x.shape[1])) for k, x in enumerate(groups)]
        border = self.array("curvature.border", (-1,), dim)
        return Preconditioner(
            self.array("curvature.sd", (dim,)),
            border,
            self.array("curvature.border_root", (len(border), len(border))),
            BlockMatrix(groups, stacks),
            [],
            self.array("curvature.coupling", (len(border), dim)),
        )

    def particles(self, model: Model) -> Particles:
        weights = self.array("weights", (-1, -1) if "block.0" in self.arrays else (-1,))
        if (weights < 0).any() or not (weights.sum(axis=0) > 0).all():
            raise archive.damaged(self.path, "its weights are negative or zero")
        values = self.by_latent("draws", model, weights.shape[:1])
        sets = self.array("sets", weights.shape, below=256) if "sets" in self.arrays else None
        if weights.ndim == 1:
            return Particles(values, weights, sets)
        return IndependentParticles(values, weights, sets, self.by_latent("block", model, (), weights.shape[1]))

    def contents(self, model: Model) -> Contents:
        model, family, kind = self.checked(model), str(self.description["family"]), self.description["kind"]
        density, sampling = Density(model), self.description["sampling"]
        q = self.q(density.dim)
        belief: Belief
        by_chain = None
        if kind == "q" and q is not None:
            belief = Parametric(density, q)
        elif kind == "point":
            belief = PointMass(Density(model, prior=not family.endswith("mle"), jacobian=False), q.mean, q.sd)
        elif kind == "prior":
            belief = Prior(model)
        else:
            belief = self.particles(model)
            by_chain = self.array("chains", (-1, -1), len(belief.weights)) if "chains" in self.arrays else None
        if sampling is not None:
            khat = np.nan if sampling["khat"] is None else sampling["khat"]
            sampling = Sampling(**sampling | {"khat": khat, "by_chain": by_chain})
        return Contents(model, belief, family, q, self.description["seed"], sampling, self.curvature(density.dim))
