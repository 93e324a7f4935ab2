from .optuna_sampler import OptunaSampler as OptunaSampler
from .scipy_minimize import scipy_method as scipy_method
