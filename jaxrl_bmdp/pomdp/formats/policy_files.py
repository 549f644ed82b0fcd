"""Reads and writes stationary policies as pomdp-solve's `.alpha` and SARSOP's `.policy` files."""

import pathlib
import xml.parsers.expat
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from jaxrl_bmdp.pomdp.formats.tokens import INDEX, NUMBER, PathLike, raise_format_error, read_text
from jaxrl_bmdp.pomdp.model import Model, check_model
from jaxrl_bmdp.pomdp.policies import BeliefPolicy, make_stationary_policy

MAX_BYTES = 2**30
MAX_ENTRIES = 2**28
_PARENT_ELEMENTS = {
    "Policy": None,
    "AlphaVector": "Policy",
    "Vector": "AlphaVector",
    "SparseVector": "AlphaVector",
    "Entry": "SparseVector",
}


class _VectorReader:
    """Collects the vectors of a file, checking each against the model.

    Attributes:
        line: The line that errors refer to.
    """

    def __init__(self, path: PathLike, model: Model) -> None:
        self.path, self.model, self.line = path, model, 1
        self.actions: list[int] = []
        self.vectors: list[np.ndarray] = []

    def raise_error(self, cause: str) -> NoReturn:
        raise_format_error(self.path, self.line, cause)

    def parse_index(self, word: str, name: str, size: int) -> int:
        """Parses the index of an action or a state, of which the model has `size`."""
        if not INDEX.fullmatch(word := word.strip()):
            self.raise_error(f"expected the index of one {name}, but found {word[:40]!r}")
        if int(word) >= size:
            self.raise_error(f"{name} {word} is out of range: the model has {size} {name}s")
        return int(word)

    def parse_numbers(self, words: list[str]) -> np.ndarray:
        for word in dict.fromkeys(words):
            if not NUMBER.fullmatch(word) or np.isinf(float(word)):
                self.raise_error(f"expected a finite number, but found {word[:40]!r}")
        return np.array(words, float)

    def add_action(self, word: str) -> None:
        self.actions.append(self.parse_index(word, "action", self.model.num_actions))
        if len(self.actions) * self.model.num_states > MAX_ENTRIES:
            self.raise_error(f"the vectors exceed the limit of {MAX_ENTRIES:,} entries")

    def add_vector(self, text: str) -> None:
        vector = self.parse_numbers(text.split())
        if len(vector) != self.model.num_states:
            self.raise_error(
                f"the vector has {len(vector)} entries, but the model has "
                f"{self.model.num_states} states"
            )
        self.vectors.append(vector)


class _AlphaReader(_VectorReader):
    """Reads lines that alternate between an action and its vector."""

    def parse_text(self, text: str) -> None:
        for number, line in enumerate(text.split("\n"), 1):
            if line := line.partition("#")[0].strip():
                self.line, has_action = number, len(self.actions) > len(self.vectors)
                (self.add_vector if has_action else self.add_action)(line)
        if len(self.actions) > len(self.vectors):
            self.raise_error("the file ends where this action's vector should follow")


