"""From a short history and a Pyomo or CVXPY model to a Bayesian decision.

Every job has three steps, and `help` describes each call.

1. Make a model of what is uncertain with `demand_model`, `arrival_model` or `Model`, and `fit` it.
2. Make a problem with `replenishment`, `Problem` or `Problem.from_builder`.
3. Call `solve(problem, posterior)`. Then `evaluate`, `compare` and `backtest` say how good the decision is.

The examples assume `import bpsp_opt as bp`, with `np`, `pd`, `cp` and `pyo` for NumPy, pandas, CVXPY and
`pyomo.environ`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bpsp_opt.errors import DataError, Error, InfeasibleError, ModelError, SolverError
from bpsp_opt.inference import prior as _prior  # noqa: F401  (it gives Model.prior its body)
from bpsp_opt.inference.fit import fit
from bpsp_opt.inference.load import load
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods.calibration.minmax import LCVB, RSVB
from bpsp_opt.methods.native import expectation, extensive_form, scenario_creator
from bpsp_opt.methods.result import Result
from bpsp_opt.methods.solve import solve
from bpsp_opt.model.distributions.base import Distribution
from bpsp_opt.model.distributions.categories import Categorical, Multinomial
from bpsp_opt.model.distributions.continuous import (
    Flat,
    HalfCauchy,
    HalfFlat,
    HalfNormal,
    LogNormal,
    Normal,
    StudentT,
    Uniform,
)
from bpsp_opt.model.distributions.counts import Bernoulli, Binomial, NegativeBinomial, Poisson
from bpsp_opt.model.distributions.gammas import Beta, Exponential, Gamma, InverseGamma, Weibull
from bpsp_opt.model.distributions.mixtures import Mixture, ZeroInflated
from bpsp_opt.model.distributions.multivariate import LKJ, Dirichlet, InverseWishart, MultivariateNormal
from bpsp_opt.model.distributions.truncated import Truncated
from bpsp_opt.model.model import Model
from bpsp_opt.model.nodes import Node, apply
from bpsp_opt.model.scan import scan
from bpsp_opt.program.problem import Problem
from bpsp_opt.program.relaxations import Chance, OnAverage
from bpsp_opt.risk.cvar import CVaR
from bpsp_opt.risk.entropic import Entropic
from bpsp_opt.risk.robust import Robust
from bpsp_opt.scenarios import Scenarios

if TYPE_CHECKING:
    from bpsp_opt.analysis import plots
    from bpsp_opt.analysis.backtest import backtest
    from bpsp_opt.analysis.evaluate import Evaluation, evaluate
    from bpsp_opt.analysis.gaps import optimality_gap
    from bpsp_opt.analysis.information import value_of_information
    from bpsp_opt.analysis.scenario_analysis import compare, sweep
    from bpsp_opt.analysis.study import study
    from bpsp_opt.history import tidy_history
    from bpsp_opt.program.builders.creator import from_scenario_creator
    from bpsp_opt.templates import demand, queues
    from bpsp_opt.templates.arrivals import arrival_model
    from bpsp_opt.templates.demand import demand_model
    from bpsp_opt.templates.inventory.problem import replenishment
    from bpsp_opt.templates.sieve import sieve

# These are imported at their first use, since importing takes half the time of a small job.
_MODULES = {"demand": "templates.demand", "plots": "analysis.plots", "queues": "templates.queues"}
_HOMES = {
    "Evaluation": "analysis.evaluate",
    "arrival_model": "templates.arrivals",
    "backtest": "analysis.backtest",
    "compare": "analysis.scenario_analysis",
    "demand_model": "templates.demand",
    "evaluate": "analysis.evaluate",
    "from_scenario_creator": "program.builders.creator",
    "optimality_gap": "analysis.gaps",
    "replenishment": "templates.inventory.problem",
    "sieve": "templates.sieve",
    "study": "analysis.study",
    "sweep": "analysis.scenario_analysis",
    "tidy_history": "history",
    "value_of_information": "analysis.information",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"bpsp_opt.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"bpsp_opt.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'bpsp_opt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


__all__ = [
    "LCVB",
    "LKJ",
    "RSVB",
    "Bernoulli",
    "Beta",
    "Binomial",
    "CVaR",
    "Categorical",
    "Chance",
    "DataError",
    "Dirichlet",
    "Distribution",
    "Entropic",
    "Error",
    "Evaluation",
    "Exponential",
    "Flat",
    "Gamma",
    "HalfCauchy",
    "HalfFlat",
    "HalfNormal",
    "InfeasibleError",
    "InverseGamma",
    "InverseWishart",
    "LogNormal",
    "Mixture",
    "Model",
    "ModelError",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Node",
    "Normal",
    "OnAverage",
    "Poisson",
    "Posterior",
    "Problem",
    "Result",
    "Robust",
    "Scenarios",
    "SolverError",
    "StudentT",
    "Truncated",
    "Uniform",
    "Weibull",
    "ZeroInflated",
    "apply",
    "arrival_model",
    "backtest",
    "compare",
    "demand",
    "demand_model",
    "evaluate",
    "expectation",
    "extensive_form",
    "fit",
    "from_scenario_creator",
    "load",
    "optimality_gap",
    "plots",
    "queues",
    "replenishment",
    "scan",
    "scenario_creator",
    "sieve",
    "solve",
    "study",
    "sweep",
    "tidy_history",
    "value_of_information",
]
