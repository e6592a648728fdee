"""The statistical model: nodes, distributions and the joint density."""
