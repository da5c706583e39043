"""The job that turns one choice's ids into its reply: text, stop strings, parts and logprobs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from transformers import GenerationConfig

from sidevocab.generation.batching.job import GenerationJob
from sidevocab.serving.catalog import ServedModel
from sidevocab.serving.chats import Chat
from sidevocab.serving.logprobs import Scored, Scorer
from sidevocab.serving.parsing import TOKEN_MARK, Parts, with_marks
from sidevocab.tokenization.decoding import TextPiece, TextPieces


@dataclass
class Delta:
    """More of one choice. The last for each choice has a `finish_reason`, or an `error`."""

    choice: int
    parts: Parts = field(default_factory=Parts)
    logprobs: list[Scored] = field(default_factory=list)
    finish_reason: str | None = None
    error: Exception | None = None


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.held, self.has_stopped = stops, "", False

    def feed(self, text: str) -> str:
        """Take more text, and return what can be shown now."""
        text = self.held + text
        # The one that ends first counts, so that it doesn't matter how the text came in pieces.
        ends = [(at + len(stop), at) for stop in self.stops if (at := text.find(stop)) >= 0]
        if ends:
            self.held, self.has_stopped = "", True
            return text[: min(ends)[1]]
        starts = (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self.stops))
        shown = next(starts, len(text))
        self.held = text[shown:]
        return text[:shown]

    def flush(self) -> str:
        """Return what was held back."""
        text, self.held = self.held, ""
        return text


class TextJob(GenerationJob):
    """Writes one choice of a reply, and sends it on.

    Args:
        choice: Its index.
        model: The model that the request named.
        prompt: Its ids.
        config: Its own settings. With `max_new_tokens` of 0, it only reads the prompt.
        send: Is given each `Delta`, on the model's thread.
        after: The ids that its text follows.
        stops: The stop strings.
        streams: Whether to send the text as it comes.
        chat: How to read the reply, if it is to a chat.
        scorer: Is one of its logits processors, if logprobs are asked for.
        echo: What to put before the text.
    """

    def __init__(
        self,
        choice: int,
        model: ServedModel,
        prompt: list[int],
        config: GenerationConfig,
        send: Callable[[Delta], object],
        *,
        after: list[int],
        stops: list[str],
        streams: bool,
        chat: Chat | None,
        scorer: Scorer | None,
        echo: str,
    ) -> None:
        super().__init__(prompt, model.selection, config)
        self._writes, config.max_new_tokens = config.max_new_tokens > 0, config.max_new_tokens or 1
        self._model, self._send, self._streams = model, send, streams
        self._pieces = TextPieces(model.tokenizer, after, skip_special_tokens=True)
        self._parser = chat.parser() if chat else None
        self._tags = chat.tags if chat and self._parser else {}
        self._names = model.hidden_tokens | self._tags
        self._filter = StopFilter([*stops, *with_marks(stops, self._names.values())])
        self._scorer, self._scores_the_end = scorer, chat is None
        self._hidden: set[str] = set()
        self._unsent, self._has_called = Delta(choice, Parts(echo)), False

    def append(self, token: int) -> None:
        if not self._writes:
            return
        super().append(token)
        is_end = token in self._model.end_ids
        if self._scorer and (self._scores_the_end or not is_end):
            self._scorer.append(token)
        text = "" if is_end else _text_of(self._pieces.append(token))
        if name := self._names.get(token):
            is_hidden = token in self._model.hidden_tokens
            self._take(self._filter.feed(text if is_hidden else text.removesuffix(name)))
            self._take_control(name + TOKEN_MARK, is_hidden=is_hidden, is_end=is_end)
        else:
            self._take(self._filter.feed(text))
        if self._streams and self._unsent.parts:
            self._send_on()
        self.is_stopped |= self._has_ended()

    def finish(self) -> None:
        super().finish()
        with self.keeping_errors():
            rest = "" if self.is_stopped else self._filter.feed(_text_of(self._pieces.finish()))
            self._take(rest + self._filter.flush(), is_last=True)
        has_ended = self._has_ended() or any(i in self._model.end_ids for i in self.tokens[-1:])
        reason = "tool_calls" if self._has_called else "stop"
        self._unsent.finish_reason = reason if has_ended else "length"
        self._unsent.error = self.error
        self._send_on()

    def _has_ended(self) -> bool:
        return self._filter.has_stopped or bool(self._parser and self._parser.is_done)

    def _take_control(self, marked: str, *, is_hidden: bool, is_end: bool) -> None:
        """Only a stop string that holds all of a control token can match it."""
        if self._filter.has_stopped:
            return
        if is_hidden:
            self._hidden.add(marked)
        if any(marked in stop for stop in self._filter.stops):
            self._take(self._filter.feed(marked))
            if is_end and self._filter.has_stopped:  # It may close a tool call.
                self._take(marked)
        else:
            self._take(self._filter.flush() + marked)

    def _take(self, text: str, *, is_last: bool = False) -> None:
        if self._parser:
            parts = self._parser.feed(self._shown(text, kept=self._tags.values()), is_last=is_last)
        else:
            parts = Parts(text)
        parts.content, parts.reasoning = map(self._unmarked, (parts.content, parts.reasoning))
        self._has_called |= bool(parts.calls)
        self._unsent.parts.extend(parts)

    def _shown(self, text: str, kept: Collection[str] = ()) -> str:
        for marked in self._hidden:
            if marked[:-1] not in kept:
                text = text.replace(marked, "")
        return text

    def _unmarked(self, text: str) -> str:
        return self._shown(text).replace(TOKEN_MARK, "")

    def _send_on(self) -> None:
        delta, self._unsent = self._unsent, Delta(self._unsent.choice)
        if self._scorer:
            delta.logprobs, self._scorer.scored = self._scorer.scored, []
        self._send(delta)


def _text_of(piece: TextPiece | None) -> str:
    """Return the text without any mark, so that a model can't spell what a control token gives."""
    return piece.text.replace(TOKEN_MARK, "") if piece else ""
