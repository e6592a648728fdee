"""Whole orders for many products within a budget, in Pyomo: python inventory.py [sales.csv]"""

import pyomo.environ as pyo
import shop

import bpsp_opt as bp


def build_problem(price, overage, shortage, budget):
    m = pyo.ConcreteModel()
    m.products = pyo.Set(initialize=price.index)
    m.demand = pyo.Param(m.products, mutable=True, initialize=0)
    m.order = pyo.Var(m.products, within=pyo.NonNegativeIntegers)
    m.left = pyo.Var(m.products, within=pyo.NonNegativeReals)
    m.short = pyo.Var(m.products, within=pyo.NonNegativeReals)
    m.balance = pyo.Constraint(m.products, rule=lambda m, p: m.left[p] - m.short[p] == m.order[p] - m.demand[p])
    m.budget = pyo.Constraint(expr=sum(price[p] * m.order[p] for p in m.products) <= budget)
    m.cost = pyo.Objective(expr=sum(overage[p] * m.left[p] + shortage[p] * m.short[p] for p in m.products))
    return bp.Problem(m, decide=[m.order], recourse=[m.left, m.short], uncertain={"demand": m.demand})


if __name__ == "__main__":
    shop.main(build_problem)
