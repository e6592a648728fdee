"""Linear and mixed-integer programs on HiGHS, which returns its errors where others raise them."""

import threading
from dataclasses import replace
from typing import Any

import highspy
import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Array
from bpsp_opt.errors import DataError, SolverError
from bpsp_opt.program.flat import Answer, Flat, Status
from bpsp_opt.progress import progress

_Ended = highspy.HighsModelStatus
STATUS: dict[Any, Status] = {
    _Ended.kOptimal: "optimal",
    _Ended.kInfeasible: "infeasible",
    _Ended.kUnbounded: "unbounded",
    _Ended.kUnboundedOrInfeasible: "unbounded",
    _Ended.kTimeLimit: "time_limit",
}
LONG_RUN = 100_000  # nonzeros from which a linear solve is watched for Ctrl-C
MANY_INTEGERS = 100


class Highs:
    """One model, kept for warm re-solves. `model` is the highspy object."""

    def __init__(self, flat: Flat, **options: Any) -> None:
        matrix, (low, high) = sparse.csc_array(flat.matrix), flat.row_bounds
        matrix.sum_duplicates()
        if not all(np.isfinite(x).all() for x in (matrix.data, flat.cost)) or np.isnan(flat.rhs).any():
            raise DataError("The program has a NaN or infinite coefficient in some scenario.")
        self.model = highspy.Highs()
        for name, value in {"output_flag": False, **options}.items():
            self.model.setOptionValue(name, value)
        passed = self.model.passModel(
            *matrix.shape[::-1], matrix.nnz, 1, 1, 0.0, flat.cost, flat.lower, flat.upper, low, high,
            matrix.indptr, matrix.indices, matrix.data, flat.integer.astype(np.int32),
        )  # fmt: skip
        if passed == highspy.HighsStatus.kError:
            raise SolverError("HiGHS refused the program: a coefficient or a bound is 1e15 or more. Rescale it.")
        self._is_long = matrix.nnz > LONG_RUN or flat.integer.sum() > MANY_INTEGERS / 4

    def run(self, seconds: float = np.inf) -> Status:
        if np.isfinite(seconds):  # HiGHS's clock runs on across solves
            self.model.setOptionValue("time_limit", self.model.getRunTime() + seconds)
        for _ in range(2):
            self._run_watched() if self._is_long else self.model.run()
            if (status := STATUS.get(self.model.getModelStatus())) is not None:
                return status
            ended = self.model.modelStatusToString(self.model.getModelStatus())
            self.model.clearSolver()  # a warm start can leave it lost
        raise SolverError(f"HiGHS failed ({ended}). Look for numbers of wildly different sizes in the program.")

    def _run_watched(self) -> None:
        """In another thread, so that this one still sees Ctrl-C."""
        self.model.HandleUserInterrupt = True
        worker = threading.Thread(target=self.model.run, daemon=True)
        worker.start()
        try:
            with progress("Solving") as step:
                while worker.join(0.5) or worker.is_alive():
                    step()
        except BaseException:
            self.model.cancelSolve()
            worker.join()
            raise
        finally:
            self.model.HandleUserInterrupt = False

    def answer(self, status: Status) -> Answer:
        info = self.model.getInfo()
        if status in ("infeasible", "unbounded") or (status == "time_limit" and info.primal_solution_status != 2):
            return Answer(status)
        solution = self.model.getSolution()
        z = np.array(solution.col_value)
        if info.mip_node_count >= 0:
            return Answer(status, z, gap=max(0.0, info.objective_function_value - info.mip_dual_bound))
        return Answer(status, z, np.array(solution.row_dual), 0.0 if status == "optimal" else np.inf)


def solve(flat: Flat, seconds: float, gap: float, **options: Any) -> Answer:
    guess = _near_relaxation(flat, seconds, gap, options) if flat.integer.sum() > MANY_INTEGERS else None
    if guess is not None and guess.gap <= gap * abs(flat.cost @ guess.z):
        return guess
    if flat.integer.any():
        options = {"mip_rel_gap": gap, "mip_abs_gap": 1e-9}
    highs = Highs(flat, **options)
    if guess is not None:
        highs.model.setSolution(len(guess.z), np.arange(len(guess.z), dtype=np.int32), guess.z)
    return highs.answer(highs.run(seconds))


def _near_relaxation(flat: Flat, seconds: float, gap: float, options: dict[str, Any]) -> Answer | None:
    """Fix most integers where the relaxation has them. With few linking rows, that all but closes the gap."""
    relaxed = solve(replace(flat, integer=np.zeros_like(flat.integer)), seconds, gap, **options)
    if relaxed.status != "optimal":
        return None
    whole: Array = np.rint(relaxed.z)
    settled = flat.integer & (np.abs(relaxed.z - whole) < 1e-7)
    if (flat.integer & ~settled).sum() > MANY_INTEGERS:
        return None
    answer = replace(relaxed, duals=None)
    if (settled != flat.integer).any():
        lower, upper = np.where(settled, whole, flat.lower), np.where(settled, whole, flat.upper)
        highs = Highs(replace(flat, lower=lower, upper=upper), mip_rel_gap=gap, mip_max_nodes=200)
        highs.model.run()
        if highs.model.getInfo().primal_solution_status != 2:
            return None
        answer = highs.answer("optimal")
    return replace(answer, gap=max(0.0, flat.cost @ (answer.z - relaxed.z)))
