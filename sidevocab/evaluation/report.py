"""What `evaluate` found. Shares and costs are percentages."""

import os
from importlib.resources import files
from pathlib import Path

from pydantic import Field

from sidevocab.config import Record
from sidevocab.errors import FileError
from sidevocab.files import OutputKind, write_file

REPORT_FILE = OutputKind("a report", suffixes=(".json", ".html"))

_POOR_NATS = 2.0
_FEWEST_SCORED_USES = 2


class Figure(Record):
    label: str
    base: float
    pack: float
    change: float | None = None
    interval: tuple[float, float] | None = None
    """Of `change`: 90%, from drawing the documents anew."""

    @classmethod
    def plain(cls, label: str, base: float, pack: float) -> "Figure":
        return cls(label=label, base=round(base, 1), pack=round(pack, 1))

    @classmethod
    def relative(
        cls, label: str, base: float, pack: float, *, interval: tuple[float, float] | None = None
    ) -> "Figure":
        digits, change = 0 if base > 100 else 4, round(100 * (pack / base - 1), 2) if base else None
        return cls(
            label=label,
            base=round(base, digits),
            pack=round(pack, digits),
            change=change,
            interval=interval,
        )

    @property
    def remark(self) -> str:
        spread = f" ({self.interval[0]:+.1f} to {self.interval[1]:+.1f})" if self.interval else ""
        return "" if self.change is None else f"{self.change:+.1f}%{spread}"


class Check(Record):
    label: str
    passed: bool | None
    """None if it couldn't be made."""
    detail: str


class TermReport(Record):
    text: str
    pieces: int
    uses: int
    tokens_saved: int
    scored_uses: int
    scored_tokens_saved: int
    cost: float | None
    """In nats a use, on the passages that were scored: for the term and the tokens next to it."""
    nearest: list[str]
    is_near_related: bool | None
    place: tuple[float, float]

    @property
    def is_poor(self) -> bool:
        is_dear = self.scored_uses >= _FEWEST_SCORED_USES and (self.cost or 0) > _POOR_NATS
        return is_dear or self.is_near_related is False


class Report(Record):
    title: str
    pack_digest: str
    checks: list[Check]
    figures: dict[str, Figure] = Field(default_factory=dict)
    terms: list[TermReport] = Field(default_factory=list)
    nats_elsewhere: float = 0.0
    """What the pack costs on the scored passages beyond the sum of its terms' costs."""
    landmarks: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """Some base tokens near the terms, and their places on the same map."""
    samples: list[list[tuple[list[str], str | None]]] = Field(default_factory=list)
    """Passages, as stretches of base tokens, each with the term that replaces it, if one does."""
    curves: dict[str, list[float]] = Field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return all(check.passed is not False for check in self.checks)

    @property
    def poor_terms(self) -> list[str]:
        """Those that cost over 2 nats a use, or that lie far from their related words."""
        return [term.text for term in self.terms if term.is_poor]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        try:
            return cls.model_validate_json(Path(path).expanduser().read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise FileError(
                f"{path} isn't a report. Write one with eval --out FILE.json."
            ) from error

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """As JSON, or as one page that needs no other file, by the suffix of `path`."""
        text = self.model_dump_json(indent=1)
        if Path(path).suffix.lower() == ".html":
            page = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
            # With no "<" in it, nothing in the data can end the element that holds it.
            text = page.replace("REPORT_DATA", self.model_dump_json().replace("<", "\\u003c"))
        write_file(Path(path), text, REPORT_FILE, overwrite=overwrite)
