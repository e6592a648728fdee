"""Two-stage linear programs as dense arrays, in both languages and as an extensive form written by hand."""

from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
import pyomo.environ as pyo
from scipy import optimize, sparse
from scipy.linalg import block_diag

import bpsp_opt as bp


@dataclass
class Dense:
    """min cost . z, low <= matrix z <= high, lower <= z <= upper; the first `first` columns are decided.

    `random` maps a field's name to the positions in it that are uncertain, and their values by scenario.
    """

    first: int
    cost: np.ndarray
    matrix: np.ndarray
    low: np.ndarray
    high: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    integer: np.ndarray
    random: dict
    weights: np.ndarray
    sign: int = 1
    mean_row: tuple | None = None  # coefficients, and the low and high side between which their mean product lies

    @property
    def scenarios(self):
        return bp.Scenarios({name: values for name, (_, values) in self.random.items()}, self.weights)

    def fields(self, entries):
        """Every field, with `entries[name][k]` in its uncertain places. "rhs" is each finite side of a row."""
        data = {
            name: getattr(self, name).astype(object) for name in ("cost", "matrix", "low", "high", "lower", "upper")
        }
        for name, (places, _) in self.random.items():
            for k, place in enumerate(places):
                for field in (
                    [f for f in ("low", "high") if np.isfinite(getattr(self, f)[place])] if name == "rhs" else [name]
                ):
                    data[field][place] = entries[name][k]
        return data

    def _rows(self, data, z):
        for i, row in enumerate(data["matrix"]):
            body = sum(a * z[j] for j, a in enumerate(row) if not isinstance(a, float) or a)
            if self.low[i] == self.high[i]:
                yield body == data["low"][i]
            else:
                yield from [body >= data["low"][i]] if np.isfinite(self.low[i]) else []
                yield from [body <= data["high"][i]] if np.isfinite(self.high[i]) else []

    def problem(self, language, **options):
        return getattr(self, f"_{language}")(options)

    def _pyomo(self, options):
        m, n = pyo.ConcreteModel(), len(self.cost)
        for name, (places, _) in self.random.items():
            m.add_component(name, pyo.Param(range(len(places)), mutable=True, initialize=0.0))
        uncertain = {name: m.component(name) for name in self.random}
        data = self.fields(uncertain)
        m.x, m.y = pyo.Var(range(self.first)), pyo.Var(range(n - self.first))
        z = [*m.x.values(), *m.y.values()]
        for j, var in enumerate(z):
            var.domain, var.bounds = (
                pyo.Integers if self.integer[j] else pyo.Reals,
                (data["lower"][j], data["upper"][j]),
            )
        m.rows = pyo.ConstraintList()
        for row in self._rows(data, z):
            m.rows.add(row)
        m.goal = pyo.Objective(expr=self.sign * sum(c * v for c, v in zip(data["cost"], z)), sense=self.sign)
        if self.mean_row:
            m.mean = pyo.Constraint(expr=self._mean_row(z))
            options["relax"] = [bp.OnAverage(m.mean)]
        return bp.Problem(m, [m.x], uncertain, [m.y], **options)

    def _mean_row(self, z):
        terms, low, high = self.mean_row
        body = sum(float(a) * v for a, v in zip(terms, z) if a)
        return body == low if low == high else body >= low if np.isfinite(low) else body <= high

    def _cvxpy(self, options):
        uncertain = {name: cp.Parameter(len(places), name=name) for name, (places, _) in self.random.items()}
        data, marks = self.fields(uncertain), np.split(self.integer, [self.first])
        x, y = (
            cp.Variable(len(own), name=name, integer=[(j,) for j in np.flatnonzero(own)] or False)
            for name, own in zip("xy", marks)
        )
        z = [*x, *y]
        rows = list(self._rows(data, z))
        rows += [z[j] >= data["lower"][j] for j in np.flatnonzero(np.isfinite(self.lower))]
        rows += [z[j] <= data["upper"][j] for j in np.flatnonzero(np.isfinite(self.upper))]
        if self.mean_row:
            rows.append(self._mean_row(z))
            options["relax"] = [bp.OnAverage(rows[-1])]
        loss = sum(c * v for c, v in zip(data["cost"], z))
        program = cp.Problem(cp.Minimize(loss) if self.sign > 0 else cp.Maximize(-loss), rows)
        return bp.Problem(program, [x], uncertain, [y], **options)

    def _stacked(self, options):
        """In CVXPY with whole matrices, which large programs need. Only costs and right-hand sides may be random."""
        uncertain = {}
        x, y = (
            cp.Variable(len(own), name=name, integer=[(j,) for j in np.flatnonzero(own)] or False)
            for name, own in zip("xy", np.split(self.integer, [self.first]))
        )
        z, data = cp.hstack([x, y]), {"cost": self.cost, "rhs": np.where(np.isfinite(self.low), self.low, self.high)}
        for name, (places, _) in self.random.items():
            uncertain[name], scatter = cp.Parameter(len(places)), sparse.eye_array(len(data[name])).tocsc()[:, places]
            data[name] = np.where(scatter.sum(axis=1), 0, data[name]) + scatter @ uncertain[name]
        surplus, at_least, at_most = (
            sparse.csr_array(self.matrix) @ z - data["rhs"],
            *np.isfinite([self.low, self.high]),
        )
        rows = [surplus[own] >= 0 for own in [at_least] if own.any()] + [
            surplus[own] <= 0 for own in [at_most] if own.any()
        ]
        rows += [z >= self.lower, z[np.isfinite(self.upper)] <= self.upper[np.isfinite(self.upper)]]
        return bp.Problem(cp.Problem(cp.Minimize(data["cost"] @ z), rows), [x], uncertain, [y], **options)

    def rescaled(self, rng, decades=10):
        """With every row, continuous column and the objective in a random unit; and the columns' and its units."""
        rows, columns, (objective,) = (10 ** rng.uniform(-decades, decades, n) for n in (*self.matrix.shape, 1))
        columns[self.integer] = 1
        factors = {"cost": objective * columns, "matrix": np.outer(rows, columns), "rhs": rows, "upper": 1 / columns}
        fields = {name: getattr(self, name) * factors[name] for name in ("cost", "matrix", "upper")}
        random = {
            name: (places, values * [factors[name][place] for place in places])
            for name, (places, values) in self.random.items()
        }
        sides = {"low": self.low * rows, "high": self.high * rows, "lower": self.lower / columns}
        return replace(self, random=random, **fields, **sides), columns[: self.first], objective

    def optimum(self, x=None, risk=None):
        """In the program's sign; None if infeasible. With `x`, the value of that decision. `risk` is a CVaR."""
        k, weights = self.first, self.weights / self.weights.sum()
        each = [self.fields({n: v[s] for n, (_, v) in self.random.items()}) for s in range(len(weights))]
        each = [{name: values.astype(float) for name, values in data.items()} for data in each]
        cost = np.concatenate(
            [sum(w * d["cost"][:k] for w, d in zip(weights, each)), *(w * d["cost"][k:] for w, d in zip(weights, each))]
        )
        matrix = sparse.hstack(
            [
                sparse.csr_array(np.vstack([d["matrix"][:, :k] for d in each])),
                sparse.block_diag([sparse.coo_array(d["matrix"][:, k:]) for d in each]),
            ]
        )
        bounds = [
            np.concatenate(
                [tightest([d[side][:k] for d in each], axis=0) if x is None else x, *(d[side][k:] for d in each)]
            )
            for side, tightest in (("lower", np.max), ("upper", np.min))
        ]
        low, high = (np.concatenate([d[side] for d in each]) for side in ("low", "high"))
        integer = np.concatenate([self.integer[:k], np.tile(self.integer[k:], len(each))])
        if self.mean_row:
            terms, *sides = self.mean_row
            matrix = sparse.vstack([matrix, np.append(terms[:k], np.outer(weights, terms[k:]))[None]])
            low, high = np.append(low, sides[0]), np.append(high, sides[1])
        if risk:  # a threshold, and each loss's excess over it
            n = len(each)
            losses = sparse.hstack(
                [
                    np.array([d["cost"][:k] for d in each]),
                    sparse.block_diag([sparse.coo_array(d["cost"][None, k:]) for d in each]),
                ]
            )
            matrix = sparse.block_array([[matrix, None], [-losses, np.column_stack([np.ones(n), np.eye(n)])]])
            low, high = np.append(low, np.zeros(n)), np.append(high, np.full(n, np.inf))
            cost = np.append((1 - risk.weight) * cost, risk.weight * np.append(1, weights / (1 - risk.level)))
            bounds = np.concatenate([bounds[0], [-np.inf], np.zeros(n)]), np.append(bounds[1], np.full(n + 1, np.inf))
            integer = np.append(integer, np.zeros(n + 1, dtype=bool))
        rows = optimize.LinearConstraint(matrix, low, high)
        found = optimize.milp(
            cost, constraints=rows, bounds=optimize.Bounds(*bounds), integrality=integer, options={"mip_rel_gap": 1e-9}
        )
        return self.sign * found.fun if found.status == 0 else None


