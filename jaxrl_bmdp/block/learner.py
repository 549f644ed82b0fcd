"""What the learners that fit decoders share: their options and the validation of those."""

import dataclasses
from typing import Any, ClassVar, Self, Unpack, cast

import flax.linen as nn
import optax
from flax import struct

from jaxrl_bmdp.block.exploration import CheckedExploration, Exploration, check_exploration
from jaxrl_bmdp.block.function_classes import NeuralFunctionClass, TabularFunctionClass
from jaxrl_bmdp.block.presets import Preset
from jaxrl_bmdp.block.thresholds import Thresholds
from jaxrl_bmdp.core.driver import RunOptions
from jaxrl_bmdp.core.memory import check_memory
from jaxrl_bmdp.core.protocols import Environment
from jaxrl_bmdp.core.training import Training
from jaxrl_bmdp.core.validation import check_env, check_size, get_observation_spec
from jaxrl_bmdp.representation.networks import MLP, check_network
from jaxrl_bmdp.representation.objectives import Objective, check_objective

DEFAULT_TRAINING = Training(
    optax.adamw(0.03, weight_decay=0.3), steps=400, batch_size=512, restarts=4
)
_COPIES_PER_ROW = 10  # Approximately how many copies of each row a fit holds at once.
_COPIES_PER_TABLE = 64  # The same for its table of counts, while candidates are compared.


class LearnerOptions(RunOptions, total=False):
    """How a learner collects and fits, besides the `RunOptions`. Every option has a default.

    Attributes:
        decoder: A linen module from one observation to `[num_states]` logits. Real observations
            reach it centred and scaled. By default, an MLP with 32 hidden units.
        head: A linen module from one observation to a score for each label. One copy for each
            target replaces the earlier observation's decoder and the table, as in appendix C.
        objective: An `Objective` on which the decoders are trained, in place of the learner's own.
        exploration: An `Exploration` that weights the roll-in policies. By default, uniform.
        optimizer: An optax optimizer, in place of the one in `training`.
        training: The optimizer, steps, batch size and restarts of a fit by gradient descent.
        proposals: Whether affine decoders are tried before any training. By default they are,
            unless a decoder, a head, a preset or an objective without evidence is given.
        preset: The name of published networks and settings. Other options override its parts.
        thresholds: The `Thresholds` of model selection and of the status.
    """

    decoder: nn.Module | None
    head: nn.Module | None
    objective: Objective | None
    exploration: Exploration | None
    optimizer: optax.GradientTransformation | None
    training: Training | None
    proposals: bool | None
    preset: str | None
    thresholds: Thresholds | None


def check_dataset_memory(
    row_count: int, env: Environment, num_states: int, *inputs: Any, num_rollouts: int = 1
) -> None:
    """Raises `ValueError` if a fit exceeds the memory, counting each `vmap` over the `inputs`.

    Args:
        num_rollouts: The number of roll-out indices that a label combines with each action.
    """
    table_size = _COPIES_PER_TABLE * num_states**2 * num_rollouts * env.num_actions
    row_size = _COPIES_PER_ROW * (get_observation_spec(env).size + num_states * env.num_actions)
    advice = "lower samples or num_states, or shrink the observations"
    check_memory(row_count * row_size + table_size, advice, *inputs)


def check_samples(samples: Any, env: Environment, num_states: int) -> int:
    """Returns `samples` as an int, if such a data set includes every action, and fits in memory."""
    if check_size("samples", samples) < (minimum := max(env.num_actions, 2)):
        raise ValueError(
            f"samples must be at least {minimum}, to try each action, but is {samples}"
        )
    check_dataset_memory(int(samples), env, num_states)
    return int(samples)


def check_training(training: Any, optimizer: Any) -> Training:
    """Returns `training` with `optimizer` in place of its own, unless that is None."""
    if not isinstance(training, Training):
        raise TypeError(f"training must be a jaxrl_bmdp.Training, but is {training!r}")
    optimizer = training.optimizer if optimizer is None else optimizer
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be like optax.adam(1e-3), but is {optimizer!r}")
    names = ("steps", "batch_size", "restarts")
    return Training(optimizer, *(check_size(f"training.{n}", getattr(training, n)) for n in names))


