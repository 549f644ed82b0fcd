"""Reads Cassandra's `.pomdp` format."""

import bisect
import collections
import itertools
import math
from typing import Any

import numpy as np
import scipy.sparse

from jaxrl_bmdp.pomdp.construction import ROW_SUM_TOLERANCE, make_model
from jaxrl_bmdp.pomdp.formats.tables import (
    WILDCARD,
    Assignments,
    SizeLimitError,
    compute_expected_rewards,
)
from jaxrl_bmdp.pomdp.formats.tokens import INDEX, NUMBER, FormatError, PathLike, Tokens, read_text
from jaxrl_bmdp.pomdp.matrices import rescale_rows
from jaxrl_bmdp.pomdp.model import Model

MAX_BYTES = 2**26
MAX_COUNT = 2**20
MAX_STATE_ACTION_PAIRS = 2**22
MAX_ROUNDING_ERROR = 0.02
_AXES = ("states", "actions", "observations")
_HEADER_KEYWORDS = ("discount", "values", *_AXES)
_REWARD_SIGNS = {"reward": 1.0, "rewards": 1.0, "cost": -1.0, "costs": -1.0}
_TABLE_AXES = {
    "T": ("actions", "states", "states"),
    "O": ("actions", "states", "observations"),
    "R": ("actions", "states", "states", "observations"),
}


def _get_rounding_error(word: str) -> float:
    """Half a unit in the last digit of `word`. Keywords, integers and `0.0` count as exact."""
    if not NUMBER.fullmatch(word) or word.lstrip("+-") == "0.0":
        return 0.0
    mantissa, _, exponent = word.lower().partition("e")
    decimals = len(mantissa.partition(".")[2]) - float(exponent or 0)
    return 0.5 * 10.0**-decimals if decimals > 0 else 0.0


def _is_normalised(totals: Any, rounding_errors: Any) -> Any:
    """Whether `totals` differ from 1 by no more than the rounding of their terms explains."""
    tolerance = np.clip(rounding_errors, ROW_SUM_TOLERANCE, MAX_ROUNDING_ERROR)
    return np.abs(totals - 1) <= tolerance + 1e-12