class _XmlReader(_VectorReader):
    """Reads `Vector` and `SparseVector` elements."""

    def parse_text(self, text: str) -> None:
        self._elements: list[tuple[str, dict[str, str], int]] = []
        self._text: list[str] = []
        self._parser = parser = xml.parsers.expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = (
            self._open_element,
            self._close_element,
        )
        parser.CharacterDataHandler = self._text.append
        content = text.lstrip()
        self._line_offset = text.count("\n", 0, len(text) - len(content))
        try:
            parser.Parse(content, True)
        except xml.parsers.expat.ExpatError as error:
            self.line = error.lineno + self._line_offset
            self.raise_error(f"malformed XML: {xml.parsers.expat.ErrorString(error.code)}")

    def _expect_attribute(
        self, attributes: dict[str, str], name: str, value: object, cause: str
    ) -> None:
        if attributes.get(name, str(value)).strip() != str(value):
            self.raise_error(f"{name} is {attributes[name][:40]}, but {cause}")

    def _open_element(self, name: str, attributes: dict[str, str]) -> None:
        self.line = self._parser.CurrentLineNumber + self._line_offset
        parent, state_count = (
            self._elements[-1][0] if self._elements else None,
            self.model.num_states,
        )
        if _PARENT_ELEMENTS.get(name, "") != parent:
            self.raise_error(f"unexpected element <{name[:40]}> in {parent or 'the file'}")
        factored = "only policies of .pomdp models, without observed state variables, can be read"
        self._expect_attribute(attributes, "type", "value", "only type value can be read")
        self._expect_attribute(attributes, "numObsValue", 1, factored)
        self._expect_attribute(attributes, "obsValue", 0, factored)
        self._expect_attribute(
            attributes, "vectorLength", state_count, f"the model has {state_count} states"
        )
        if parent == "AlphaVector":
            self.add_action(attributes.get("action", ""))
        if name == "SparseVector":
            self.vectors.append(np.zeros(state_count))
        self._elements.append((name, attributes, self.line))
        self._text.clear()

    def _close_element(self, _: str) -> None:
        (name, attributes, self.line), text = self._elements.pop(), "".join(self._text)
        if name == "Vector":
            self.add_vector(text)
        elif name == "Entry":
            if len(words := text.split()) != 2:
                self.raise_error(f"expected a state and a value, but found {text[:40]!r}")
            state = self.parse_index(words[0], "state", self.model.num_states)
            self.vectors[-1][state] = self.parse_numbers(words[1:])[0]
        elif name == "AlphaVector":
            count = len(self.vectors)
            self._expect_attribute(attributes, "numVectors", count, f"the file has {count}")


def _format_rows(policy: BeliefPolicy) -> Iterator[tuple[int, str]]:
    for action, vector in zip(
        policy.actions[0].tolist(), np.asarray(policy.vectors[0]), strict=True
    ):
        yield action, " ".join(map(repr, vector.tolist()))


def _format_alpha(policy: BeliefPolicy) -> Iterator[str]:
    return (f"{action}\n{row}\n\n" for action, row in _format_rows(policy))


def _format_xml(policy: BeliefPolicy) -> Iterator[str]:
    _, vector_count, state_count = policy.vectors.shape
    yield '<?xml version="1.0" encoding="ISO-8859-1"?>\n<Policy version="0.1" type="value">\n'
    sizes = f'vectorLength="{state_count}" numObsValue="1" numVectors="{vector_count}"'
    yield f"<AlphaVector {sizes}>\n"
    # SARSOP's parser needs the space before a closing tag, and the last two tags on one line.
    for action, row in _format_rows(policy):
        yield f'<Vector action="{action}" obsValue="0">{row} </Vector>\n'
    yield "</AlphaVector> </Policy>\n"


def check_policy_path(path: PathLike) -> str:
    """Returns the suffix of `path` in lower case, if it names one of the two formats."""
    if (suffix := pathlib.Path(path).suffix.lower()) not in (".alpha", ".policy"):
        raise ValueError(f"a policy file must end in .alpha or .policy, but is {path}")
    return suffix


def read_policy(path: PathLike, model: Model) -> BeliefPolicy:
    """Reads a stationary policy for `model`, from an `.alpha` or a `.policy` file.

    Raises:
        FormatError: If the file is malformed, or its states or actions are not those of `model`.
    """
    check_model(model)
    if not model.is_stationary:
        raise ValueError("model changes with the step, but a policy file is stationary")
    reader = (_AlphaReader if check_policy_path(path) == ".alpha" else _XmlReader)(path, model)
    reader.parse_text(read_text(path, MAX_BYTES))
    if not reader.vectors:
        reader.raise_error("the file has no vector")
    return make_stationary_policy(model, np.array(reader.vectors), np.array(reader.actions))


def write_policy(path: PathLike, policy: BeliefPolicy) -> None:
    """Writes the policy of an infinite-horizon plan, in the format that the suffix of `path` names.

    `.alpha` is the format of pomdp-solve, and `.policy` that of SARSOP.
    """
    format_policy = _format_alpha if check_policy_path(path) == ".alpha" else _format_xml
    if not isinstance(policy, BeliefPolicy) or policy.vectors.shape[:-2] != (1,):
        raise TypeError(
            "policy must be one stationary BeliefPolicy, such as plan(model).policy for a model "
            "without a horizon; use save for any other"
        )
    with pathlib.Path(path).open("w", encoding="ascii") as file:
        file.writelines(format_policy(policy))
