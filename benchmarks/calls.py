"""Every public call, warm, through each interface, on a small and a large inventory: python -m benchmarks.calls"""

import argparse
import time
from functools import cached_property

import cvxpy as cp
import numpy as np
import pandas as pd
import pyomo.environ as pyo

import bpsp_opt as bp
import bpsp_opt.plugin
from benchmarks.jobs import inventory


class Case:
    """The inventory job's untuned variant, with a swept limit and rows to relax."""

    def __init__(self, language, products):
        self.language, self.table = language, inventory.table(products / 200, 1)
        self.model = inventory.model(self.table)
        self.history = pd.DataFrame(self.table["sales"], pd.date_range("2024-01-01", periods=91))
        self.scenarios = self.fresh().scenarios(256)

    def fresh(self):
        """A posterior that has not been refined yet."""
        return bp.fit(self.model)

    @cached_property
    def exact(self):
        return self.fresh().refine()

    @cached_property
    def result(self):
        return bp.solve(self.problem(), self.exact)

    def problem(self, **options):
        return bp.Problem(**getattr(inventory, self.language)(self.table), **options)

    def with_row(self, row):
        """The problem's arguments with one more constraint, from the order, the demand and a parameter; and those."""
        parts = getattr(inventory, self.language)(self.table)
        program, [x], demand = parts["program"], parts["decide"], parts["uncertain"]["demand"]
        if self.language == "cvxpy":
            added = row(x, demand, parameter := cp.Parameter(value=1.0))
            parts["program"] = cp.Problem(program.objective, [*program.constraints, added])
        else:
            program.limit = parameter = pyo.Param(mutable=True, initialize=1.0)
            program.row = added = pyo.Constraint(x.index_set(), rule=lambda m, p: row(x[p], demand[p], parameter))
        return parts, added, parameter

    def relaxed(self, kind):
        parts, row, _ = self.with_row(lambda x, demand, _: x >= demand)
        return bp.solve(bp.Problem(**parts, relax=[kind(row)]), self.exact)

    def sweep(self):
        parts, _, most = self.with_row(lambda x, _, most: x <= most)
        return bp.sweep(bp.Problem(**parts), self.exact, most, [20, 50, 100])

    def marginal_value(self):
        parts, _, most = self.with_row(lambda x, _, most: x <= most)
        most.value = 50
        return bp.solve(bp.Problem(**parts), self.exact).marginal_value(most)

    def built(self):
        """The program as a function of plain numbers."""
        t = self.table

        def in_cvxpy(demand):
            x = cp.Variable(len(demand), name="x", nonneg=True)
            cost = t["over"] @ cp.pos(x - demand) + t["short"] @ cp.pos(demand - x)
            return cp.Problem(cp.Minimize(cost), [t["price"] @ x <= t["budget"]])

        def in_pyomo(demand):
            m, products = pyo.ConcreteModel(), range(len(demand))
            m.x, m.left, m.short = (pyo.Var(products, bounds=(0, None)) for _ in range(3))
            m.balance = pyo.Constraint(products, rule=lambda m, p: m.left[p] - m.short[p] == m.x[p] - demand[p])
            m.budget = pyo.Constraint(expr=sum(t["price"][p] * m.x[p] for p in products) <= t["budget"])
            m.cost = pyo.Objective(expr=sum(t["over"][p] * m.left[p] + t["short"][p] * m.short[p] for p in products))
            return m

        build, example = in_cvxpy if self.language == "cvxpy" else in_pyomo, t["sales"].mean(axis=0)
        return bp.solve(bp.Problem.from_builder(build, ["x"], {"demand": example}, "rest"), self.exact)

    def plug_in(self, method):
        parts = getattr(inventory, self.language)(self.table)
        program = parts.pop("program")
        if self.language == "cvxpy":
            return program.solve(method=f"bpsp.{method}", source=self.fresh(), **parts)
        return pyo.SolverFactory(f"bpsp.{method}").solve(program, source=self.fresh(), **parts)

    def expectation(self):
        problem = self.problem()
        [x], demand = problem.decide, problem.uncertain["demand"]
        loss = cp.sum_squares(x - demand) if self.language == "cvxpy" else sum((x[p] - demand[p]) ** 2 for p in x)
        return bp.expectation(loss, self.few, problem.decide, problem.uncertain)

    @cached_property
    def few(self):
        return bp.Scenarios({"demand": self.scenarios["demand"][:32]})

    def study(self):
        def simulate(days, rng):
            return rng.poisson(self.history.mean(), (days, self.history.shape[1]))

        def model(sales):
            built = bp.Model()
            rate = built.latent("rate", bp.Gamma(1, 0.02), size=sales.shape[1])
            built.observe("sales", bp.Poisson(rate), sales)
            built.predict("demand", bp.Poisson(rate))
            return built

        truth = bp.Scenarios({"demand": simulate(256, np.random.default_rng(0))})
        return bp.study(self.problem(), truth, simulate, model, [5, 20], ["nvb"], replications=2)