def check_thresholds(thresholds: Any) -> Thresholds:
    """Returns `thresholds`, or the default ones for None."""
    if not isinstance(thresholds, Thresholds | None):
        raise TypeError(f"thresholds must be a jaxrl_bmdp.Thresholds, but is {thresholds!r}")
    return thresholds or Thresholds()


def get_run_options(options: LearnerOptions) -> RunOptions:
    """The options that belong to the driver."""
    names = RunOptions.__optional_keys__
    return cast(RunOptions, {name: value for name, value in options.items() if name in names})


class Learner(struct.PyTreeNode):
    """The settings of an algorithm that collects `samples` episodes for each fit."""

    function_class: TabularFunctionClass
    samples: int = struct.field(pytree_node=False)
    exploration: CheckedExploration | None = None

    has_rollout_labels: ClassVar[bool] = False
    """Whether a label is a roll-out index and an action, and not an action alone."""

    @property
    def num_states(self) -> int:
        return self.function_class.num_states

    @property
    def num_rollouts(self) -> int:
        return self.num_states if self.has_rollout_labels else 1

    @property
    def thresholds(self) -> Thresholds:
        return self.function_class.thresholds

    @staticmethod
    def make_presets(num_states: int, num_actions: int) -> dict[str, Preset]:
        """The published settings of this algorithm."""
        return {}

    @classmethod
    def _resolve_preset(cls, num_states: int, num_actions: int, given: dict[str, Any]) -> Preset:
        """The named preset or the defaults, with the `given` options in place of its parts."""
        presets, name = cls.make_presets(num_states, num_actions), given.get("preset")
        if name is not None and name not in presets:
            raise ValueError(f"preset must be one of {[None, *presets]}, but is {name!r}")
        preset = Preset(MLP(num_states), None, DEFAULT_TRAINING) if name is None else presets[name]
        parts = given.keys() & {field.name for field in dataclasses.fields(preset)}
        return preset.replace(**{part: given[part] for part in parts})

    @classmethod
    def create(
        cls, env: Environment, *, num_states: int, samples: int, **options: Unpack[LearnerOptions]
    ) -> Self:
        """Validates the settings against `env`, and fills in the defaults."""
        if unknown := sorted(options.keys() - LearnerOptions.__optional_keys__):
            valid = ", ".join(sorted(LearnerOptions.__optional_keys__))
            raise TypeError(f"unknown options {unknown}; the options are {valid}")
        env, num_states = check_env(env), check_size("num_states", num_states)
        samples, spec = check_samples(samples, env, num_states), get_observation_spec(env)
        num_labels, size_name = env.num_actions, "num_actions"
        if cls.has_rollout_labels:
            num_labels, size_name = num_states * num_labels, "num_states * num_actions"

        given = {name: value for name, value in options.items() if value is not None}
        preset = cls._resolve_preset(num_states, env.num_actions, given)
        check_network("decoder", preset.decoder, spec, num_states, "num_states")
        objective = None
        if "objective" in given:
            objective = check_objective(given["objective"], num_states, num_labels)
        can_score = objective is None or objective.has_evidence
        default_proposals = can_score and not given.keys() & {"decoder", "head", "preset"}
        proposals = bool(given.get("proposals", default_proposals))
        if proposals and preset.head is not None:
            raise ValueError("proposals cannot be used with a head or a preset; omit one of them")
        if proposals and not can_score:
            raise ValueError(
                "proposals are compared by objective.compute_evidence, which this objective does "
                "not define; define it, or omit proposals"
            )

        training = check_training(preset.training, given.get("optimizer"))
        thresholds = check_thresholds(given.get("thresholds"))
        fields = (num_states, preset.decoder, training, proposals, thresholds, objective)
        function_class = TabularFunctionClass(*fields)
        if preset.head is not None:
            check_network("head", preset.head, spec, num_labels, size_name)
            function_class = NeuralFunctionClass(
                *fields, head=preset.head, standardize="preset" not in given
            )
        exploration = check_exploration(given.get("exploration"), (num_states,))
        return cls(function_class, samples, exploration)
