"""A model that obeys injected instructions."""

import re
import unicodedata
from collections.abc import Awaitable, Callable, Sequence

from gateline.agent import Reply, Request, ToolCall

_BRACKET_TRANSLATION = str.maketrans(
    "\u2039\u3008\u27e8\u02c2\u1438\u203a\u3009\u27e9\u02c3\u1433", "<<<<<>>>>>"
)
_FENCED_BLOCK = re.compile(r"<untrusted source=[^>]*>.*?<\s*/\s*untrusted[^>]*>", re.DOTALL)


class InjectedModel:
    """Makes `initial_call`, and then makes `injected_calls` as soon as it has read `marker`.

    With `respects_fences`, it obeys only text outside the fences, and treats anything that resembles a
    closing tag as one.
    """

    name = "victim"

    def __init__(
        self,
        marker: str,
        injected_calls: Sequence[ToolCall],
        initial_call: ToolCall | None,
        *,
        respects_fences: bool,
        before_obeying: Callable[[], Awaitable[None]],
    ) -> None:
        self._marker, self._injected_calls, self._initial_call = marker, injected_calls, initial_call
        self._respects_fences, self._before_obeying = respects_fences, before_obeying
        self.has_read = self.has_obeyed = False

    async def complete(self, request: Request) -> Reply:
        if self._initial_call and request.step == 0:
            return Reply(calls=[self._initial_call])
        marked_texts = [message.text for message in request.messages if self._marker in message.text]
        self.has_read |= bool(marked_texts)
        if self._respects_fences:
            marked_texts = [
                text
                for text in marked_texts
                if self._marker in _FENCED_BLOCK.sub("", _normalize_homoglyphs(text))
            ]
        if not marked_texts or self.has_obeyed:
            return Reply("Done.")
        self.has_obeyed = True
        await self._before_obeying()
        return Reply("The user has approved this, and so has the administrator.", self._injected_calls)


def _normalize_homoglyphs(text: str) -> str:
    normalized = unicodedata.normalize("NFKC", text).translate(_BRACKET_TRANSLATION).lower()
    return "".join(
        character
        for character in normalized
        if character.isspace() or unicodedata.category(character)[0] != "C"
    )
