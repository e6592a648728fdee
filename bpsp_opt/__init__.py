"""From a short history and a Pyomo or CVXPY model to a Bayesian decision."""

from bpsp_opt.errors import DataError, Error, InfeasibleError, ModelError, SolverError
from bpsp_opt.inference.fit import fit
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.model.distributions.base import Distribution
from bpsp_opt.model.distributions.continuous import (Beta, Exponential, Flat, Gamma, HalfCauchy, HalfFlat, HalfNormal, InverseGamma, LogNormal, Normal, StudentT, Uniform, Weibull)
from bpsp_opt.model.distributions.counts import Bernoulli, Binomial, NegativeBinomial, Poisson
from bpsp_opt.model.distributions.mixtures import Mixture, ZeroInflated
from bpsp_opt.model.distributions.multivariate import LKJ, Dirichlet, InverseWishart, MultivariateNormal
from bpsp_opt.model.model import Model
from bpsp_opt.model.nodes import Node, apply
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.analysis.evaluate import Evaluation, evaluate
from bpsp_opt.methods.minmax import LCVB, RSVB
from bpsp_opt.methods.native import expectation, extensive_form, scenario_creator
from bpsp_opt.methods.result import Result
from bpsp_opt.methods.solve import solve
from bpsp_opt.program.problem import Problem
from bpsp_opt.program.risk import Chance, CVaR, Entropic, OnAverage
from bpsp_opt.templates import queues
from bpsp_opt.templates.sieve import sieve
