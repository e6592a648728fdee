"""Queues with many agents: Erlang B, C and A. Arguments are numbers, arrays or nodes, and broadcast.

`load` is the arrival rate times the mean handling time. `within`, `patience` and waits are in the unit of
`handling`, which is 1 unless given. Without `patience`, a load of `agents` or more is unstable: everyone
waits, for ever.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special as sc

from bpsp_opt.arrays import Array, quietly
from bpsp_opt.errors import ModelError
from bpsp_opt.model import special
from bpsp_opt.model.nodes import Node, elementwise

__all__ = ["abandonment", "agents_needed", "erlang_a", "erlang_b", "erlang_c", "service_level", "waiting_time"]

LARGEST, MOST_PATIENT = 1e9, 1e6


def _checked(**arguments: Any) -> list[Array]:
    for name, value in arguments.items():
        strictly = name in ("patience", "handling")
        if np.any(wrong := ~np.isfinite(value) | (value <= 0 if strictly else value < 0)):
            raise ModelError(
                f"A queue's {name} must be finite and {'above zero' if strictly else 'not negative'}, "
                f"but it is {np.asarray(value)[wrong][0]:g}."
            )
        if name in ("agents", "load") and np.any(value > LARGEST):
            raise ModelError(f"A queue's {name} is {np.max(value):g}, past the limit of {LARGEST:g}. Check its unit.")
    if "patience" in arguments and np.any(arguments["patience"] > MOST_PATIENT * arguments["handling"]):
        raise ModelError(f"A patience of over {MOST_PATIENT:g} handling times is as good as none. Use Erlang C.")
    return list(arguments.values())


class _Formula:
    def __init__(self, function: Callable[..., Array], names: list[str]) -> None:
        self.function, self.names = function, names

    @quietly
    def __call__(self, *values: Array) -> Array:
        return np.asarray(self.function(*_checked(**dict(zip(self.names, values)))))


def _evaluated(function: Callable[..., Array], **arguments: Any) -> Any:
    """A node if any argument is one, and otherwise numbers."""
    given = {name: value for name, value in arguments.items() if name != "patience" or value is not None}
    if missing := [name for name, value in given.items() if value is None]:
        raise ModelError(f"A queue's {missing[0]} must be a number, an array or a node, not None.")
    node = elementwise(_Formula(function, list(given)), *given.values())
    return node if any(isinstance(value, Node) for value in given.values()) else node.op.value[()]  # type: ignore[attr-defined]


def _blocking(agents: Array, load: Array) -> Array:
    is_table = agents.ndim and agents.shape[-1] > 2 and load.shape[-1:] in ((), (1,)) and (np.diff(agents) == 1).all()
    if not is_table:
        log_mass = sc.xlogy(agents, load) - load - sc.gammaln(agents + 1)
        return np.exp(np.minimum(log_mass - special.log_gammaincc(agents + 1, load), 0))
    # One more agent at a time: thirty times cheaper than an incomplete gamma function per entry.
    columns, load = [_blocking(agents[..., :1], load)[..., 0]], load[..., 0] if load.ndim else load
    for count in np.moveaxis(agents, -1, 0)[1:]:
        lost = load * columns[-1]
        columns.append(lost / (count + lost))
    return np.stack(columns, axis=-1)


def _log_queue_mass(agents: Array, load: Array, patience: Array) -> Array:
    """The log of P(all agents are busy) / P(all are busy and nobody waits)."""
    x, y = agents * patience, np.maximum(load * patience, 1e-300)
    direct = np.where(x > 0, sc.gammaln(x + 1) - x * np.log(y) + special.log_gammainc(np.maximum(x, 1e-300), y), 0) + y
    cancels = (x > 1e4) & (y < x - 8 * np.sqrt(x))
    return np.where(cancels, -np.log1p(special.lower_gamma_fraction(x, y) / x), direct) if cancels.any() else direct


def _delay(agents: Array, load: Array, handling: Array = 1.0, patience: Array = None) -> Array:
    blocking = _blocking(agents, load)
    if patience is None:
        return np.where(load < agents, agents * blocking / (agents - load + load * blocking), 1.0)
    return sc.expit(sc.logit(np.minimum(blocking, 1)) + _log_queue_mass(agents, load, patience / handling))


def _abandoning(agents: Array, load: Array, handling: Array, patience: Array = None) -> Array:
    if patience is None:
        return 0.0 * agents * load
    served = -np.expm1(-_log_queue_mass(agents, load, patience / handling)) * agents / np.maximum(load, 1e-300)
    return _delay(agents, load, handling, patience) * np.clip(1 - served, 0, 1)


def _in_time(agents: Array, load: Array, within: Array, handling: Array, patience: Array = None) -> Array:
    if patience is None:
        return 1 - _delay(agents, load) * np.exp(-np.maximum(agents - load, 0) * within / handling)
    x, y = (np.maximum(rate * patience / handling, 1e-300) for rate in (agents, load))
    still = special.log_gammainc(x, np.maximum(y * np.exp(-within / patience), 1e-300)) - special.log_gammainc(x, y)
    return 1 - _delay(agents, load, handling, patience) * np.exp(still)


def _mean_wait(agents: Array, load: Array, handling: Array, patience: Array = None) -> Array:
    if patience is None:
        return np.where(load < agents, _delay(agents, load) * handling / (agents - load), np.inf)
    return _abandoning(agents, load, handling, patience) * patience


def _least_agents(load: Array, service: Array, within: Array, handling: Array) -> Array:
    if np.any(service >= 1):
        raise ModelError("A service level must be below 1: no number of agents answers every call in time.")
    load, service, within, handling = np.broadcast_arrays(load, service, within, handling)
    agents = np.floor(load)
    blocking, short = _blocking(agents, load), load > 0
    while short.any():
        agents = agents + short
        blocking = np.where(short, load * blocking / (agents + load * blocking), blocking)
        late = agents * blocking / (agents - load + load * blocking) * np.exp((load - agents) * within / handling)
        short = short & (1 - late < service)
    return agents


def erlang_b(agents: Any, load: Any) -> Any:
    """Find the probability that a call is lost, where nobody can wait.

    Parameters
    ----------
    agents : array or Node
        The number of agents, up to 10^9.
    load : array or Node
        The arrival rate times the mean handling time, up to 10^9.

    Returns
    -------
    float, array or Node
        The arguments broadcast, and the result is a node if any of them is.

    Examples
    --------
    >>> print(bp.queues.erlang_b(agents=12, load=10).round(2))
    0.12
    """
    return _evaluated(_blocking, agents=agents, load=load)


def erlang_c(agents: Any, load: Any) -> Any:
    """Find the probability that a call waits, where nobody gives up. It is 1 for a load of `agents` or more.

    Parameters
    ----------
    agents : array or Node
        The number of agents, up to 10^9.
    load : array or Node
        The arrival rate times the mean handling time, up to 10^9.

    Returns
    -------
    float, array or Node
        The arguments broadcast, and the result is a node if any of them is.

    Examples
    --------
    >>> print(bp.queues.erlang_c(agents=12, load=10).round(2))
    0.45
    """
    return _evaluated(_delay, agents=agents, load=load)


def erlang_a(agents: Any, load: Any, patience: Any, handling: Any = 1.0) -> Any:
    """Find the probability that a call waits, where callers give up.

    Parameters
    ----------
    agents : array or Node
        The number of agents, up to 10^9.
    load : array or Node
        The arrival rate times the mean handling time, up to 10^9.
    patience : array or Node
        The mean of the exponential time after which a caller gives up, in the unit of `handling`. It may be up to
        10^6 handling times.
    handling : array or Node
        The mean handling time.

    Returns
    -------
    float, array or Node
        The arguments broadcast, and the result is a node if any of them is.

    Examples
    --------
    >>> print(bp.queues.erlang_a(agents=12, load=10, patience=180, handling=180).round(2))
    0.3
    """
    return _evaluated(_delay, agents=agents, load=load, handling=handling, patience=patience)


def abandonment(agents: Any, load: Any, patience: Any, handling: Any = 1.0) -> Any:
    """Find the probability that a caller gives up.

    Parameters
    ----------
    agents : array or Node
        The number of agents, up to 10^9.
    load : array or Node
        The arrival rate times the mean handling time, up to 10^9.
    patience : array or Node
        The mean of the exponential time after which a caller gives up, in the unit of `handling`. It may be up to
        10^6 handling times.
    handling : array or Node
        The mean handling time.

    Returns
    -------
    float, array or Node
        The arguments broadcast, and the result is a node if any of them is.

    Examples
    --------
    >>> print(bp.queues.abandonment(agents=12, load=10, patience=180, handling=180).round(2))
    0.05
    """
    return _evaluated(_abandoning, agents=agents, load=load, handling=handling, patience=patience)


def service_level(agents: Any, load: Any, within: Any, handling: Any = 1.0, patience: Any = None) -> Any:
    """Find the probability that an agent is free for a call within some time.

    Parameters
    ----------
    agents : array or Node
        The number of agents, up to 10^9.
    load : array or Node
        The arrival rate times the mean handling time, up to 10^9.
    within : array or Node
        The longest wait that counts as good service, in the unit of `handling`.
    handling : array or Node
        The mean handling time.
    patience : array or Node, optional
        The mean of the exponential time after which a caller gives up, in the unit of `handling`. It may be up to
        10^6 handling times. By default nobody gives up.

    Returns
    -------
    float, array or Node
        The arguments broadcast, and the result is a node if any of them is.

    Examples
    --------
    >>> print(bp.queues.service_level(agents=12, load=10, within=20, handling=180).round(2))
    0.64
    """
    return _evaluated(_in_time, agents=agents, load=load, within=within, handling=handling, patience=patience)


def waiting_time(agents: Any, load: Any, handling: Any = 1.0, patience: Any = None) -> Any:
    """Find the mean time in the queue over all calls, in the unit of `handling`.

    If nobody gives up, it is infinite for a load of `agents` or more.

    Parameters
    ----------
    agents : array or Node
        The number of agents, up to 10^9.
    load : array or Node
        The arrival rate times the mean handling time, up to 10^9.
    handling : array or Node
        The mean handling time.
    patience : array or Node, optional
        The mean of the exponential time after which a caller gives up, in the unit of `handling`. It may be up to
        10^6 handling times. By default nobody gives up.

    Returns
    -------
    float, array or Node
        The arguments broadcast, and the result is a node if any of them is.

    Examples
    --------
    >>> print(bp.queues.waiting_time(agents=12, load=10, handling=180).round(2))
    40.44
    """
    return _evaluated(_mean_wait, agents=agents, load=load, handling=handling, patience=patience)


def agents_needed(load: Any, service: Any, within: Any, handling: Any = 1.0) -> Any:
    """Find the fewest agents whose Erlang C service level is at least `service`.

    Parameters
    ----------
    load : array or Node
        The arrival rate times the mean handling time, up to 10^9.
    service : array or Node
        The share of calls to be answered in time, below 1.
    within : array or Node
        The longest wait that counts as good service, in the unit of `handling`.
    handling : array or Node
        The mean handling time.

    Returns
    -------
    float, array or Node
        The arguments broadcast, and the result is a node if any of them is.

    Examples
    --------
    >>> print(bp.queues.agents_needed(load=10, service=0.8, within=20, handling=180))
    14.0
    """
    return _evaluated(_least_agents, load=load, service=service, within=within, handling=handling)
