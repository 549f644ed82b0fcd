"""Reads a text file, and splits a `.pomdp` file into tokens."""

import bisect
import math
import os
import pathlib
import re
from typing import NoReturn

NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
INDEX = re.compile(r"[0-9]{1,40}")
_LOOKAHEAD = 3

type PathLike = str | os.PathLike[str]


class FormatError(ValueError):
    """A model file or policy file that cannot be read. The message gives the line and the cause."""


def raise_format_error(path: PathLike, line: int, cause: str) -> NoReturn:
    """Raises `FormatError` for `line` of the file at `path`."""
    raise FormatError(f"{path}, line {line}: {cause}") from None


def read_text(path: PathLike, max_bytes: int) -> str:
    """Reads UTF-8 text of at most `max_bytes`. Bytes that are not UTF-8 become U+FFFD."""
    path = pathlib.Path(path)
    if (size := path.stat().st_size) > max_bytes:
        raise FormatError(f"{path} has {size:,} bytes, and the limit is {max_bytes:,}")
    return path.read_text(encoding="utf-8-sig", errors="replace")


class Tokens:
    """A cursor over the tokens of `text`, without its comments."""

    def __init__(self, text: str, path: PathLike) -> None:
        self.path, self.position = path, 0
        self.words: list[str] = []
        self._line_ends: list[int] = []
        for line in text.replace(":", " : ").replace("*", " * ").split("\n"):
            self.words += line.partition("#")[0].split()
            self._line_ends.append(len(self.words))
        self.words += [""] * _LOOKAHEAD

    def get_line(self, position: int | None = None) -> int:
        """The line of the token at `position`, by default the last one consumed."""
        position = self.position - 1 if position is None else position
        return bisect.bisect_right(self._line_ends, position) + 1

    def raise_error(self, cause: str, position: int | None = None) -> NoReturn:
        """Raises `FormatError` at `get_line(position)`."""
        raise_format_error(self.path, self.get_line(position), cause)

    def peek_token(self, offset: int = 0) -> str:
        """The token `offset` after the next one, or an empty string past the end."""
        return self.words[self.position + offset]

    def read_token(self, expected: str) -> str:
        """Consumes the next token. `expected` describes it for the error at the end of the file."""
        if not (word := self.words[self.position]):
            self.raise_error(f"the file ends where {expected} should follow")
        self.position += 1
        return word

    def accept_token(self, word: str) -> bool:
        """Consumes the next token if it is `word` in any letter case. Returns whether it was."""
        matches = self.words[self.position].lower() == word
        self.position += matches
        return matches

    def is_at_statement(self) -> bool:
        """Whether a statement, or the end of the file, comes next."""
        first, second, third = self.words[self.position : self.position + _LOOKAHEAD]
        if third == ":" and first.lower() == "start":
            return second.lower() in ("include", "exclude")
        return not first or second == ":"

    def read_names(self) -> list[str]:
        """Consumes the tokens up to the next statement."""
        names = []
        while not self.is_at_statement():
            names.append(self.read_token("a name"))
        return names

    def read_number(self, *, is_probability: bool = False, index: int = 0, count: int = 1) -> float:
        """Consumes a finite number, which is number `index` of `count` that are expected."""
        if self.is_at_statement():
            self.raise_error(f"expected {count} number{'s' * (count > 1)}, but found {index}")
        word = self.read_token("a number")
        if word in ("+", "-") and not self.is_at_statement():
            word += self.read_token("a number")
        if not NUMBER.fullmatch(word) or not math.isfinite(value := float(word)):
            self.raise_error(f"expected a number such as 0.25, but found {word[:40]!r}")
        if is_probability and value < 0:
            self.raise_error(f"the probability {word} is negative")
        return value
