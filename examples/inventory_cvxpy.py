"""Whole orders for many products within a budget, in CVXPY: python inventory_cvxpy.py [sales.csv]"""

import cvxpy as cp
import shop

import bpsp_opt as bp


def build_problem(price, overage, shortage, budget):
    order = cp.Variable(len(price), name="order", integer=True, nonneg=True)
    demand = cp.Parameter(len(price))
    cost = overage.to_numpy() @ cp.pos(order - demand) + shortage.to_numpy() @ cp.pos(demand - order)
    program = cp.Problem(cp.Minimize(cost), [price.to_numpy() @ order <= budget])
    return bp.Problem(program, decide=[order], uncertain={"demand": demand})


if __name__ == "__main__":
    shop.main(build_problem)
