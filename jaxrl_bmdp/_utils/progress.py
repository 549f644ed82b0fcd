"""A progress bar for terminals and notebooks, which stays silent when output is piped."""

import contextlib
import functools
import importlib.util
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Any


def _is_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def _get_bar_class() -> Any:
    """tqdm's widget where it can be shown. `tqdm.auto` would warn where it cannot."""
    if _is_notebook() and importlib.util.find_spec("ipywidgets") is not None:
        return importlib.import_module("tqdm.notebook").tqdm
    # By default, tqdm draws nothing in a terminal that reports no size.
    columns, lines = shutil.get_terminal_size()
    return functools.partial(importlib.import_module("tqdm").tqdm, ncols=columns - 1, nrows=lines)


@contextlib.contextmanager
def open_progress_bar(
    name: str, initial: int, total: int | None, shown: bool | None
) -> Iterator[Callable[[str], None]]:
    """Yields the function to call after each step, with the text to show beside the bar.

    Args:
        initial: The number of steps already done.
        total: The number of steps, or None if it is unknown.
        shown: None shows the bar only in terminals and notebooks.
    """
    if shown is None:
        shown = _is_notebook() or (sys.stderr is not None and sys.stderr.isatty())
    if not shown:
        yield lambda text: None
        return
    with _get_bar_class()(desc=name, initial=initial, total=total, unit="step", leave=False) as bar:

        def advance(text: str) -> None:
            bar.set_postfix_str(text, refresh=False)
            bar.update()

        yield advance
