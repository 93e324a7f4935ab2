"""How an environment gets to another process, with the user's code as it is in memory."""

import contextlib
import dataclasses
import pickle
import sys
import threading
import uuid
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from evojax_lab.problems.envs.gymnasium import modules, settings

_THIS_PROCESS = uuid.uuid4()
_packing = threading.Lock()  # cloudpickle has one list of the modules that it sends whole.


@dataclasses.dataclass(frozen=True)
class Parcel:
    """A pickled simulator, with what it needs around it. Parcels are equal only to their copies."""

    simulator: bytes = dataclasses.field(compare=False)
    specs: list[bytes] = dataclasses.field(compare=False)  # of ids that it may make in turn
    values: settings.Settings = dataclasses.field(compare=False)
    sender: uuid.UUID = _THIS_PROCESS
    token: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)

    @classmethod
    def of(cls, simulator: Any, classes: list[type], functions: list[Any]) -> "Parcel":
        """Pack a simulator that is made of the environment's `classes` and a user's `functions`."""
        code = [*functions, *(base for kind in classes for base in kind.__mro__)]
        homes = {getattr(x, "__module__", "") for x in code}
        own = modules.own()
        whole = [x for x in own if x.__name__ in homes or not x.__package__]
        importable = [x for x in {*own, *modules.defining(classes)} if x.__name__ != "__main__"]
        with _packing:
            pickled = _with_modules_that_pickle(simulator, whole)
            specs = _registered(except_for={spec.id for spec in simulator.specs})
            return cls(pickled, specs, settings.captured(importable))

    def open(self) -> Any:
        """Return the simulator. In the process that packed it, nothing else is touched."""
        if self.sender == _THIS_PROCESS:
            return pickle.loads(self.simulator)
        settings.adopt(self.values)
        specs = []
        for pickled in self.specs:
            with contextlib.suppress(Exception):  # A cluster may lack the package of an unused id.
                specs.append(pickle.loads(pickled))
        simulator = pickle.loads(self.simulator)
        # Unpickling imports packages, which register their ids. The user's registrations go last.
        gymnasium.registry.update({spec.id: spec for spec in [*specs, *simulator.specs]})
        return simulator


def with_class(spec: EnvSpec) -> EnvSpec:
    """Return a registration with its class in place of the class's name, if that is imported."""
    name = spec.entry_point
    if not isinstance(name, str) or name.partition(":")[0] not in sys.modules:
        return spec
    return dataclasses.replace(spec, entry_point=load_env_creator(name))


def _registered(except_for: set[str]) -> list[bytes]:
    specs = []
    for spec in list(gymnasium.registry.values()):
        if spec.id in except_for:
            continue
        # Gymnasium's own stay names, so that a worker imports only the simulators that it uses.
        is_stock = str(spec.entry_point).startswith("gymnasium.")
        with contextlib.suppress(Exception):  # If the id is used, the worker will not find it.
            specs.append(cloudpickle.dumps(spec if is_stock else with_class(spec)))
    return specs


def _with_modules_that_pickle(simulator: Any, wanted: list[ModuleType]) -> bytes:
    """Pickle a simulator with the code of these modules, which a cluster may not have on disk.

    A module with a global that cannot be pickled is left for the worker to import.
    """
    with contextlib.suppress(Exception):
        return _with_modules(simulator, wanted)
    pickled = _with_modules(simulator, [])  # If this fails too, no module is to blame.
    whole: list[ModuleType] = []
    for module in wanted:
        with contextlib.suppress(Exception):
            pickled = _with_modules(simulator, [*whole, module])
            whole.append(module)
    return pickled


def _with_modules(simulator: Any, whole: Iterable[ModuleType]) -> bytes:
    with contextlib.ExitStack() as stack:
        for module in whole:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(simulator)