def random_program(seed, scenarios=12):
    """Independent blocks with mixed senses, free and bounded columns, and uncertainty in any kind of place."""
    rng = np.random.default_rng(seed)
    first, blocks, largest = rng.integers(1, 5), rng.integers(1, 4), rng.choice([1, 2, 5])
    one_link, links, inner, costs, penalties = rng.random() < 0.6, [], [], [], []
    for _ in range(blocks):
        m, n = rng.integers(1, largest + 1, 2)
        link = np.eye(first)[rng.integers(first)] if rng.random() < 0.6 else rng.integers(1, 3, first)
        links.append(np.outer(rng.integers(-2, 3, m), link) if one_link else rng.integers(-2, 3, (m, first)))
        own = rng.integers(-2, 3, (m, n))
        own[~own.any(axis=1), 0] = 1
        slack = np.hstack([np.eye(m), -np.eye(m)])[:, rng.random(2 * m) < 0.9]  # mostly complete recourse
        inner.append(np.hstack([own, slack]))
        costs += [*rng.uniform(-3, 5, n), *rng.uniform(8, 15, slack.shape[1])]
        penalties += [False] * n + [True] * slack.shape[1]
    matrix = np.hstack([np.vstack(links), block_diag(*inner)])
    matrix = np.vstack([matrix, np.append(rng.uniform(0.5, 2, first), np.zeros(len(costs)))]).astype(float)
    m, n = matrix.shape
    centre, kind = rng.uniform(-3, 8, m), rng.integers(0, 4, m)
    low = np.where(kind == 1, -np.inf, centre)
    high = np.select([kind == 0, kind == 3], [np.inf, centre + 2], centre)
    low[-1], high[-1] = -np.inf, 12
    boxed = ~np.append(np.zeros(first, dtype=bool), penalties)
    lower, upper = np.where(boxed & (rng.random(n) < 0.3), -4.0, 0.0), np.where(boxed, 9.0, np.inf)
    integer = (np.arange(n) < first) & (rng.random() < 0.3) | boxed & (rng.random(n) < 0.5) & (rng.random() < 0.15)
    cost = np.append(rng.uniform(-2, 2, first), costs)

    def noisy(places, typical, size):
        values = np.array(typical) + size * rng.uniform(-1, 1, (scenarios, len(places)))
        return places, values.round() if rng.random() < 0.3 else values

    rows = [i for i in range(m - 1) if kind[i] != 3]
    random = {"rhs": noisy(rows, centre[rows], 4)} if rows else {}
    if rng.random() < 0.4 or not rows:
        places = list(rng.choice(n, 2, replace=False))
        random["cost"] = noisy(places, cost[places], 2)
    if rng.random() < 0.3 and len(places := np.argwhere(matrix[:-1, : first if rng.random() < 0.6 else n])):
        place = tuple(places[rng.integers(len(places))])
        random["matrix"] = [place], matrix[place] * rng.uniform(0.5, 1.5, (scenarios, 1))
    if rng.random() < 0.3:
        random["upper"] = noisy([rng.choice(np.flatnonzero(boxed))], [5], 3)
    weights = rng.uniform(0.1, 1, scenarios) if rng.random() < 0.5 else np.ones(scenarios)
    return Dense(first, cost, matrix, low, high, lower, upper, integer, random, weights, int(rng.choice([1, -1])))


