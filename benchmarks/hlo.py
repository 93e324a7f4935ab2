"""Count the kernel launches and host reads in the text of a compiled program.

A GPU's host launches each fusion, library call, copy and sort. It has to wait for the device and
read a value to choose a conditional's branch, and at each test of a loop of unknown length.
"""

import re
from typing import NamedTuple

# These only name memory, or the instructions inside them are counted.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
FREE |= {"opt-barrier", "add-dependency", "async-done", "fusion-done", "copy-done", "call-done"}
FREE |= {"while", "conditional", "call"}


class Instruction(NamedTuple):
    opcode: str
    text: str

    def called(self, *roles):
        """Return the names of the computations in attributes such as `body`."""
        found = re.findall(rf"\b(?:{'|'.join(roles)})=(\{{.*?\}}|[^,\s]+)", self.text)
        return re.findall(r"[\w.\-]+", " ".join(found))

    @property
    def trips(self):
        known = re.search(r'known_trip_count":\{"n":"(\d+)', self.text)
        return known and int(known[1])


class Counts(NamedTuple):
    """What one run of a computation takes. Of that, `in_steps` launches play its episodes."""

    launches: int = 0
    reads: int = 0
    kernels: int = 0  # launches of a Mosaic kernel
    steps: int = 0
    in_steps: int = 0
    guesses: int = 0  # loops counted as one trip, and conditionals by their cheapest branch

    def __add__(self, other):
        return Counts(*(a + b for a, b in zip(self, other, strict=True)))

    def __mul__(self, times):
        return Counts(*(times * x for x in self))


READ = Counts(reads=1)


class Program:
    """The text of a compiled program, whose episodes all last `length` steps, if it has any."""

    def __init__(self, text, length=None):
        self.length, self.computations = length, {}
        pattern = r"^(ENTRY )?%?([\w.\-]+) \([^\n]*\{\n(.*?)^\}"
        for is_entry, name, body in re.findall(pattern, text, re.DOTALL | re.MULTILINE):
            # The opcode is the first word before a bracket that is not part of the type.
            lines = re.findall(r"^ +(?:ROOT )?\S+ = .*? ([a-z][a-z\-]*)\((.*)", body, re.MULTILINE)
            self.computations[name] = [Instruction(*line) for line in lines]
            if is_entry:
                self.entry = name

    def loops(self, name):
        """Return a computation's own loops, but none in a loop or a branch."""
        own = self.computations[name]
        calls = [x.called("to_apply")[0] for x in own if x.opcode == "call"]
        return [x for x in own if x.opcode == "while"] + [y for x in calls for y in self.loops(x)]

    def generation(self, depth):
        """Count one trip of the loop over generations, which is the costliest at that depth."""
        loops = self.loops(self.entry)
        for _ in range(depth - 1):
            loops = [x for loop in loops for x in self.loops(*loop.called("body"))]
        return max(self.count(*x.called("body")) + self._test(x) for x in loops)

    def count(self, name):
        return sum(map(self._instruction, self.computations[name]), Counts())

    def _instruction(self, x):
        if x.opcode == "while":
            return self._loop(x)
        if x.opcode == "conditional":
            branches = x.called("branch_computations", "true_computation", "false_computation")
            counts = list(map(self.count, branches))
            if self.length is not None:  # An episode's counts are to be upper bounds.
                return READ + max(counts)
            return READ + min(counts) + Counts(guesses=1)
        if x.opcode == "call":
            return self.count(*x.called("to_apply"))
        is_kernel = 'custom_call_target="mosaic_gpu' in x.text
        return Counts(launches=int(x.opcode not in FREE), kernels=int(is_kernel))

    def _test(self, loop):
        return Counts() if loop.trips else READ + self.count(*loop.called("condition"))

    def _loop(self, loop):
        test = self._test(loop)
        trip = self.count(*loop.called("body")) + test
        in_round = re.search(r'op_name="[^"]*\bround_of_(\d+)/while"', loop.text)
        is_nested = any(not x.trips for x in self.loops(*loop.called("body")))
        if not loop.trips and self.length is None:
            return trip + test + Counts(guesses=1)
        if not loop.trips and is_nested:
            raise ValueError(f"The trips of this loop cannot be told: while({loop.text[-300:]}")
        if not trip.steps and (in_round or loop.trips in (None, self.length)):
            steps = int(in_round[1]) // loop.trips if in_round else 1
            trip = trip._replace(steps=steps, in_steps=trip.launches)
        return trip * (loop.trips or -(-self.length // trip.steps)) + test
