import contextlib

import hypothesis
import jax
import matplotlib
import pytest

# Two devices on any machine, so that every test takes the sharded path.
jax.config.update("jax_num_cpu_devices", 2)
# Compiling is most of the tests' time. The recipes and the notebook run fully optimised.
jax.config.update("jax_disable_most_optimizations", True)
matplotlib.use("Agg")
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("quick")


@pytest.fixture
def compilations():
    """A context manager that lists the programs compiled inside it."""

    @contextlib.contextmanager
    def watch():
        names = []

        def listen(event, seconds, fun_name=None, **_):
            if event.endswith("backend_compile_duration"):
                names.append(fun_name)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield names
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return watch
