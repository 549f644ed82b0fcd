"""`save` and `load`: a result as one file of arrays and a JSON tree, with no code."""

import os
from typing import Any

from jaxrl_bmdp._utils.control_flow import is_traced
from jaxrl_bmdp.io import migrations, nodes
from jaxrl_bmdp.io.archive import PathLike, read_archive, report_corruption, write_archive


def save(path: PathLike, result: Any) -> None:
    """Writes `result` to one file, which replaces an existing one atomically.

    It takes any learner's result, a vmapped batch of them, or a part such as a policy. A symbolic
    link is followed, and an existing file keeps its permissions.

    >>> import tempfile
    >>> import jaxrl_bmdp as jb
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(f"{directory}/policy.jb", jb.switch(jb.Uniform(2), jb.Uniform(3), at=1))
    ...     load(f"{directory}/policy.jb").second
    Uniform(num_actions=3)
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a path, not {type(path).__name__}; use save(path, result)")
    if is_traced(result):
        raise TypeError("result is traced; call save outside jit and vmap")
    tree, _ = nodes.decompose(result)
    write_archive(path, "result", *nodes.encode_json(tree))


def load(path: PathLike, *, like: Any = None) -> Any:
    """Reads what `save` wrote. It imports nothing and runs nothing that the file names.

    Args:
        like: Supplies the objects of your own that the result contained. Pass your decoder, a
            tuple of such objects, or any result made with them. Its arrays are not used.
    """
    version, contents, arrays = read_archive(path, "result")
    with report_corruption(path, specific=nodes.UnresolvedNodeError):
        return nodes.build(migrations.decode_tree(version, contents, arrays), like)
