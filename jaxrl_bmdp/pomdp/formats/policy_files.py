"""Reads the policy files of pomdp-solve, SARSOP and ZMDP, and writes those of the first two."""

import pathlib
import re
import xml.parsers.expat
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from jaxrl_bmdp.pomdp.formats.tokens import (
    INDEX,
    NUMBER,
    PathLike,
    Tokens,
    raise_format_error,
    read_text,
)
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

    def parse_text(self, text: str) -> None:
        raise NotImplementedError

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

    def add_vector(self, words: list[str]) -> None:
        vector = self.parse_numbers(words)
        if len(vector) != self.model.num_states:
            self.raise_error(
                f"the vector has {len(vector)} entries, but the model has "
                f"{self.model.num_states} states"
            )
        self.vectors.append(vector)

    def set_entry(self, words: list[str]) -> None:
        """Assigns a state's value in the last vector."""
        if len(words) != 2:
            self.raise_error(f"expected a state and a value, but found {' '.join(words)[:40]!r}")
        state = self.parse_index(words[0], "state", self.model.num_states)
        self.vectors[-1][state] = self.parse_numbers(words[1:])[0]


class _AlphaReader(_VectorReader):
    """Reads records of an action and its vector, with any line breaks inside a record.

    The file does not state the vectors' length, so the line breaks between records verify it.
    """

    def parse_text(self, text: str) -> None:
        size = self.model.num_states
        entries: list[str] | None = None
        previous_count = 0
        for number, line in enumerate(text.split("\n"), 1):
            words = line.partition("#")[0].split()
            if entries:
                is_action = previous_count > 1 and len(words) == 1 and INDEX.fullmatch(words[0])
                if not line.strip() or (is_action and len(entries) < size - 1):
                    self.add_vector(entries)
            if not words:
                continue
            self.line, previous_count = number, len(words)
            if entries is None:
                # A line may hold several whole records.
                record_starts = (
                    range(0, len(words), size + 1) if len(words) % (size + 1) == 0 else [0]
                )
                for start in record_starts[:-1]:
                    self.add_action(words[start])
                    self.add_vector(words[start + 1 : start + 1 + size])
                self.add_action(words[record_starts[-1]])
                entries, words = [], words[record_starts[-1] + 1 :]
            entries += words
            if len(entries) >= size:
                self.add_vector(entries)
                entries = None
        if entries is not None:
            self.raise_error(f"the file ends after {len(entries)} of the vector's {size} entries")


class _PlanesReader(_VectorReader):
    """Reads ZMDP's planes. A plane does not apply to a belief in a state that it omits."""

    def parse_text(self, text: str) -> None:
        self._tokens = tokens = Tokens(
            re.sub(r"[][{}]", r" \g<0> ", re.sub("=>|,", " ", text)), self.path
        )
        self._expect_tokens('{ policyType "MaxPlanesLowerBound" numPlanes')
        plane_count = self._read_token()
        self._expect_tokens("planes [")
        while not tokens.accept_token("]"):
            self._read_plane()
        self._expect_tokens("}")
        self._check_count("numPlanes", plane_count, len(self.vectors))
        if tokens.peek_token():
            self.raise_error(f"expected the end of the file, but found {self._read_token()[:40]!r}")

    def _read_plane(self) -> None:
        self._expect_tokens("{ action")
        self.add_action(self._read_token())
        self._expect_tokens("numEntries")
        entry_count = self._read_token()
        self._expect_tokens("entries [")
        self.vectors.append(np.full(self.model.num_states, -np.inf))
        while not self._tokens.accept_token("]"):
            self.set_entry([self._read_token(), self._read_token()])
        self._check_count("numEntries", entry_count, int(np.isfinite(self.vectors[-1]).sum()))
        self._expect_tokens("}")

    def _read_token(self) -> str:
        word = self._tokens.read_token("the rest of the policy")
        self.line = self._tokens.get_line()
        return word

    def _expect_tokens(self, expected: str) -> None:
        for word in expected.split():
            if (found := self._read_token()).lower() != word.lower():
                self.raise_error(f"expected {word}, but found {found[:40]!r}")

    def _check_count(self, name: str, stated: str, count: int) -> None:
        if stated != str(count):
            self.raise_error(f"{name} is {stated[:40]}, but the file has {count}")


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
            # SARSOP does not escape the path of the model, which is not needed.
            parser.Parse(re.sub(r'\bmodel="[^"\n]*"', "", content, count=1), True)
        except xml.parsers.expat.ExpatError as error:
            self.line = error.lineno + self._line_offset
            self.raise_error(f"malformed XML: {xml.parsers.expat.ErrorString(error.code)}")

    def _expect_attribute(
        self, attributes: dict[str, str], name: str, value: object, cause: str
    ) -> None:
        if attributes.get(name, str(value)).strip() != str(value):
            self.raise_error(f"{name} is {attributes[name][:40]}, but {cause}")

    def _expect_no_text(self) -> None:
        if text := "".join(self._text).strip():
            self.raise_error(f"the text {text[:40]!r} is in neither a Vector nor an Entry")

    def _open_element(self, name: str, attributes: dict[str, str]) -> None:
        self.line = self._parser.CurrentLineNumber + self._line_offset
        parent, state_count = (
            self._elements[-1][0] if self._elements else None,
            self.model.num_states,
        )
        if _PARENT_ELEMENTS.get(name, "") != parent:
            self.raise_error(f"unexpected element <{name[:40]}> in {parent or 'the file'}")
        self._expect_no_text()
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
        name, attributes, self.line = self._elements.pop()
        if name in ("Vector", "Entry"):
            (self.add_vector if name == "Vector" else self.set_entry)("".join(self._text).split())
        else:
            self._expect_no_text()
        self._text.clear()
        if name == "AlphaVector":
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
    """Reads a stationary policy for `model`, from a file of pomdp-solve, SARSOP or ZMDP.

    The content determines the format, whatever the suffix of `path`.

    Raises:
        FormatError: If the file is malformed, or its states or actions are not those of `model`.
    """
    check_model(model)
    if not model.is_stationary:
        raise ValueError("model changes with the step, but a policy file is stationary")
    text = read_text(path, MAX_BYTES)
    first = re.search(r"^[^\S\n]*([^#\s])", text, re.MULTILINE)
    readers = {"<": _XmlReader, "{": _PlanesReader}
    reader = readers.get(first[1] if first else "", _AlphaReader)(path, model)
    reader.parse_text(text)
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
