"""Special ordered sets as binaries, so that solvers without them can take part."""

from dataclasses import replace

import numpy as np

from bpsp_opt.program.bounds import implied_bounds
from bpsp_opt.program.entries import Entries, Triplets
from bpsp_opt.program.form import AT_LEAST, AT_MOST, EQUAL, Form, Name


def with_binaries_for_sos(form: Form) -> Form:
    """One binary chooses each window of members that may be nonzero. Unbounded sets stay as they are."""
    if not form.sos:
        return form
    lower, upper = implied_bounds(form)
    terms: list[tuple[int, int, float]] = []
    senses: list[int] = []
    rhs: list[float] = []
    kept, column = [], form.shape[1]
    for sos in form.sos:
        windows = len(sos.columns) - sos.level + 1
        if not np.isfinite([lower[sos.columns], upper[sos.columns]]).all():
            kept.append(sos)
        elif windows > 1:
            for place, member in enumerate(sos.columns):
                covering = range(max(0, place - sos.level + 1), min(place + 1, windows))
                for sense, bound in ((AT_MOST, max(upper[member], 0)), (AT_LEAST, min(lower[member], 0))):
                    terms += [(len(rhs), member, 1.0), *((len(rhs), column + w, -bound) for w in covering if bound)]
                    senses.append(sense)
                    rhs.append(0.0)
            terms += [(len(rhs), column + w, 1.0) for w in range(windows)]
            senses.append(EQUAL)
            rhs.append(1.0)
            column += windows
    form = replace(form, sos=kept)
    if not terms:
        return form
    form = form.with_columns([Name("sos_window", j) for j in range(column - form.shape[1])], 0, 1, integer=True)
    names = [Name("sos_link", i) for i in range(len(rhs))]
    rows, columns, values = zip(*terms)
    added = Triplets.certain(rows, columns, values, form.features)
    return form.with_rows(names, added, senses, Entries.certain(rhs, form.features))
