"""Would the ready-made demand model have paid on your history? python backtest.py [sales.csv]"""

import sys

import shop
from inventory_cvxpy import build_problem

import bpsp_opt as bp

sales = shop.read_sales(sys.argv[1]) if len(sys.argv) > 1 else shop.simulated_sales().iloc[:, :10]
print(bp.backtest(build_problem(**shop.costs(sales)), sales, origins=14, window=28, method="nvb"))