class _Parser:
    """Parses the header, the start distribution and the statements, in that order."""

    def __init__(self, tokens: Tokens, discount: float | None) -> None:
        self.tokens, self.discount, self.reward_sign = tokens, discount, 1.0
        self.sizes: dict[str, int] = {}
        self.names: dict[str, tuple[str, ...]] = dict.fromkeys(_AXES, ())
        self._indices = {axis: {"*": WILDCARD} for axis in _AXES}
        self._spellings: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
        self._parse_header()
        self.has_observations = "observations" in self.sizes
        self.sizes.setdefault("observations", self.sizes["states"])
        self.start = self._parse_start()
        self.tables = {
            name: Assignments(name, tuple(self.sizes[axis] for axis in axes))
            for name, axes in _TABLE_AXES.items()
        }
        self._statement_positions: list[int] = []
        while tokens.peek_token():
            self._statement_positions.append(tokens.position)
            self._parse_statement()

    def _expect_colon(self, keyword: str) -> None:
        if not self.tokens.accept_token(":"):
            self.tokens.raise_error(f"expected ':' after {keyword!r}")

    def _parse_header(self) -> None:
        tokens, keywords = self.tokens, set()
        while tokens.peek_token().lower() in _HEADER_KEYWORDS:
            self._expect_colon(keyword := tokens.read_token("a header line").lower())
            if keyword in keywords:
                tokens.raise_error(f"'{keyword}:' is given twice")
            keywords.add(keyword)
            if keyword == "discount":
                discount = tokens.read_number()
                if self.discount is None and not 0 <= discount <= 1:
                    tokens.raise_error(f"discount must be from 0 to 1, but is {discount:.10g}")
                self.discount = discount if self.discount is None else self.discount
            elif keyword == "values":
                if (kind := tokens.read_token("reward or cost").lower()) not in _REWARD_SIGNS:
                    tokens.raise_error(f"values must be reward or cost, but is {kind[:40]!r}")
                self.reward_sign = _REWARD_SIGNS[kind]
            else:
                self._declare_axis(keyword, tokens.read_names())
        for axis in ("states", "actions"):
            if axis not in keywords:
                word = tokens.read_token(f"'{axis}:'")
                tokens.raise_error(f"expected '{axis}:' in the header, but found {word[:40]!r}")
        if (pair_count := self.sizes["states"] * self.sizes["actions"]) > MAX_STATE_ACTION_PAIRS:
            tokens.raise_error(
                f"the header declares {pair_count:,} pairs of a state and an action, "
                f"and the limit is {MAX_STATE_ACTION_PAIRS:,}"
            )

    def _declare_axis(self, axis: str, words: list[str]) -> None:
        raise_error = self.tokens.raise_error
        if len(words) == 1 and INDEX.fullmatch(words[0]):
            self.sizes[axis] = int(words[0])
        else:
            for index, word in enumerate(words):
                if word == "*" or NUMBER.fullmatch(word):
                    raise_error(f"{axis} must be one count or names, but holds {word[:40]!r}")
                if self._indices[axis].setdefault(word, index) != index:
                    raise_error(f"{axis} lists {word!r} twice")
                self._spellings[axis, word.lower()].append(word)
            self.sizes[axis], self.names[axis] = len(words), tuple(words)
        if not 1 <= self.sizes[axis] <= MAX_COUNT:
            raise_error(f"{self.sizes[axis]:,} {axis} are declared; give 1 to {MAX_COUNT:,}")

    def _parse_index(self, axis: str) -> int:
        word, indices = self.tokens.read_token(f"one of the {axis}"), self._indices[axis]
        if word not in indices:
            indices[word] = self._resolve_index(axis, word)
        return indices[word]

    def _resolve_index(self, axis: str, word: str) -> int:
        """The index for a `word` that is a number, or a declared name in another letter case."""
        if names := self._spellings.get((axis, word.lower())):
            if len(names) > 1:
                self.tokens.raise_error(
                    f"{word!r} may be {names[0]!r} or {names[1]!r}; match the case"
                )
            return self._indices[axis][names[0]]
        if not INDEX.fullmatch(word) or int(word) >= self.sizes[axis]:
            self.tokens.raise_error(
                f"{word[:40]!r} is not one of the {axis}; "
                f"give a declared name, or an index from 0 to {self.sizes[axis] - 1}"
            )
        return int(word)

    def _parse_start(self) -> np.ndarray:
        tokens, state_count = self.tokens, self.sizes["states"]
        if not tokens.accept_token("start"):
            return np.full(state_count, 1 / state_count)
        is_exclusion = tokens.accept_token("exclude")
        is_list = is_exclusion or tokens.accept_token("include")
        self._expect_colon("start")
        first = tokens.peek_token()
        if first not in self.names["states"] and tokens.accept_token("uniform"):
            return np.full(state_count, 1 / state_count)
        is_index = INDEX.fullmatch(first) and not NUMBER.fullmatch(tokens.peek_token(1))
        is_index = is_index and (state_count > 1 or int(first) == 0)
        if NUMBER.fullmatch(first) and not is_list and not is_index:
            return self._parse_start_probabilities()
        is_possible = np.full(state_count, is_exclusion)
        while not tokens.is_at_statement():
            index = self._parse_index("states")
            is_possible[slice(None) if index == WILDCARD else index] = not is_exclusion
        if not is_possible.any():
            tokens.raise_error("start leaves no state to start in")
        return is_possible / is_possible.sum()

    def _parse_start_probabilities(self) -> np.ndarray:
        tokens, count, first_position = self.tokens, self.sizes["states"], self.tokens.position
        start = np.array(
            [tokens.read_number(is_probability=True, index=i, count=count) for i in range(count)]
        )
        words = tokens.words[first_position : tokens.position]
        if not _is_normalised(start.sum(), sum(map(_get_rounding_error, words))):
            tokens.raise_error(f"start sums to {start.sum():.6g}, not 1")
        return rescale_rows(start)

    def _parse_table_name(self) -> str:
        tokens = self.tokens
        word = tokens.read_token("a statement")
        if (name := word.upper()) not in _TABLE_AXES:
            if word.lower() in (*_HEADER_KEYWORDS, "start"):
                tokens.raise_error(f"'{word}' is out of order: the header comes first, then start")
            if NUMBER.fullmatch(word):
                tokens.raise_error(f"the number {word[:40]} is one too many for its statement")
            tokens.raise_error(f"unknown statement {word[:40]!r}; expected 'T:', 'O:' or 'R:'")
        if name == "O" and not self.has_observations:
            tokens.raise_error("'O:' needs an 'observations:' line in the header")
        self._expect_colon(name)
        return name

    def _parse_statement(self) -> None:
        tokens, name = self.tokens, self._parse_table_name()
        table, axes, suffix = self.tables[name], _TABLE_AXES[name], tuple[int, ...]()
        if name == "R" and not self.has_observations:
            axes, suffix = axes[:-1], (WILDCARD,)
        prefix = [self._parse_index("actions")]
        while tokens.accept_token(":"):
            if len(prefix) == len(axes):
                tokens.raise_error(f"'{name}:' takes at most {len(axes)} indices in this file")
            prefix.append(self._parse_index(axes[len(prefix)]))
        shape, is_probability = table.shape[len(prefix) : len(axes)], name != "R"
        if len(shape) > 2:
            tokens.raise_error("'R:' needs at least an action and a state")
        if is_probability and shape and self._parse_keyword(table, prefix, shape):
            return
        count = math.prod(shape)
        for number, index in enumerate(itertools.product(*map(range, shape))):
            value = tokens.read_number(is_probability=is_probability, index=number, count=count)
            table.add_record((*prefix, *index, *suffix), value, tokens.position - 1)

    def _parse_keyword(self, table: Assignments, prefix: list[int], shape: tuple[int, ...]) -> bool:
        """Applies `uniform`, `identity` or `reset` if one comes next. Returns whether one did."""
        tokens, position = self.tokens, self.tokens.position
        all_entries = (*prefix, *[WILDCARD] * len(shape))
        if tokens.accept_token("uniform"):
            table.add_record(all_entries, 1 / shape[-1], position)
        elif len(shape) == 2 and shape[0] == shape[1] and tokens.accept_token("identity"):
            diagonal = np.arange(shape[0])
            table.add_record(all_entries, 0, position)
            table.add_records((*prefix, diagonal, diagonal), np.ones(shape[0]), position)
        elif table.name == "T" and len(shape) == 1 and tokens.accept_token("reset"):
            support = np.flatnonzero(self.start)
            table.add_record(all_entries, 0, position)
            table.add_records((*prefix, support), self.start[support], position)
        return tokens.position > position

    def build_probabilities(self, name: str) -> Any:
        """Table `name` as an `[A * S, ...]` host matrix, if each of its rows sums to 1."""
        table = self.tables[name]
        rows = table.gather_rows(np.asarray(table.values))
        totals = rows.sum(-1)
        if not _is_normalised(totals, 0).all():
            words = [self.tokens.words[position] for position in table.positions]
            errors = {word: _get_rounding_error(word) for word in set(words)}
            row_errors = table.gather_rows(np.array([errors[word] for word in words])).sum(-1)
            for row in np.flatnonzero(~_is_normalised(totals, row_errors))[:1]:
                self._raise_row_error(table, divmod(int(row), self.sizes["states"]), totals[row])
        return rescale_rows(rows)

    def _raise_row_error(self, table: Assignments, index: tuple[int, int], total: float) -> None:
        action, state = (
            self.names[axis][each] if self.names[axis] else each
            for axis, each in zip(("actions", "states"), index, strict=True)
        )
        row = f"the row '{table.name}: {action} : {state}'"
        if not (record := table.find_records(*index, np.arange(table.shape[-1])).max()):
            raise FormatError(f"{self.tokens.path}: no statement sets {row}")
        statement = bisect.bisect(self._statement_positions, table.positions[record]) - 1
        self.tokens.raise_error(
            f"{row} sums to {total:.6g}, not 1; "
            "a statement overwrites only the entries that it names",
            self._statement_positions[statement],
        )


