"""Which of the routes for a risk measure a program takes."""

from dataclasses import replace

from bpsp_opt.arrays import Array, quietly
from bpsp_opt.errors import SolverError
from bpsp_opt.risk.cvar import CVaR
from bpsp_opt.solvers import backend, extensive, risk_routes
from bpsp_opt.solvers.coupling import Coupling
from bpsp_opt.solvers.engine import SMALL, Engine
from bpsp_opt.solvers.risk_routes import Measure
from bpsp_opt.solvers.samples import Solution


@quietly
def minimise(engine: Engine, measure: Measure, start: Array, coupling: Coupling | None) -> Solution:
    form, settings, count = engine.form, engine.settings, len(measure.average.sample)
    is_cvar = isinstance(measure.risk, CVaR)
    has_cones = settings.solver is None and not (form.integer.any() or form.nonlinear or form.sos)
    has_rows = not len(form.quadratic) and (is_cvar or has_cones)  # the measure can be written into the form
    is_large = count * max(engine.entries, 1) > SMALL / 4
    decomposes = is_large and coupling is None and engine.routes[0] in ("separable", "cutting planes")[: 2 - is_cvar]
    # With many decisions, a sharp measure has so many ties that only its own rows find the last digits.
    has_ties = has_rows and decomposes and settings.proves and risk_routes.suits_ascent(engine)
    if has_ties:
        rough, _, allowed = risk_routes.ascend(measure, engine, measure.average, 2 / count if is_cvar else settings.gap)
        if rough.status == "time_limit" or (not is_cvar and rough.x is not None and rough.gap <= allowed):
            return rough
        start = rough.x
    elif decomposes or not has_rows:
        solution = risk_routes.by_cuts(measure, engine, start, coupling)
        if solution.status != "unbounded" or not has_rows:  # the mean can be unbounded where the risk is not
            return solution
    by_tail = is_cvar and is_large and measure.groups is None
    if by_tail and not engine.structure.count and start is None:
        start = minimise(engine, replace(measure, average=measure.average.thinned(512)), None, coupling).x
    if by_tail and start is not None and (not engine.structure.count or (has_ties and _is_all_tail(engine, measure))):
        solution = risk_routes.by_tail(
            measure, start, lambda own: _by_rows(engine, measure, coupling, own), engine.losses
        )
        if solution.status != "unbounded":
            return solution
    try:
        return _by_rows(engine, measure, coupling)
    except SolverError:
        if is_cvar:
            raise
        return risk_routes.by_cuts(measure, engine, start, coupling)


def _is_all_tail(engine: Engine, measure: Measure) -> bool:
    """Whether scenarios outside the tail have no say at all."""
    return isinstance(measure.risk, CVaR) and measure.risk.weight == 1 and engine.evaluator.always_feasible


def _by_rows(engine: Engine, measure: Measure, coupling: Coupling | None, tail: Array = None) -> Solution:
    """The extensive form with the measure written into it, for all scenarios or those in `tail`."""
    if tail is not None and coupling is None and _is_all_tail(engine, measure):
        measure, tail = replace(measure, average=measure.average.only(tail)), None
    tiling, [flat] = extensive.program(engine.structure, [measure.average], coupling)
    answer = backend.solve(risk_routes.with_risk(flat, tiling, measure, tail), engine.settings, engine.native)
    return engine.in_user_units(extensive.solution_of(engine.structure, answer))
