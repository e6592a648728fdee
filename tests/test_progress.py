import io
import sys

import pytest

import bpsp_opt as bp
from bpsp_opt import progress
from tests import cases


@pytest.mark.parametrize(("is_terminal", "delay", "shown"), [(True, 0, True), (False, 0, False), (True, 1e9, False)])
def test_a_bar_shows_only_for_slow_work_on_a_terminal(is_terminal, delay, shown, monkeypatch):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    bp.fit(cases.exponential_demand())
    assert ("Fitting" in stream.getvalue()) == shown
