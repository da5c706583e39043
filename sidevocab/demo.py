"""What the demo builds on: a small model, and real text that every Python install has."""

from pydoc_data.topics import topics
from typing import Any

import regex

MODEL = "HuggingFaceTB/SmolLM2-135M"
OPTIONS: dict[str, Any] = {"tokens": 40_000, "max_cost": 5.0}
SAMPLE = "A user-defined function returns the value of the expression list in its return statement."
PROMPT = "When an exception is raised in the"

_DOCUMENT_CHARACTERS = 800


def language_reference() -> list[str]:
    """The prose of Python's language reference. Topics quote each other; a paragraph comes once."""
    paragraphs = (
        " ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")
    )
    documents = [""]
    for paragraph in dict.fromkeys(paragraphs):
        if len(regex.findall(r"\p{L}", paragraph)) > 0.6 * len(paragraph):  # Not a table or code.
            if len(documents[-1]) > _DOCUMENT_CHARACTERS:
                documents.append("")
            documents[-1] += f"{paragraph}\n"
    return documents
