"""The motor-freight program 20term, on 1,000 scenarios of its own distribution. It needs BPSP_DATA."""

import json

import numpy as np

from benchmarks.jobs import public

NAME = "rhs"


def table(scale, variant):
    if (path := public("programs/20term.json")) is None:
        return None
    t = {
        key: value if key == "random_blocks" else np.array(value) for key, value in json.loads(path.read_text()).items()
    }
    t["random"] = [list(t["rows2"]).index(block["rows"][0]) for block in t["random_blocks"]]
    return {**t, "scenarios": sample(t, round(1000 * scale), np.random.default_rng(variant))}


def sample(t, count, rng):
    return np.column_stack([rng.choice(np.ravel(b["values"]), count, p=b["probabilities"]) for b in t["random_blocks"]])


def model(t):
    import bpsp_opt as bp

    model, blocks = bp.Model(), t["random_blocks"]
    low, high = np.array([np.ravel(block["values"]) for block in blocks]).T
    is_high = model.predict("is_high", bp.Bernoulli([block["probabilities"][1] for block in blocks]))
    model.derive(NAME, low + (high - low) * is_high)
    return model


def _rows(left, right, sense):
    equal, below, above = (np.flatnonzero(sense == kind) for kind in ("==", "<=", ">="))
    rows = [left[equal] == right[equal], left[below] <= right[below], left[above] >= right[above]]
    return [row for row in rows if row.size]


def cvxpy(t):
    import cvxpy as cp

    x, y, random = (
        cp.Variable(len(t["c"]), name="x", nonneg=True),
        cp.Variable(len(t["q"]), nonneg=True),
        cp.Parameter(len(t["random"])),
    )
    place = np.eye(len(t["h"]))[:, t["random"]]
    rhs = t["h"] + place @ (random - t["h"][t["random"]])
    rows = _rows(t["A"] @ x, t["b"], t["sense1"]) + _rows(t["T"] @ x + t["W"] @ y, rhs, t["sense2"])
    return {
        "program": cp.Problem(cp.Minimize(t["c"] @ x + t["q"] @ y), rows),
        "decide": [x],
        "recourse": [y],
        "uncertain": {NAME: random},
    }


def pyomo(t):
    import pyomo.environ as pyo

    m = pyo.ConcreteModel()
    m.x, m.y = pyo.Var(range(len(t["c"])), bounds=(0, None)), pyo.Var(range(len(t["q"])), bounds=(0, None))
    m.random, m.rows = pyo.Param(range(len(t["random"])), mutable=True, initialize=0), pyo.ConstraintList()

    def dot(row, variables):
        return sum(float(row[j]) * variables[j] for j in np.flatnonzero(row))

    rhs = [m.random[t["random"].index(i)] if i in t["random"] else float(h) for i, h in enumerate(t["h"])]
    lefts = [dot(row, m.x) for row in t["A"]] + [dot(link, m.x) + dot(row, m.y) for link, row in zip(t["T"], t["W"])]
    for left, sense, right in zip(lefts, [*t["sense1"], *t["sense2"]], [*t["b"].tolist(), *rhs]):
        m.rows.add(left == right if sense == "==" else left <= right if sense == "<=" else left >= right)
    m.cost = pyo.Objective(expr=dot(t["c"], m.x) + dot(t["q"], m.y))
    return {"program": m, "decide": [m.x], "recourse": [m.y], "uncertain": {NAME: m.random}}


def extensive(t, values, solver):
    import cvxpy as cp
    from scipy import sparse

    x, y = cp.Variable(len(t["c"]), nonneg=True), cp.Variable((len(t["q"]), len(values)), nonneg=True)
    rhs = np.tile(t["h"][:, None], len(values))
    rhs[t["random"]] = values.T
    left = (sparse.csr_array(t["T"]) @ x)[:, None] + sparse.csr_array(t["W"]) @ y
    rows = _rows(t["A"] @ x, t["b"], t["sense1"]) + _rows(left, rhs, t["sense2"])
    cp.Problem(cp.Minimize(t["c"] @ x + cp.mean(t["q"] @ y)), rows).solve(solver, canon_backend="SCIPY")
    return x.value
