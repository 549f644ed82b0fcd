"""A resumable benchmark: the episodes that each method needs on each task."""

from jaxrl_bmdp.benchmark.methods import METHODS, Method
from jaxrl_bmdp.benchmark.records import Cell, Run, read_runs
from jaxrl_bmdp.benchmark.report import compute_learning_curve, format_table, plot_runs
from jaxrl_bmdp.benchmark.sweep import run_sweep
from jaxrl_bmdp.benchmark.tasks import SUITES, TASKS, Task

__all__ = [
    "METHODS",
    "SUITES",
    "TASKS",
    "Cell",
    "Method",
    "Run",
    "Task",
    "compute_learning_curve",
    "format_table",
    "plot_runs",
    "read_runs",
    "run_sweep",
]
