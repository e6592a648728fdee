"""What-ifs, as edits of the model's graph: all that read the assigned name now read its new value."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any

from bpsp_opt.arrays import Floats
from bpsp_opt.model.graph import Op, in_order, substituted
from bpsp_opt.model.model import Model
from bpsp_opt.model.nodes import Node
from bpsp_opt.model.simulate import is_latent
from bpsp_opt.scenarios import Scenarios


class Assignment(Op):
    """The value that `Scenarios.assign` gives to `name`. Its arguments are the names that `change` reads."""

    def __init__(self, name: str, change: Any, seen: dict[str, Node], reads: list[str], result: Floats) -> None:
        super().__init__(result.shape[1:], *(seen[read].op for read in reads))
        self.name, self.change, self.seen, self.reads = name, change, seen, reads

    def with_args(self, args: list[Op]) -> Op:
        twin = copy(self)
        twin.args = tuple(args)
        twin.is_outcome = any(arg.is_outcome for arg in args)
        twin.seen = self.seen | {read: Node(arg, self.seen[read].labels) for read, arg in zip(self.reads, args)}
        return twin


class _Watched(Scenarios):
    """Notes the names that a function reads."""

    def __init__(self, scenarios: Scenarios) -> None:
        vars(self).update(vars(scenarios))
        self.reads: dict[str, None] = {}

    def __getitem__(self, name: str) -> Floats:
        values = super().__getitem__(name)
        self.reads[name] = None
        return values


@dataclass(frozen=True)
class WhatIfs:
    """Each name's node after the changes so far."""

    named: dict[str, Node]

    def changed_names(self, model: Model) -> frozenset[str]:
        original = {name: node.op for name, node in model.named.items()}
        return frozenset(name for name, node in self.named.items() if node.op is not original.get(name))

    def assign(self, name: str, change: Any | Callable[[Scenarios], Any], example: Scenarios) -> WhatIfs:
        """With one more change. `example` holds a few scenarios of every name, on which it is tried."""
        watched = _Watched(example)
        if not callable(change):
            change = copy(change)  # the user may go on to edit their array
        result = example.assign(**{name: change(watched) if callable(change) else change})
        seen = self.named if callable(change) or name not in self.named else {name: self.named[name]}
        new = Assignment(name, change, seen, list(watched.reads), result[name])
        named = dict(self.named)
        if name in named:
            # An earlier what-if from which this one is computed cannot also follow it.
            sources = {op for op in in_order([new]) if isinstance(op, Assignment)}
            ops = substituted(
                [node.op for node in named.values()],
                {named[name].op: new},
                stays=lambda op: is_latent(op) or op in sources,
            )
            named = {key: Node(op, node.labels) for (key, node), op in zip(named.items(), ops)}
        return WhatIfs(named | {name: Node(new, result.labels[name])})
