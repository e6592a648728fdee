"""HiGHS, which returns its errors where other libraries raise them."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import highspy
import numpy as np
from scipy import sparse

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints
from bpsp_opt.backends.answer import Answer, Ending
from bpsp_opt.errors import DataError, SolverError
from bpsp_opt.program.instance import Instance, row_bounds
from bpsp_opt.progress import progress

_Status = highspy.HighsModelStatus
ENDINGS: dict[Any, Ending] = {
    _Status.kOptimal: "converged",
    _Status.kInfeasible: "infeasible",
    _Status.kUnbounded: "unbounded",
    _Status.kUnboundedOrInfeasible: "unbounded",
    _Status.kSolutionLimit: "stopped",  # a limit on nodes
    _Status.kInterrupt: "stopped",
    _Status.kTimeLimit: "time_limit",
}
# From these sizes a solve may be long, so it is watched for Ctrl-C.
WATCHED_NONZEROS, WATCHED_INTEGERS = 100_000, 25
OPTIONS = {"output_flag": False, "small_matrix_value": 1e-12}  # by default it drops coefficients under 1e-9

if hasattr(os, "register_at_fork"):  # a forked child would wait for ever on its parent's solver threads
    os.register_at_fork(before=lambda: highspy.Highs.resetGlobalScheduler(True))


class Highs:
    """One model, kept for warm re-solves. `model` is the highspy object, which knows no objective offset."""

    def __init__(self, instance: Instance, **options: Any) -> None:
        matrix = sparse.csc_array(instance.matrix)
        matrix.sum_duplicates()
        if not (np.isfinite(matrix.data).all() and np.isfinite(instance.cost).all()) or np.isnan(instance.rhs).any():
            raise DataError("The program has a NaN or infinite coefficient in some scenario.")
        self.model = highspy.Highs()
        self.set(**(OPTIONS | options))
        by_columns, minimise = 1, 1
        passed = self.model.passModel(
            len(instance.cost), len(instance.rhs), matrix.nnz, by_columns, minimise, 0.0,
            instance.cost, instance.lower, instance.upper, *row_bounds(instance.sense, instance.rhs),
            matrix.indptr, matrix.indices, matrix.data, instance.integer.astype(np.int32),
        )  # fmt: skip
        if passed == highspy.HighsStatus.kError:
            raise SolverError("HiGHS refused the program: some of its numbers are 1e15 times the others in their row.")
        self._integers, self._is_large = int(instance.integer.sum()), matrix.nnz > WATCHED_NONZEROS

    def set(self, **options: Any) -> None:
        for name, value in options.items():
            self.model.setOptionValue(name, value)

    def set_bounds(self, columns: Ints, lower: Floats, upper: Floats) -> None:
        self.model.changeColsBounds(len(columns), columns.astype(np.int32), lower, upper)

    def set_integer(self, columns: Ints, is_integer: bool) -> None:
        """`columns` are all that are ever integer."""
        marks = np.full(len(columns), is_integer, np.uint8)
        self.model.changeColsIntegrality(len(columns), columns.astype(np.int32), marks)
        self._integers = len(columns) * is_integer

    def suggest(self, z: Floats) -> None:
        self.model.setSolution(len(z), np.arange(len(z), dtype=np.int32), z)

    def stop_when(self, is_enough: Callable[[int, float], bool]) -> None:
        """End an integer search by its nodes so far and its relative gap, which is infinite without a solution."""

        def check(event: Any) -> None:
            if is_enough(event.data_out.mip_node_count, event.data_out.mip_gap):
                event.interrupt()

        self.model.cbMipInterrupt += check

    def run(self) -> Ending:
        for _ in range(2):
            if clock.is_limited():
                # HiGHS's clock runs on across linear solves, but starts again for an integer one.
                self.set(time_limit=clock.seconds_left() + (0 if self._integers else self.model.getRunTime()))
            self._run_watched() if self._is_large or self._integers > WATCHED_INTEGERS else self.model.run()
            status = self.model.getModelStatus()
            if status in ENDINGS:
                return ENDINGS[status]
            self.model.clearSolver()  # a warm start, or the lack of presolve or scaling, can leave it lost
            self.set(presolve="choose", simplex_scale_strategy=2)
        raise SolverError(
            f"HiGHS failed ({self.model.modelStatusToString(status)}). Look for numbers of wildly different "
            "sizes within one constraint."
        )

    def _run_watched(self) -> None:
        """In another thread, so that this one still sees Ctrl-C."""
        self.model.HandleUserInterrupt = True
        try:
            with ThreadPoolExecutor(1) as pool, progress("Solving") as step:
                running = pool.submit(self.model.run)
                try:  # an interrupted Thread.join forgets that its thread still runs, so wait on the future
                    while wait([running], 0.5).not_done:
                        step()
                except BaseException:
                    self.model.cancelSolve()
                    raise
        finally:
            self.model.HandleUserInterrupt = False

    def solve(self) -> Answer:
        ending, info = self.run(), self.model.getInfo()
        if ending in ("infeasible", "unbounded"):
            return Answer(ending)
        has_point = ending == "converged" or info.primal_solution_status == highspy.kSolutionStatusFeasible
        solution = self.model.getSolution()
        z = np.array(solution.col_value) if has_point else None
        if self._integers:
            return Answer(ending, z, bound=info.mip_dual_bound if info.mip_node_count >= 0 else -np.inf)
        if ending != "converged":
            return Answer(ending, z)
        return Answer(ending, z, np.array(solution.row_dual), info.objective_function_value)


def solve(instance: Instance, presolve: bool = True) -> Answer:
    """A linear program."""
    return Highs(instance, presolve="choose" if presolve else "off").solve()
