"""The messages on which a stage's own code failed. They wait in its state until a redelivery succeeds."""

import re
from collections import Counter

from msgspec import Struct

from gateline.stream.processor import ProcessorContext

QUARANTINE_PREFIX = "quarantined/"

_REF = re.compile(r'"ref":"([^"]*)"')


class QuarantinedMessage(Struct):
    topic: str
    text: str

    @property
    def ref(self) -> str | None:
        """The call that it is about. It is found without decoding, since decoding may be what fails."""
        return match[1] if (match := _REF.search(self.text)) else None


def add_message(message: QuarantinedMessage, context: ProcessorContext) -> None:
    # Keys sort in delivery order.
    earlier_keys = context.state.list_keys(QUARANTINE_PREFIX)
    number = int(earlier_keys[-1].removeprefix(QUARANTINE_PREFIX)) + 1 if earlier_keys else 0
    context.state.put_value(f"{QUARANTINE_PREFIX}{number:015d}", message)
    context.memo.pop(QUARANTINE_PREFIX, None)


def count_by_topic_and_ref(context: ProcessorContext) -> Counter[tuple[str, str | None]]:
    counts: Counter[tuple[str, str | None]] | None = context.memo.get(QUARANTINE_PREFIX)
    if counts is None:
        messages = (
            context.state.load_value(key, QuarantinedMessage)
            for key in context.state.list_keys(QUARANTINE_PREFIX)
        )
        counts = context.memo[QUARANTINE_PREFIX] = Counter(
            (message.topic, message.ref) for message in messages if message
        )
    return counts