def _split_actions(rows: Any, state_count: int) -> Any:
    """Reshapes an `[A * S, C]` host matrix to `[A, S, C]`."""
    rows = rows.tocoo() if scipy.sparse.issparse(rows) else rows
    return rows.reshape((-1, state_count, rows.shape[-1]))


def read(path: PathLike, *, horizon: int | None = None, discount: float | None = None) -> Model:
    """Reads a `.pomdp` file as a model.

    Costs are negated, and rewards are averaged over the next state and the observation. The
    format has no observation before the first action, so that one is always 0. A file without
    `observations:` is an MDP, whose state is observed from the start.

    Args:
        horizon: The number of actions in an episode. By default, the infinite horizon.
        discount: Overrides the file's discount.

    Raises:
        FormatError: If the file is malformed or exceeds a size limit. It is a `ValueError`.
    """
    try:
        parser = _Parser(Tokens(read_text(path, MAX_BYTES), path), discount)
        state_count, transitions = len(parser.start), parser.build_probabilities("T")
        # An MDP's rewards cannot depend on the observation, so its emissions need no action axis.
        emissions = scipy.sparse.eye_array(state_count)
        if parser.has_observations:
            emissions = parser.build_probabilities("O")
        rewards = compute_expected_rewards(parser.tables["R"], transitions, emissions)
    except SizeLimitError as error:
        raise FormatError(f"{path}: {error}") from None
    return make_model(
        start=parser.start,
        transitions=_split_actions(transitions, state_count),
        emissions=_split_actions(emissions, state_count) if parser.has_observations else emissions,
        rewards=parser.reward_sign * rewards,
        horizon=horizon,
        discount=1.0 if parser.discount is None else parser.discount,
    ).replace(
        state_names=parser.names["states"],
        action_names=parser.names["actions"],
        observation_names=parser.names["observations"],
    )
