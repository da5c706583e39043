"""The text of a record: which column holds it, and how a chat becomes one."""

import logging
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from sidevocab.errors import CorpusError
from sidevocab.readers.sources import Document
from sidevocab.readers.spreadsheets import column_index, listing, same_name

logger = logging.getLogger(__name__)

TEXT_COLUMNS = "text", "content", "body", "document", "abstract", "sentence"
_CHAT_COLUMNS = "messages", "conversations", "conversation"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_ADVICE = "Name the one with the text with --column (read_documents(..., column=...))."

Name = TypeVar("Name", bound=Hashable)


class NoTextColumn(CorpusError):
    """A table or a record has no column of text."""


class TextColumn:
    """Picks the column with the text, and logs each choice once, however many files share it.

    Args:
        column: The name or the number from 1 that the user gave, if any.
    """

    def __init__(self, column: str | int | None = None) -> None:
        self.column = column
        self._told: set[Hashable] = set()

    def is_named(self, cell: str) -> bool:
        """Return whether a header's cell names a column that could be picked."""
        wanted = TEXT_COLUMNS if self.column is None else [self.column]
        return column_index(self.column) is None and any(same_name(cell, name) for name in wanted)

    def among(self, names: Sequence[Name], place: object) -> Name:
        """Return the one of `names` that holds the text. `place` is what the log calls the table.

        Raises:
            CorpusError: If there is no such column, or several could be meant.
        """
        name = self._choose(names)
        is_evident = len(names) == 1 and str(name).strip().casefold() in TEXT_COLUMNS
        if not (is_evident or name in self._told):
            self._told.add(name)
            others = [other for other in names if other != name]
            skipped = f" Skipped: {listing(others)}." if others else ""
            logger.warning("%s: reading the column %s.%s", place, listing([name]), skipped)
        return name

    def texts(self, records: Iterable[object], place: object) -> Iterator[str]:
        """Yield the text of each string, record or chat, and log how many records have none.

        Raises:
            CorpusError: If a record has no text column, or if that is empty in all of them.
        """
        names: tuple[Hashable, ...] | None = None
        name: Hashable = None
        record_count = empty_count = 0
        for record in records:
            if not isinstance(record, Mapping):
                yield _text_of(record)
                continue
            if tuple(record) != names:
                names = tuple(record)
                name = self.among(names, place)
            text = "" if record[name] is None else _text_of(record[name])
            record_count += 1
            empty_count += not text.strip()
            yield text
        if empty_count and empty_count == record_count:
            raise CorpusError(f"The column {listing([name])} is empty. {_ADVICE}")
        if empty_count:
            message = "%s: skipped %d of %d records, in which %s is empty."
            logger.warning(message, place, empty_count, record_count, listing([name]))

    def _choose(self, names: Sequence[Name]) -> Name:
        wanted = "text" if self.column is None else self.column
        found = [name for name in names if same_name(name, wanted)]
        index = column_index(self.column)
        if not found and index is not None and 0 <= index < len(names):
            found = [names[index]]
        if not found and self.column is None:
            known = TEXT_COLUMNS + _CHAT_COLUMNS
            found = [name for name in names if str(name).strip().casefold() in known]
            if len(names) == 1 and not same_name(names[0], "id"):
                found = [names[0]]
        if len(found) > 1:
            raise CorpusError(f"Any of the columns {listing(found)} could be meant. {_ADVICE}")
        if not found:
            raise NoTextColumn(f"There is no column {wanted!r} among {listing(names)}. {_ADVICE}")
        return found[0]


def is_message(value: object) -> bool:
    """Return whether a value is one turn of a chat, in OpenAI's or ShareGPT's format."""
    return isinstance(value, Mapping) and ("role" in value or {"from", "value"} <= value.keys())


def _text_of(value: object) -> str:
    """Return a string itself, or what is said in a chat, without its images and calls."""
    if isinstance(value, str):
        return value
    if isinstance(value, Iterable) and not isinstance(value, bytes | Mapping):
        messages = list(value)
        if all(map(is_message, messages)):
            said = ((_role_of(message), "\n".join(_said_in(message))) for message in messages)
            return Document.of_chat(
                [{"role": role, "content": text} for role, text in said if text]
            )
    raise CorpusError(f"Each document must be a string or a list of messages, not {value!r:.60}.")


def _role_of(message: Mapping[str, object]) -> str:
    role = str(message.get("role", message.get("from"))).casefold()
    return _SHAREGPT_ROLES.get(role, role)


def _said_in(message: Mapping[str, object]) -> Iterator[str]:
    content = message.get("content", message.get("value"))
    is_parts = isinstance(content, Iterable) and not isinstance(content, str | Mapping)
    for part in content if is_parts else [content]:  # type: ignore[attr-defined]
        text = part.get("text") if isinstance(part, Mapping) else part
        if isinstance(text, str) and text:
            yield text
