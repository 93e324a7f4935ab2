"""Search algorithms. They know genomes, never networks or environments."""

from evojax_lab.strategies import operators as operators  # for `el.operators`
