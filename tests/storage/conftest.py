import jax
import pytest


@pytest.fixture
def disable_x64():
    """The fixture files were written in 32-bit mode."""
    with jax.enable_x64(False):
        yield
