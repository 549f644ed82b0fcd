"""Settings for every test: seeded property tests, and minimal compilation time.

Most tests spend far longer compiling than running, so XLA's optimisations are off unless a test is
in `_OPTIMISED`, and one compilation cache serves the whole run. Settings go into the environment
too, so that workers and subprocesses share them.
"""

import importlib.util
import os
import tempfile

import hypothesis
import jax
import pytest

from jaxrl_bmdp.core.memory import release_memory_maps

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=15, database=None
)
hypothesis.settings.register_profile(
    "thorough", derandomize=False, deadline=None, max_examples=300, database=None
)
hypothesis.settings.load_profile("seeded")

_OPTIONS = {
    # Every core has a worker, so handing kernels between threads only costs time.
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    # This code generator compiles in half the time. jax 0.12 lacks it, and ignores the flag.
    "xla_backend_extra_options": "xla_cpu_disable_new_fusion_emitters",
}
_FLAGS = " ".join(f"--{name}={value}".lower() for name, value in _OPTIONS.items())
os.environ.setdefault("XLA_FLAGS", _FLAGS)
# By default the first worker would take three quarters of a GPU, and leave the rest none.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_OPTIMISED = (
    "tests/pomdp/test_etc.py",
    "learning.etc",
    "run_in_order[README]",
    "run_in_order[etc]",
    "[3-why-multi-step]",
    "[4-embed-to-control]",
)
"""Parts of the ids of tests that run for long, or that share their programs with one that does."""


_SLOW = (
    *(f"agree_with_plain_calls[{name}]" for name in ("briee", "homer", "musik_comp", "psdp")),
    *(f"without_outputs_and_runs[{number}-" for number in range(2, 8)),
    "run_in_order[etc]",
)
"""Parts of the ids of generated tests that get the mark `slow`."""


def _set_jax_option(name, value):
    os.environ[name.upper()] = str(value)
    jax.config.update(name, value)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]):
    """A test that needs gymnax has it in its id, which is also how `make test-gymnax` selects."""
    has_gymnax = importlib.util.find_spec("gymnax") is not None
    for item in items:
        if "gymnax" in item.nodeid and not has_gymnax:
            item.add_marker(pytest.mark.skip(reason="needs gymnax; run make test-gymnax"))
        if any(part in item.nodeid for part in _SLOW):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_protocol(item: pytest.Item):
    optimised = any(part in item.nodeid for part in _OPTIMISED)
    _set_jax_option("jax_disable_most_optimizations", not optimised)


@pytest.fixture(scope="module", autouse=True)
def limit_memory_maps():
    release_memory_maps()


if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory()
    _set_jax_option("jax_compilation_cache_dir", _CACHE.name)
    _set_jax_option("jax_persistent_cache_min_compile_time_secs", 0)

    def pytest_unconfigure():
        _CACHE.cleanup()
