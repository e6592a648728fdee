"""The solvers. Their statuses, limits and bounds are mapped here and nowhere else."""
