"""Kills a run with SIGKILL at random times, resumes it, and compares it with an uninterrupted run.

Run as `python -m benchmarks.resume [--kills N] [ARGUMENTS OF jaxrl-bmdp]`.
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import FIRST_SEED, print_table

DEFAULT_ARGUMENTS = ["solve", "comb-lock", "--horizon", "100", "--seed", str(FIRST_SEED)]


def start_run(arguments, directory):
    """Starts the command, and returns its process once the checkpoint exists."""
    checkpoint = directory / "checkpoint"
    files = ["--checkpoint", checkpoint, "--save", directory / "result"]
    command = [sys.executable, "-m", "jaxrl_bmdp", *arguments, *files, "--no-progress"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None and not checkpoint.exists():
        time.sleep(0.005)
    return process


def complete_run(arguments, directory):
    """Returns the saved result's bytes, and the seconds from the first checkpoint to the save."""
    process, start_time = start_run(arguments, directory), time.time()
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, process.args)
    result = directory / "result"
    return result.read_bytes(), result.stat().st_mtime - start_time


def main(arguments, kill_count):
    rng = random.Random(FIRST_SEED)
    with tempfile.TemporaryDirectory() as root:

        def make_directory():
            return Path(tempfile.mkdtemp(dir=root))

        # The first run fills the compilation cache, so that later runs take equally long.
        complete_run(arguments, make_directory())
        expected, duration = complete_run(arguments, make_directory())
        matches = []
        while len(matches) < kill_count:
            process = start_run(arguments, directory := make_directory())
            time.sleep(rng.uniform(0, duration))
            process.kill()
            if process.wait() == -signal.SIGKILL and not (directory / "result").exists():
                matches.append(complete_run(arguments, directory)[0] == expected)
    header = ("Command", "Kills", "Resumed to the same bytes")
    print_table(header, [(" ".join(arguments), kill_count, sum(matches))])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=20)
    options, command_arguments = parser.parse_known_args()
    main(command_arguments or DEFAULT_ARGUMENTS, options.kills)
