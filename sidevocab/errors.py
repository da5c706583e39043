"""Every error that a user can cause. Each message says what to do next."""


class SideVocabError(Exception):
    """The base of all errors that sidevocab raises on purpose."""


class ConfigError(SideVocabError, ValueError):
    """An option is unknown or out of range."""


class CorpusError(SideVocabError):
    """The text can't be read, or there is too little of it."""


class FileError(SideVocabError):
    """A file can't be opened, decoded or written."""


class TermError(SideVocabError):
    """A term, or a list of them, can't be used as it is."""


class PackError(SideVocabError):
    """A pack can't be read or written."""


class WrongBaseError(SideVocabError):
    """A pack was built for another model."""


class UnsupportedModelError(SideVocabError):
    """The model or its tokenizer isn't supported.

    Attributes:
        reason: What is wrong, without the model's name and the advice. It is the whole message
            unless one was given.
    """

    def __init__(self, message: str, *, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or message


class ExportError(SideVocabError):
    """A standalone model can't be exported, or wouldn't behave as the pack does."""


class BudgetError(SideVocabError):
    """No pack could be built that keeps the rise in loss within its limit."""


class UnknownIdError(SideVocabError):
    """A token id belongs neither to the base nor to a loaded pack. That id is its argument."""

    def __str__(self) -> str:
        return (
            f"Token id {self.args[0]} belongs neither to the base model nor to a loaded pack. "
            "Load the pack that made it, or encode the text again with vocab.tokenizer."
        )


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, to quote in a one-line message."""
    return str(error).strip().partition("\n")[0]
