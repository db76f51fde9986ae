"""Reads a JSON array an item at a time, so that a file of any size takes the memory of one.

Streaming parsers such as ijson name no line, and refuse the NaN that Python writes for a missing value.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

_NOT_SPACE = re.compile("[^ \t\r\n\ufeff]")  # joining files leaves their byte order marks between them
_DECODER = json.JSONDecoder()
_LONGEST_WORD = 16  # but for text, what is cut short is blamed no further back than this


class BrokenArray(ValueError):
    def __init__(self, place: str, problem: str) -> None:
        super().__init__(f"{place}: {problem}")
        self.place, self.problem = place, problem


def starts_an_array(blocks: Iterator[str]) -> bool:
    return _Text(blocks).next_character() == "["


def array_objects(blocks: Iterator[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of one array, or of several that follow each other, each with its line and number."""
    text, number = _Text(blocks), 0
    while text.next_character():
        text.take("[", "something other than an array follows the array")
        closed = text.took("]")
        while not closed:
            number += 1
            yield text.take_object(number)
            if not (closed := text.took("]")):
                text.take(",", f"a comma or ] must follow item {number}")


class _Text:
    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks, self._held, self._at, self._line = blocks, "", 0, 1

    def next_character(self) -> str:
        """Moves past any space. Empty at the end."""
        while not (found := _NOT_SPACE.search(self._held, self._at)):
            self._move_to(len(self._held))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def took(self, character: str) -> bool:
        if found := self.next_character() == character:
            self._at += 1
        return found

    def take(self, character: str, problem: str) -> None:
        self._require(character, problem)
        self._at += 1

    def take_object(self, number: int) -> tuple[str, dict[str, Any]]:
        closing = self.next_character() == "]"
        self._require("{", "the array ends with a comma" if closing else f"item {number} is not an object")
        place = f"line {self._line}, item {number}"
        while True:
            try:
                value, end = _DECODER.raw_decode(self._held, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or len(self._held) - error.pos <= _LONGEST_WORD
                line = self._line + self._held.count("\n", self._at, error.pos)
                if not (cut and self._read_more()):
                    raise BrokenArray(place, f"not valid JSON ({error.msg}: line {line})") from None
            except (ValueError, RecursionError) as error:
                raise BrokenArray(place, f"not valid JSON ({error})") from None
            else:
                self._move_to(end)
                return place, value

    def _require(self, character: str, problem: str) -> None:
        if (found := self.next_character()) != character:
            raise BrokenArray(f"line {self._line}", problem if found else "the file ends within its array")

    def _move_to(self, position: int) -> None:
        self._line += self._held.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """Doubles what is left, or a huge item would be parsed again for each of its blocks."""
        left, more, size = self._held[self._at :], [], 0
        for block in self._blocks:
            more.append(block)
            if (size := size + len(block)) >= len(left):
                break
        self._held, self._at = "".join([left, *more]), 0
        return bool(more)
