"""HiGHS keeps one pool of threads, and fails any later solve that asks for a pool of another size."""

import highspy


def make_way_for(solver: str) -> None:
    """Let the user's own solver, if it is HiGHS, start the pool that its options ask for."""
    if "highs" in solver.lower():
        highspy.Highs.resetGlobalScheduler(True)
