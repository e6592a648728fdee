site_name: bpsp_opt
theme: readthedocs
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to:
      - Order stock: how-to/inventory.md
      - Staff a queue: how-to/staffing.md
      - Update a fit each day: how-to/daily.md
      - Set risk and service levels: how-to/risk.md
      - Analyse scenarios: how-to/scenario-analysis.md
      - Use a Pyomo model: how-to/pyomo.md
      - Use a CVXPY problem: how-to/cvxpy.md
      - Use PyMC or NumPyro draws: how-to/pymc.md
      - Scale out with mpi-sppy: how-to/mpi-sppy.md
  - The demand model: demand-model.md
  - Sales tables: tables.md
  - Which method: methods.md
  - The exact posterior: posteriors.md
  - The maths: maths.md
  - Pitfalls: pitfalls.md
  - Performance: performance.md
  - Results on real data: real-data.md
  - Reference: reference.md
  - The stored format: storage.md
  - Architecture: architecture.md
