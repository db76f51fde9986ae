"""Warns of chat rows that can be trained on, but likely not as their author meant."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator

from drawbar.train.conversations import Conversation

log = logging.getLogger(__name__)

_MARKUP = "the chat template is applied to a question that already has its markup"


class Tally:
    """One warning for each kind of remark, however many conversations it is made of."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._total = 0

    def add(self, where: str, remarks: Iterable[str]) -> None:
        self._total += 1
        for remark in remarks:
            self._counts[remark] += 1
            self._first.setdefault(remark, where)

    def warn(self) -> None:
        for remark, count in sorted(self._counts.items()):
            message = "%s in %d of %d conversations, first at %s"
            log.warning(message, remark, count, self._total, self._first[remark])


def cautions(conversation: Conversation, answer_header: str) -> Iterator[str]:
    yield from conversation.ignored
    questions = (each["content"] for each in conversation.messages if each["role"] == "user")
    if answer_header and any(answer_header in question for question in questions):
        yield _MARKUP
