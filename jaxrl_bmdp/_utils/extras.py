"""Optional dependencies, imported when first needed."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports `module`, or raises `ImportError` naming the extra that provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this needs {error.name}, which is not installed; install 'jaxrl-bmdp[{extra}]'"
        ) from error
