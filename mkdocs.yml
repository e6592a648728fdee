site_name: bpsp_opt
theme: readthedocs
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            heading_level: 3
            members: false # each page lists the methods that are public
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_labels: false
            show_source: false
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Glossary: glossary.md
  - How to:
      - Replenish stock: how-to/replenishment.md
      - Forecast demand for your own program: how-to/inventory.md
      - Set prices: how-to/prices.md
      - Staff a queue: how-to/staffing.md
      - Plan over several periods: how-to/periods.md
      - Update a fit each day: how-to/daily.md
      - Set risk and service levels: how-to/risk.md
      - Analyse scenarios: how-to/scenario-analysis.md
      - Use a Pyomo model: how-to/pyomo.md
      - Use a CVXPY problem: how-to/cvxpy.md
      - Use a model that holds plain numbers: how-to/builders.md
      - Use PyMC or NumPyro draws: how-to/pymc.md
      - Work with mpi-sppy: how-to/mpi-sppy.md
  - Background:
      - Sales tables: tables.md
      - The demand model: demand-model.md
      - Which method: methods.md
      - The exact posterior: posteriors.md
      - Policies over time: periods.md
      - The maths: maths.md
      - Pitfalls: pitfalls.md
      - Performance: performance.md
      - Results on real data: real-data.md
  - Reference:
      - Conventions, limits and errors: reference/index.md
      - Ready-made models and problems: reference/ready-made.md
      - Models: reference/models.md
      - Distributions: reference/distributions.md
      - Posteriors and scenarios: reference/sources.md
      - Problems and solving: reference/solving.md
      - Judging and plots: reference/judging.md
      - The stored format: storage.md
  - Architecture: architecture.md
