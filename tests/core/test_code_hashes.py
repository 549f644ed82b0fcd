"""A hash changes with everything that a callable reads, and with nothing else."""

import subprocess
import sys
import textwrap
import types
from pathlib import Path

import pytest

from jaxrl_bmdp._utils.user_code import hash_code

IMPORTS = "import dataclasses, functools, types, flax.linen as nn, jax, numpy as np, optax\n"
READERS = {
    "global": "def subject(x): return x == goal",
    "global of a helper": "helper = lambda: [goal for _ in 'a']\nsubject = lambda: helper()",
    "global array": "table = np.arange(2000) == 1000 + goal\nsubject = lambda x: table[x]",
    "nested containers": "options = {'goals': [{goal}]}\nsubject = lambda: options['goals']",
    "captured list": "subject = (lambda goals: lambda x: x == goals[0])([goal])",
    "default": "def subject(x, *, goals=[goal]): return x in goals",
    "namespace": "options = types.SimpleNamespace(goal=goal)\nsubject = lambda: options.goal",
    "module": """
        config = types.ModuleType('config')
        config.goal = goal
        subject = lambda: config.goal
    """,
    "jitted helper": "helper = jax.jit(lambda x: x == goal)\nsubject = lambda x: helper(x)",
    "partial": "subject = functools.partial(np.add, goal)",
    "recursion": "def subject(x): return subject(x - 1) if x else goal",
    "instance attribute": """
        class Reward:
            def set_goal(self, value): self.value = value
            def __call__(self, x): return x == self.value
        subject = Reward()
        subject.set_goal(goal)
    """,
    "attribute that a method increments": """
        class Reward:
            def advance(self): self.value += 1
            def __call__(self, x): return x == self.value
        subject = Reward()
        subject.value = goal
    """,
    "list that the constructor fills": """
        class Options:
            def __init__(self, value):
                self.goals = []
                self.goals.append(value)
        options = Options(goal)
        subject = lambda: options.goals[0]
    """,
    "module that two functions read": """
        config = types.ModuleType('config')
        config.size, config.goal, config.unused = 3, goal, globals().get('unused')
        subject = (lambda: config.size, lambda: config.goal)
    """,
    "set of strings": "subject = lambda x: x in {'a', 'b', 'c', 'd'} and goal",
    "slot": """
        class Reward:
            __slots__ = ('value',)
        subject = Reward()
        subject.value = goal
    """,
    "inherited class attribute": """
        class Base: value = goal
        class Reward(Base):
            def compute(self): return self.value
        subject = Reward().compute
    """,
    "property": """
        class Reward:
            @property
            def value(self): return goal
        subject = Reward()
    """,
    "linen module": """
        class Decoder(nn.Module):
            @nn.compact
            def __call__(self, obs): return nn.Dense(3)(obs[goal])
        subject = Decoder()
    """,
    "schedule": "subject = optax.adam(lambda step: goal / (1 + step))",
    "counter beside a setting": """
        options = {'calls': 0, 'goal': goal}
        def subject():
            options['calls'] += 1
            return options['goal']
    """,
}
WRITER = """
    log, counts, total = [], {'calls': 0}, 0
    class Reward:
        instances = 0
        def __init__(self): self.calls, self.inputs = 0, []
        def __call__(self, x):
            global total
            log.append(x)
            counts['calls'] += 1
            total += 1
            self.calls += 1
            self.inputs.append(x)
            Reward.instances += 1
    subject = Reward()
"""


def define_subject(source, **variables):
    module = types.ModuleType("notebook")
    vars(module).update(variables)
    exec(IMPORTS + textwrap.dedent(source), vars(module))
    return module.subject


def hash_readers(goal):
    return [hash_code(define_subject(source, goal=goal)) for source in READERS.values()]


@pytest.mark.parametrize("name", READERS)
def test_the_hash_depends_on_exactly_the_values_read(name):
    original = hash_code(define_subject(READERS[name], goal=1, unused=1))
    assert hash_code(define_subject(READERS[name], goal=1, unused=2)) == original
    assert hash_code(define_subject(READERS[name], goal=2, unused=1)) != original


def test_logs_and_counters_do_not_change_the_hash():
    subject = define_subject(WRITER)
    original = hash_code(subject)
    subject(3)
    assert subject.calls == 1
    assert hash_code(subject) == original


def test_hashes_are_equal_in_another_process():
    program = "from tests.core.test_code_hashes import hash_readers; print(*hash_readers(1))"
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True)
    assert output.split() == hash_readers(1)