def large_program(kind, seed, decisions, scenarios, integer=False):
    """Stock under a few budgets. `kind` is the first algorithm that applies, which the recourse decides."""
    rng, n = np.random.default_rng(seed), decisions
    mean, price = rng.lognormal(2, 1, n), rng.uniform(1, 5, n)
    budgets = price * (np.arange(n) % 3 == np.arange(3)[:, None])
    recourse, costs = np.eye(n), rng.uniform(6, 12, n)  # shortages
    if kind == "benders":  # stock can also move to the next site in each group of five
        site = np.flatnonzero((np.arange(n) % 5 != 4) & (np.arange(n) < n - 1))
        recourse = np.hstack([recourse, np.eye(n)[:, site + 1] - np.eye(n)[:, site]])
        costs = np.append(costs, rng.uniform(0.5, 2, len(site)))
    matrix = np.block([[np.eye(n), recourse], [budgets, np.zeros((3, len(costs)))]])
    demand = rng.gamma(5, mean / 5 * rng.lognormal(0, 0.2, (scenarios, 1)))
    prices = price * rng.lognormal(0, 0.3, (scenarios, n))
    return Dense(
        first=n,
        cost=np.append(price, costs),
        matrix=matrix,
        low=np.append(mean, np.full(3, -np.inf)),
        high=np.append(np.full(n, np.inf), budgets @ mean * rng.uniform(0.8, 1.5, 3)),
        lower=np.zeros(matrix.shape[1]),
        upper=np.append(np.ceil(3 * mean), np.full(len(costs), np.inf)),
        integer=(np.arange(matrix.shape[1]) < n) & integer,
        random={"cost": (list(range(n)), prices)} if kind == "averaged" else {"rhs": (list(range(n)), demand)},
        weights=rng.uniform(0.2, 1, scenarios),
    )


