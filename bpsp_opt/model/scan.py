"""`scan`: from a user's step function to a recursion in the graph."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from bpsp_opt.errors import Error, ModelError
from bpsp_opt.model.graph import Constant, Elementwise, Op, Slot, folded, in_order, is_assignable, substituted
from bpsp_opt.model.nodes import Node, aligned, as_node, in_label_order
from bpsp_opt.model.recursion import Recursion, Step

in_a_step: ContextVar[bool] = ContextVar("in_a_step", default=False)
MAX_WIDENINGS = 4  # a start broadcasts to the state's shape within a few steps, or never


def scan(step: Callable[..., Any], start: Any, *inputs: Any) -> Any:
    """Make one node of a recursion along axis 0 of the inputs. It serves likelihoods and predictions.

    Parameters
    ----------
    step : callable
        `step(state, *rows)` gives the next state from the last, and one row of each input. It is called on
        nodes to build the graph, not once per row. It may use any node of the model.
    start : number, array or Node, or a tuple of them
        The state before the first row. It is broadcast to the shape that `step` returns.
    *inputs : arrays, pandas objects or nodes
        All are as long on axis 0. Noise for each row goes here. To step over a gap, write
        `np.where(np.isnan(row), state, ...)`.

    Returns
    -------
    Node, or a tuple of them if `start` is a tuple
        The state after each row, stacked on axis 0. `start` is not among them.

    Examples
    --------
    >>> model = bp.Model()
    >>> shocks = model.predict("shocks", bp.Normal(0, 1), size=3)
    >>> path = model.derive("path", bp.scan(lambda level, shock: 0.5 * level + shock, 40, shocks))
    >>> bp.fit(model).scenarios(100)["path"].mean(axis=0).round()
    array([20., 10.,  5.])
    """
    if not callable(step) or not inputs:
        raise ModelError("bp.scan takes a function, a start and at least one input: bp.scan(step, start, rows).")
    tables = _tables(inputs)
    is_tuple = isinstance(start, tuple)
    starts = [as_node(part, "The start of bp.scan") for part in (start if is_tuple else [start])]
    if not starts:
        raise ModelError("The start of bp.scan is an empty tuple. Give it one entry for each part of the state.")
    has_gaps = any(given.op.has_gaps for given in (*tables, *starts))
    rows = [Node(Slot(table.shape[1:], has_gaps), table.labels[1:]) for table in tables]
    for _ in range(MAX_WIDENINGS):
        states = [Node(Slot(part.shape, has_gaps), part.labels) for part in starts]
        results = _called(step, tuple(states) if is_tuple else states[0], rows)
        pairs = [_matched(first, later) for first, later in zip(starts, results)]
        starts, results = [first for first, _ in pairs], [later for _, later in pairs]
        if all(_is_alike(state, first) for state, first in zip(states, starts)):
            break
    else:
        raise ModelError("The step of bp.scan returns a larger state each time. It must keep the state's shape.")

    recursion = _recursion(states, starts, {row.op: table for row, table in zip(rows, tables)}, results)
    time = next((table.labels[0] for table in tables if table.labels[0] is not None), None)
    flat, stacked = Node(folded(recursion)), []
    for state, end in zip(states, recursion.step.ends):
        positions = np.arange(end - state.size, end).reshape(state.shape)
        stacked.append(Node(flat[:, positions].op, (time, *state.labels)))
    return tuple(stacked) if is_tuple else stacked[0]


def _tables(inputs: tuple[Any, ...]) -> list[Node]:
    tables = [as_node(table, "An input of bp.scan") for table in inputs]
    lengths = {table.shape[:1] for table in tables}
    if len(lengths) > 1 or lengths & {(), (0,)}:
        shapes = " and ".join(str(table.shape) for table in tables)
        raise ModelError(f"The inputs of bp.scan have the shapes {shapes}. Give each the same rows, on axis 0.")
    time = next((table.labels[0] for table in tables if table.labels[0] is not None), None)
    return [in_label_order(table, (time, *[None] * (table.ndim - 1))) for table in tables]


def _called(step: Callable[..., Any], state: Any, rows: list[Node]) -> list[Node]:
    token = in_a_step.set(True)
    try:
        result = step(state, *rows)
    except Error:
        raise
    except Exception as error:
        raise ModelError(f"The step of bp.scan failed on a state and {len(rows)} rows: {error!r}") from error
    finally:
        in_a_step.reset(token)
    wanted = len(state) if isinstance(state, tuple) else None
    if (len(result) if isinstance(result, tuple) or (wanted and isinstance(result, list)) else None) != wanted:
        kind = f"a tuple of {wanted}" if wanted else "one value, not a tuple"
        raise ModelError(f"The step of bp.scan must return the next state in the form of its start: {kind}.")
    if result is None:
        raise ModelError("The step of bp.scan returned None. Return the next state.")
    return [as_node(part, "The result of bp.scan's step") for part in (result if wanted else [result])]


def _matched(first: Node, later: Node) -> tuple[Node, Node]:
    """One part of the start and of the next state, at their common shape and labels."""
    nodes, shape, labels = aligned([first, later])
    wide: list[Any] = [x if x.shape == shape else np.broadcast_to(x, shape) for x in nodes]  # type: ignore[call-overload]
    return Node(wide[0].op, labels), Node(wide[1].op, labels)


def _is_alike(first: Node, second: Node) -> bool:
    return first.shape == second.shape and all(a is b for a, b in zip(first.labels, second.labels))


def _recursion(states: list[Node], starts: list[Node], tables: dict[Op, Node], results: list[Node]) -> Recursion:
    """Only what depends on the state stays in the loop: elementwise work on rows is done for all rows at once."""
    times = len(next(iter(tables.values())))
    whole = {row: table.op for row, table in tables.items()}
    looped: set[Op] = {state.op for state in states}
    order = in_order(result.op for result in results)
    for op in order:
        reads_rows = any(arg in whole for arg in op.args)
        if not looped.isdisjoint(op.args) or (reads_rows and not isinstance(op, Elementwise)):
            looped.add(op)
        elif reads_rows and isinstance(op, Elementwise):
            args = [_with_axes(whole[arg], len(op.shape)) if arg in whole else arg for arg in op.args]
            whole[op] = folded(Elementwise(op.function, *args))

    ends = [result.op for result in results]
    used = dict.fromkeys([*(arg for op in order if op in looped for arg in op.args), *ends])
    rows: dict[Op, Op] = {op: Slot(op.shape) for op in used if op in whole}
    if not rows:  # the loop still counts them
        rows = {row: row for row in list(tables)[:1]}
    outside = [op for op in used if op not in looped and op not in whole]
    fixed: dict[Op, Op] = {op: Slot(op.shape) for op in outside if is_assignable(op) or op in ends}
    step = Step(
        [state.op for state in states],
        list(rows.values()),
        list(fixed.values()),
        substituted(ends, rows | fixed, stays=lambda op: isinstance(op, Constant)),
    )
    return Recursion(step, times, *(start.op for start in starts), *(whole[op] for op in rows), *fixed)


def _with_axes(table: Op, ndim: int) -> Op:
    """With new axes after time, so that a row has `ndim` of them."""
    missing = ndim + 1 - len(table.shape)
    return Node(table).reshape(table.shape[0], *[1] * missing, *table.shape[1:]).op if missing else table
