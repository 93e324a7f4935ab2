"""Flax modules that take one example and return raw outputs."""

from evojax_lab.networks.cnn import CNN
from evojax_lab.networks.mlp import MLP
from evojax_lab.networks.neat import NEATNetwork
from evojax_lab.networks.polynomial import Polynomial
from evojax_lab.networks.recurrent import GRU, LSTM, RNN
from evojax_lab.networks.transformer import Transformer

# The networks that a saved solution can rebuild, under the names that files hold.
BUILT_IN = {
    kind.__name__: kind for kind in (MLP, Polynomial, RNN, LSTM, GRU, CNN, Transformer, NEATNetwork)
}
