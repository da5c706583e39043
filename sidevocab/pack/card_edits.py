"""Keeping what people write in a model card, while its generated lines stay up to date.

Cards are edited as lines of text. A round trip through YAML would drop comments and reformat them.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import ModelCard

from sidevocab.pack.card import SUMMARY_LABELS

_GENERATED_LINE = re.compile(
    r"""(?P<base>base_model: "[^"]*")"""
    r"|(?P<relation>base_model_relation: adapter)"
    r"|(?P<title># A sidevocab pack for (a local \S+ model|\S+))"
    rf"|(?P<summary>- \*\*({'|'.join(SUMMARY_LABELS)}):\*\* .*)"
    r"""|(?P<example>vocab = sidevocab\.from_pretrained\("[^"]*"(, model="the base's folder")?\))"""
    r"|(?P<terms>- (?P<fence>`+) .* (?P=fence))"
)


class EditedCard(NamedTuple):
    """A model card that somebody has edited, and the resolved folder that it was read from."""

    text: str
    folder: Path


def own_lines(text: str) -> list[str]:
    """Return the lines of a card that aren't generated anew each time."""
    return [line for line in _lines(text) if not _kind_of(line)]


def is_edited(text: str, generated: str) -> bool:
    """Return whether a card differs from the `generated` one in more than being out of date."""
    return bool(text.strip()) and refreshed(text, generated) != generated


def refreshed(text: str, generated: str) -> str:
    """Return an edited card with each kind of generated line as it is in `generated`."""
    pending: dict[str | None, list[str]] = defaultdict(list)
    for line in _lines(generated):
        pending[_kind_of(line)].append(line)
    lines = []
    for line in _lines(text):
        kind = _kind_of(line)
        if kind and kind in pending:
            lines += pending[kind]
            pending[kind] = []
        else:
            lines.append(line)
    return "\n".join(lines)


def joined(readme: str, card: str) -> str:
    """Return `card` with the metadata and text of a `readme` that was there before any pack."""
    if not readme.lstrip().startswith("---"):
        readme = f"---\n{{}}\n---\n{readme}"
    theirs, ours = ModelCard(readme), ModelCard(card)
    for key, value in theirs.data.to_dict().items():
        if ours.data.get(key) is None:
            ours.data[key] = value
    ours.text = theirs.text + ours.text
    return ours.content


def _lines(text: str) -> list[str]:
    return text.replace("\r\n", "\n").split("\n")


def _kind_of(line: str) -> str | None:
    match = _GENERATED_LINE.fullmatch(line.rstrip())
    return match.lastgroup if match else None
