"""Linear and mixed-integer programs on HiGHS, which returns its errors where others raise them."""

from concurrent.futures import ThreadPoolExecutor, wait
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
    _Ended.kSolutionLimit: "local",  # a limit on nodes
    _Ended.kTimeLimit: "time_limit",
}
LONG_RUN = 100_000  # nonzeros from which a linear solve is watched for Ctrl-C
MANY_INTEGERS = 100
ACCEPTABLE = 10  # times the gap, for many integers: the last digit of a knapsack takes minutes
PATIENT_NODES, SETTLING = 200, 100
SPARE = 24
PLAIN_SEARCH = {"mip_heuristic_run_rins": False, "mip_heuristic_run_rens": False, "mip_allow_restart": False}
QUICK_SEARCH = PLAIN_SEARCH | {"mip_pscost_minreliable": 0, "mip_heuristic_run_root_reduced_cost": False}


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

    def answer(self, status: Status) -> Answer:
        info = self.model.getInfo()
        if status in ("infeasible", "unbounded") or (status != "optimal" and info.primal_solution_status != 2):
            return Answer(status)
        solution = self.model.getSolution()
        z = np.array(solution.col_value)
        if info.mip_node_count >= 0:
            return Answer(status, z, gap=max(0.0, info.objective_function_value - info.mip_dual_bound))
        return Answer(status, z, np.array(solution.row_dual), 0.0 if status == "optimal" else np.inf)


def solve(flat: Flat, seconds: float, gap: float, proves: bool = True, **options: Any) -> Answer:
    """Unless it `proves`, a search that drags on settles for a wider gap; or, with coupled rows, for its best."""
    if not flat.integer.any():
        highs = Highs(flat, **options)
        return highs.answer(highs.run(seconds))
    guess = None
    if flat.integer.sum() > MANY_INTEGERS:
        relaxed = solve(replace(flat, integer=np.zeros_like(flat.integer)), seconds, gap, **options)
        guess = _near(flat, relaxed, gap) if relaxed.status == "optimal" else None
        if guess is not None:
            if guess.gap <= ACCEPTABLE * gap * abs(flat.cost @ guess.z):
                return guess
            flat = _within_reach(flat, relaxed, guess)
    search = QUICK_SEARCH if flat.is_coupled or flat.is_minimax else {}  # their nodes are dear, and few
    highs = Highs(flat, mip_rel_gap=gap * (1 if guess is None else ACCEPTABLE), mip_abs_gap=1e-9, **search)
    if guess is not None:
        highs.model.setSolution(len(guess.z), np.arange(len(guess.z), dtype=np.int32), guess.z)
    if not proves:
        highs.model.setOptionValue("mip_max_nodes", PATIENT_NODES)
    status = highs.run(seconds)
    if status == "local" and highs.model.getInfo().mip_gap <= SETTLING * gap:
        status = "optimal"
    elif status == "local" and not (flat.is_coupled and highs.model.getInfo().primal_solution_status == 2):
        highs.model.setOptionValue("mip_max_nodes", 2**31 - 1)
        highs.model.setOptionValue("mip_rel_gap", SETTLING * gap)
        status = highs.run(max(0.0, seconds - highs.model.getRunTime()))
    answer = highs.answer(status)
    return answer if answer.z is not None or guess is None else replace(guess, status="time_limit")


def _near(flat: Flat, relaxed: Answer, gap: float) -> Answer | None:
    """Fix most integers where the relaxation has them. With few linking rows, that all but closes the gap."""
    whole: Array = np.rint(relaxed.z)
    settled = flat.integer & (np.abs(relaxed.z - whole) < 1e-7)
    if (flat.integer & ~settled).sum() > MANY_INTEGERS:
        return None
    answer = replace(relaxed, duals=None)
    if (settled != flat.integer).any():
        # Those that are cheapest to move stay free too, to take up what rounding leaves over.
        settled[np.flatnonzero(settled)[np.argsort(_cost_of_moving(flat, relaxed)[settled])[:SPARE]]] = False
        lower, upper = np.where(settled, whole, flat.lower), np.where(settled, whole, flat.upper)
        highs = Highs(replace(flat, lower=lower, upper=upper), mip_rel_gap=gap, mip_max_nodes=200, **PLAIN_SEARCH)
        highs.model.run()
        if highs.model.getInfo().primal_solution_status != 2:
            return None
        answer = highs.answer("optimal")
    return replace(answer, gap=max(0.0, flat.cost @ (answer.z - relaxed.z)))


def _reduced_costs(flat: Flat, relaxed: Answer) -> Array:
    return flat.cost - flat.matrix.T @ relaxed.duals


def _cost_of_moving(flat: Flat, relaxed: Answer) -> Array:
    """For each column, the least reduced cost among the columns that share one of its rows and no other."""
    matrix, prices = flat.matrix.tocoo(), np.abs(_reduced_costs(flat, relaxed))
    alone = (np.bincount(matrix.col, minlength=len(prices)) == 1)[matrix.col] & (prices[matrix.col] > 1e-9)
    by_row, by_column = np.full(matrix.shape[0], np.inf), np.full(len(prices), np.inf)
    np.minimum.at(by_row, matrix.row[alone], prices[matrix.col[alone]])
    np.minimum.at(by_column, matrix.col, by_row[matrix.row])
    return np.where(prices > 1e-9, prices, by_column)


def _within_reach(flat: Flat, relaxed: Answer, guess: Answer) -> Flat:
    """Reduced-cost fixing: no better solution moves a column further than the guess's gap pays for."""
    prices = _reduced_costs(flat, relaxed)
    reach = (guess.gap * (1 + 1e-6) + 1e-6) / np.maximum(np.abs(prices), 1e-7)
    lower = np.where(prices < -1e-7, np.maximum(flat.lower, relaxed.z - reach), flat.lower)
    return replace(
        flat, lower=lower, upper=np.where(prices > 1e-7, np.minimum(flat.upper, relaxed.z + reach), flat.upper)
    )