STATISTICAL = {
    "`tidy_history`": lambda c: bp.tidy_history(c.history),
    "`fit`": lambda c: c.fresh(),
    "`fit` of `demand_model`": lambda c: bp.fit(bp.demand_model(c.history)),
    "`fit` and `refine`": lambda c: c.fresh().refine(),
    "`fit` and `khat`": lambda c: c.fresh().khat,
    "`summary`": lambda c: c.exact.summary(),
    "`scenarios`, 1,024": lambda c: c.exact.scenarios(1024),
    "`check`": lambda c: c.exact.check(),
}
DECIDING = {
    **{
        f'`fit` and `solve`, "{m}"': lambda c, m=m: bp.solve(c.problem(), c.fresh(), m)
        for m in ("nvb", "lcvb", "bayes")
    },
    **{f'The same by the plug-in, "{m}"': lambda c, m=m: c.plug_in(m) for m in ("nvb", "lcvb", "bayes")},
    "`fit` and `solve`, `RSVB`": lambda c: bp.solve(c.problem(), c.fresh(), bp.RSVB(-0.2 / c.result.value)),
    "`solve` on 256 scenarios": lambda c: bp.solve(c.problem(), c.scenarios),
    "The same with `Entropic`": lambda c: bp.solve(c.problem(risk=bp.Entropic(1 / c.result.value)), c.scenarios),
    "`solve` with `CVaR`": lambda c: bp.solve(c.problem(risk=bp.CVaR(0.9)), c.exact),
    "`solve` with `Chance`": lambda c: c.relaxed(lambda row: bp.Chance(row, 0.6)),
    "`solve` with `OnAverage`": lambda c: c.relaxed(bp.OnAverage),
    "`load`": lambda c: c.result.load(0),
    "`explain`": lambda c: c.result.explain(),
    "`solve` and `marginal_value`": lambda c: c.marginal_value(),
    "`from_builder` and `solve`": lambda c: c.built(),
    "`evaluate`": lambda c: bp.evaluate(c.problem(), c.result, c.exact),
    "`compare`": lambda c: bp.compare(c.problem(), c.fresh()),
    "`value_of_information`": lambda c: bp.value_of_information(c.problem(), c.exact),
    "`optimality_gap`, in full": lambda c: repr(bp.optimality_gap(c.result)),
    "`sweep`, 3 values": lambda c: c.sweep(),
    "`backtest`, 2 origins": lambda c: bp.backtest(c.problem(), c.history, 2, 28, method="nvb"),
    "`study`, 4 runs": lambda c: c.study(),
    "`expectation`, 32 scenarios": lambda c: c.expectation(),
    "`extensive_form`, 32 scenarios": lambda c: bp.extensive_form(c.problem(), c.few),
    "`scenario_creator`, and one call": lambda c: (
        c.language == "pyomo" and bp.scenario_creator(c.problem(), c.few)("scenario0")
    ),
}


def seconds(call, case):
    start = time.perf_counter()
    return "-" if call(case) is False else f"{time.perf_counter() - start:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--products", type=int, nargs="+", default=[20, 200, 2000])
    sizes = parser.parse_args().products
    cases = [Case(language, products) for products in sizes for language in ("cvxpy", "pyomo")]
    for case in cases:
        bp.evaluate(case.problem(), case.result, case.few)  # imports, and what the calls start from
    print("| Seconds: CVXPY, Pyomo | " + " | ".join(f"{n:,} products" for n in sizes) + " |")
    print("| --- " * (1 + len(sizes)) + "|")
    for name, call in (STATISTICAL | DECIDING).items():
        pairs = (cases[i : i + (2 if name in DECIDING else 1)] for i in range(0, len(cases), 2))
        print(
            f"| {name} | {' | '.join(', '.join(seconds(call, case) for case in pair) for pair in pairs)} |", flush=True
        )


if __name__ == "__main__":
    main()
