"""A program as *products*: parts with their own decisions and recourse, which meet only in some shared rows."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bpsp_opt.arrays import Ints, largest_by
from bpsp_opt.program.entries import Entries
from bpsp_opt.recourse.program import Program
from bpsp_opt.reformulate.units import Units


@dataclass(frozen=True)
class Products:
    """The product of each row and column of the form, or -1 for those that belong to none."""

    program: Program
    of_row: Ints
    of_column: Ints

    @classmethod
    def of(cls, program: Program) -> Products:
        """Blocks that see one decision are one product. It takes in the rows that touch no other, and their columns."""
        form, (m, n) = program.form, program.form.shape
        row, column, is_shared = form.matrix.row, form.matrix.column, program.structure.row_block < 0
        edges = sparse.coo_array(
            (np.ones(len(row))[~is_shared[row]], (row[~is_shared[row]], m + column[~is_shared[row]])), (m + n, m + n)
        )
        component = connected_components(edges, directed=False)[1]
        has_block = np.bincount(component, np.append(~is_shared, program.structure.column_block >= 0)) > 0
        label = np.where(has_block, np.cumsum(has_block) - 1.0, np.nan)[component]
        of_column = label[m:]
        while True:
            highest, lowest = (sign * largest_by(row, sign * of_column[column], m) for sign in (1, -1))
            of_row = np.where(is_shared, np.where(highest == lowest, highest, np.nan), label[:m])
            if not (is_new := np.isnan(of_column[column]) & ~np.isnan(of_row[row])).any():
                return cls(program, *(np.nan_to_num(own, nan=-1).astype(int) for own in (of_row, of_column)))
            of_column[column[is_new]] = of_row[row[is_new]]

    def __len__(self) -> int:
        return int(self.of_column.max(initial=-1)) + 1

    @property
    def integers(self) -> Ints:
        """How many each product has."""
        return np.bincount(self.of_column[self.program.form.integer] + 1, minlength=len(self) + 1)[1:]

    def program_of(self, product: int) -> Program:
        """In the same units, and without the objective's constant."""
        whole = self.program
        rows, columns = np.flatnonzero(self.of_row == product), np.flatnonzero(self.of_column == product)
        decisions, nothing = int((columns < whole.form.decisions).sum()), Entries.certain([0.0], whole.form.features)
        original, form = (
            replace(own.part(rows, columns, decisions), offset=nothing) for own in (whole.original, whole.form)
        )
        units = Units(whole.units.rows[rows], whole.units.columns[columns])
        return Program(original, whole.typical, whole.backend, (form, units))