def published(record, values=None):
    """A program in the public collection's form. Without `values` for its random rows, every combination."""
    first, later, blocks = len(record["c"]), len(record["q"]), record["random_blocks"]
    top = np.hstack([np.reshape(record["A"], (-1, first)), np.zeros((len(record["A"]), later))])
    matrix = np.vstack([top, np.hstack([record["T"], record["W"]])]).astype(float)
    sense, rhs = np.array(record["sense1"] + record["sense2"]), np.array(record["b"] + record["h"], dtype=float)
    upper = np.array([np.inf if u is None else u for u in record["x_upper"] + record["y_upper"]], dtype=float)
    weights = np.ones(1 if values is None else len(values))
    if values is None:
        picks = np.indices([len(block["values"]) for block in blocks]).reshape(len(blocks), -1)
        values = np.hstack([np.array(block["values"])[own] for block, own in zip(blocks, picks)])
        weights = np.prod([np.array(block["probabilities"])[own] for block, own in zip(blocks, picks)], axis=0)
    rows = [len(top) + record["rows2"].index(row) for block in blocks for row in block["rows"]]
    low, high = np.where(sense == "<=", -np.inf, rhs), np.where(sense == ">=", np.inf, rhs)
    cost = np.array(record["c"] + record["q"], dtype=float)
    return Dense(
        first,
        cost,
        matrix,
        low,
        high,
        0 * cost,
        upper,
        np.zeros(len(cost), dtype=bool),
        {"rhs": (rows, values)},
        weights,
    )


def drawn(record, points):
    """Values of the random rows at uniform points."""
    columns = [
        np.array(block["values"])[np.searchsorted(np.cumsum(block["probabilities"])[:-1], u)]
        for block, u in zip(record["random_blocks"], points.T)
    ]
    return np.hstack(columns)


def by_every_algorithm(problem, scenarios, **options):
    """The optimal value by each algorithm that applies; None where it finds the program infeasible."""
    values = {}
    for name in ("averaged", "separable", "benders", "extensive"):
        try:
            result = bp.solve(problem, scenarios, algorithm=name, **options)
        except bp.InfeasibleError:
            values[name] = None
        except bp.ModelError as error:
            assert "does not apply" in str(error)
        else:
            assert (result.algorithm, result.status) == (name, "optimal"), result.trace.to_string()
            values[name] = result.value
    return values
