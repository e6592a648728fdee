"""One clone of the user's model per scenario, as mpi-sppy asks for them."""

from typing import Any

import pyomo.environ as pyo

from bpsp_opt.arrays import Floats
from bpsp_opt.errors import DataError, SolverError
from bpsp_opt.program.builders.reading import BuiltReading
from bpsp_opt.scenarios import Scenarios


class ScenarioCreator:
    def __init__(self, model: Any, reading: Any, scenarios: Scenarios) -> None:
        self.names = [f"scenario{i}" for i in range(len(scenarios))]
        self._numbers = {name: i for i, name in enumerate(self.names)}
        self._weights, self._features = scenarios.weights, reading.inputs.features(scenarios)
        self._rebuilt = reading.rebuilt if isinstance(reading, BuiltReading) else None
        if self._rebuilt is None:
            self._model = model.clone()
            self._uncertain = [pyo.ComponentUID(entry) for entry in reading.entries]
        else:
            reading = reading.first
        self._decided = [pyo.ComponentUID(var) for var in reading.columns[: reading.form.decisions]]

    def _model_of(self, features: Floats) -> Any:
        if self._rebuilt is not None:
            return self._rebuilt(features)[0].clone()  # a builder may return the same object each time
        model = self._model.clone()
        for entry, value in zip(self._uncertain, features.tolist()):
            entry.find_component_on(model).set_value(value)
        return model

    def __call__(self, name: str, **_: Any) -> Any:
        try:
            from mpisppy.utils.sputils import attach_root_node
        except ImportError:
            raise SolverError("mpi-sppy is not installed. Run: pip install mpi-sppy") from None
        except RuntimeError as error:
            raise SolverError("mpi-sppy cannot load MPI. Install an MPI library, or uninstall mpi4py.") from error
        if name not in self._numbers:
            raise DataError(f"There is no scenario {name!r}. Pass the creator's `.names` to mpi-sppy.")
        number = self._numbers[name]
        model = self._model_of(self._features[:, number])
        # mpi-sppy optimises each clone's whole objective; it only reports the first-stage cost given here.
        attach_root_node(model, 0.0, [var.find_component_on(model) for var in self._decided])
        model._mpisppy_probability = float(self._weights[number])
        return model
