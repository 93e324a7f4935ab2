"""NeuroEvolution of Augmenting Topologies (Stanley and Miikkulainen 2002)."""

from evojax_lab.strategies.neat.strategy import NEAT, check_pairing

__all__ = ["NEAT", "check_pairing"]
