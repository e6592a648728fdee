"""Events that must hold in some scenarios only. Each gets one more feature, which is 1 where it is excused."""

from copy import copy
from dataclasses import replace

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Mask
from bpsp_opt.program.entries import Entries
from bpsp_opt.program.form import Form
from bpsp_opt.program.instance import resized
from bpsp_opt.program.samples import Sample
from bpsp_opt.reformulate.magnitudes import Typical
from bpsp_opt.reformulate.relaxed import Event, Relaxed

EXCUSE = 1e6  # times a row's size is taken off its right side


def with_excuses(relaxed: Relaxed, events: list[Event]) -> Form:
    """The whole form, with those events' features after its own."""
    form, width = relaxed.form, relaxed.form.features + len(events)

    def widened(entries: Entries) -> Entries:
        return Entries(entries.base, resized(entries.slopes, len(entries), width))

    rows = np.concatenate([event.rows for event in events])
    features = np.repeat(np.arange(form.features, width), [len(event.rows) for event in events])
    excuses = sparse.csr_array((EXCUSE * relaxed.row_sizes[rows], (rows, features)), (form.shape[0], width))
    return replace(
        form,
        cost=widened(form.cost),
        offset=widened(form.offset),
        quadratic=replace(form.quadratic, value=widened(form.quadratic.value)),
        matrix=replace(form.matrix, value=widened(form.matrix.value)),
        rhs=Entries(form.rhs.base, widened(form.rhs).slopes - excuses),
    )


def with_holds(sample: Sample, is_held: Mask) -> Sample:
    """With the features of events that hold where `is_held` says, which is events x scenarios."""
    return Sample(np.vstack([sample.features, ~is_held]))


def committed_to(relaxed: Relaxed, events: list[Event]) -> Relaxed:
    """With those events as plain rows that can be excused, and with no other event."""
    committed = copy(relaxed)
    committed.form, committed.events = with_excuses(relaxed, events), []
    committed.kept = np.concatenate([relaxed.kept, *(event.rows for event in events)])
    committed.base = committed.form.part(committed.kept, np.arange(relaxed.form.shape[1]))
    return committed


def typically_unexcused(typical: Typical, events: int) -> Typical:
    """So that an excuse has no say in the units."""
    return Typical(np.pad(typical.scenario, ((0, events), (0, 0))), np.pad(typical.sizes, (0, events)))
