"""Reading from the graph whether a posterior is of a kind that often has several modes."""

from bpsp_opt.model.batched import UserFunction, matmul
from bpsp_opt.model.density import Density
from bpsp_opt.model.distributions.base import Distribution
from bpsp_opt.model.distributions.continuous import HalfCauchy, StudentT
from bpsp_opt.model.distributions.mixtures import Mixture
from bpsp_opt.model.graph import Constant, Elementwise, Gather, Op, Random, in_order
from bpsp_opt.model.observations import Data
from bpsp_opt.model.recursion import Recursion
from bpsp_opt.model.supports import Covariance, Positive, Unit

MONOTONE = ("add", "subtract", "negative", "divide", "exp", "log", "log1p", "expit", "tanh", "sqrt", "where")


def is_mixture(distribution: Distribution) -> bool:
    """A user's own distribution may be one too."""
    return any(isinstance(x, Mixture) or x.is_users for x in distribution.with_parts())


def has_heavy_tails(distribution: Distribution) -> bool:
    return any(isinstance(part, StudentT | HalfCauchy) for part in distribution.with_parts())


def may_fold(density: Density) -> bool:
    """Whether distant latents can fit alike: through a mixture, heavy tails, or a map that is not monotone."""
    observed = [seen.distribution for seen in density.model.observations if isinstance(seen, Data)]
    given = [*(op.distribution for op in density.model.latents), *observed]
    if len(observed) < len(density.model.observations) or any(map(is_mixture, given)):
        return True
    if any(map(has_heavy_tails, observed)):
        return True
    return _folds(in_order(parameter for distribution in given for parameter in distribution.parameters))


def _folds(ops: list[Op]) -> bool:
    for op in ops:
        signed = [arg for arg in op.args if not isinstance(arg, Constant) and not _is_positive(arg)]
        function = getattr(op, "function", None)
        if isinstance(op, Recursion):
            folds = _folds(op.step.body)
        elif function == "multiply" or getattr(function, "func", None) is matmul:
            folds = len(signed) > 1
        else:
            is_unknown = isinstance(function, UserFunction) or (
                isinstance(op, Elementwise) and function not in MONOTONE
            )
            folds = is_unknown and (bool(signed) or function in ("sin", "cos", "tan", "mod"))
        if folds:
            return True
    return False


def _is_positive(op: Op) -> bool:
    while isinstance(op, Gather):
        op = op.args[0]
    if isinstance(op, Random):
        return isinstance(op.distribution.values_lie_in, Positive | Unit | Covariance)
    return isinstance(op, Elementwise) and (
        op.function in ("exp", "expit") or (op.function == "multiply" and all(map(_is_positive, op.args)))
    )
