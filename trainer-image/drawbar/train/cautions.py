"""Warns of chat rows that can be trained on, but likely not as their author meant."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from drawbar.train.conversations import Conversation
from drawbar.train.rows import bad_data

log = logging.getLogger(__name__)

_MARKUP = "the chat template is applied to a question that already has its markup"
_SWITCHED_OFF = "%d of %d conversations are left out, as all their answers are switched off"
_SHORTENED = "sequenceLength %d cuts %d of %d conversations short, and leaves out %d with nothing to learn"


@dataclass
class Tally:
    """One warning for each kind of remark, however many conversations it is made of."""

    total: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    first: dict[str, str] = field(default_factory=dict)

    def add(self, where: str, remarks: Iterable[str]) -> None:
        self.total += 1
        for remark in remarks:
            self._count(remark, 1, where)

    def extend(self, later: "Tally") -> None:
        self.total += later.total
        for remark, count in later.counts.items():
            self._count(remark, count, later.first[remark])

    def warn(self) -> None:
        for remark, count in sorted(self.counts.items()):
            message = "%s in %d of %d conversations, first at %s"
            log.warning(message, remark, count, self.total, self.first[remark])

    def _count(self, remark: str, count: int, where: str) -> None:
        self.counts[remark] = self.counts.get(remark, 0) + count
        self.first.setdefault(remark, where)


@dataclass
class Losses:
    """What tokenizing has left out of the conversations."""

    cut: int = 0
    dropped: int = 0  # whose answers begin too late
    switched_off: int = 0  # with no answer to learn at any length
    last: str = ""  # where the last conversation is
    omissions: Tally = field(default_factory=Tally)

    def extend(self, later: "Losses") -> None:
        self.cut += later.cut
        self.dropped += later.dropped
        self.switched_off += later.switched_off
        self.last = later.last or self.last
        self.omissions.extend(later.omissions)

    def report(self, length: int) -> None:
        total = self.omissions.total
        if 0 < self.dropped + self.switched_off == total:
            why = f"within sequenceLength ({length})" if self.dropped else "that is not switched off"
            raise bad_data(self.last, f"like all the rows before it, has no answer to learn {why}")
        if self.switched_off:
            log.warning(_SWITCHED_OFF, self.switched_off, total)
        if self.cut or self.dropped:
            log.warning(_SHORTENED, length, self.cut, total, self.dropped)
        self.omissions.warn()


def cautions(conversation: Conversation, answer_header: str) -> Iterator[str]:
    yield from conversation.ignored
    questions = (each["content"] for each in conversation.messages if each["role"] == "user")
    if answer_header and any(answer_header in question for question in questions):
        yield _MARKUP
