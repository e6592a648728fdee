"""Which decision is best on a sample: the planner, its algorithms, and the check of their answers."""
