"""Decisions over time: from a form with periods to a policy that never sees the future."""
