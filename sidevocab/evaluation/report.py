"""The result of `evaluate`, which can be saved as JSON or as a web page."""

import json
import os
from importlib.resources import files
from pathlib import Path
from typing import Literal

from pydantic import Field

from sidevocab.config import Record
from sidevocab.errors import FileError
from sidevocab.files import OutputKind, user_path, write_file

REPORT_FILE = OutputKind("a report", suffixes=(".json", ".html"), is_private=True)

MendMethod = Literal["prune", "pull", "retrain"]
"""What `mend` can do about a report's poor terms."""

MAX_TERM_NATS = 2.0
_MIN_SCORED_USES = 2


class Figure(Record):
    """One quantity, measured for the base and for the pack.

    Attributes:
        label: What was measured, for display.
        base: The base's value.
        pack: The value with the pack active.
        change: How far `pack` is above `base`, in percent. It is None if `base` is 0, or if the
            values are themselves shares or averages.
        interval: For a loss, a 90% interval for `change`, from a bootstrap over documents. It is
            None with fewer than two documents.
        pasted: For the figure on meanings, the base's value with each meaning pasted in.
    """

    label: str
    base: float
    pack: float
    change: float | None = None
    interval: tuple[float, float] | None = None
    pasted: float | None = None

    @property
    def change_text(self) -> str:
        """The change and its interval, as in "+1.2% (+0.8 to +1.5)", or the pasted value."""
        if self.change is None:
            return "" if self.pasted is None else f"{self.pasted:g} with it pasted in"
        if self.interval is None:
            return f"{self.change:+.1f}%"
        low, high = self.interval
        return f"{self.change:+.1f}% ({low:+.1f} to {high:+.1f})"


class Check(Record):
    """The outcome of one release check.

    Attributes:
        label: What was checked, for display.
        passed: Whether the pack passed, or None if there were too few cases to tell. A check
            that doesn't apply to a pack isn't listed.
        detail: What was found, or what the check needs in order to run.
    """

    label: str
    passed: bool | None
    detail: str


class TermReport(Record):
    """How many tokens one term saves, how much it raises the loss, and where its embedding lies.

    Attributes:
        text: The term.
        pieces: How many subwords it replaces, in its first form.
        uses: How often it occurs in the documents.
        tokens_saved: How many tokens those uses save.
        scored_uses: How many of its uses were scored, in the passages that the model read.
        scored_tokens_saved: How many tokens the scored uses save.
        cost: How much it raises the loss, in nats a use, or None if no use was scored. For a
            causal model this counts the term and the four tokens after it, and for a masked
            model its two neighbours. For any other it is its share of its passage's rise.
        max_cost: The limit for `cost`: 2 nats, or 0.1 of a sentence embedding's cosine.
        nearest: The base tokens whose embeddings are nearest to its own, by cosine similarity.
        is_near_related: Whether at most a tenth of the base's tokens are nearer to it than its
            related words are. Without such words, its own subwords stand in. It is None for a
            control term, and if the base knows none of these.
        place: Its embedding, projected onto the two principal components of the report's map.
    """

    text: str
    pieces: int
    uses: int
    tokens_saved: int
    scored_uses: int
    scored_tokens_saved: int
    cost: float | None
    max_cost: float = MAX_TERM_NATS
    nearest: list[str]
    is_near_related: bool | None
    place: tuple[float, float]

    @property
    def is_poor(self) -> bool:
        """Whether `cost` is over `max_cost` on two or more uses, or related words are far off."""
        is_costly = self.scored_uses >= _MIN_SCORED_USES and (self.cost or 0) > self.max_cost
        return is_costly or self.is_near_related is False


class Report(Record):
    """What `evaluate` measured and checked.

    A pack whose weights aren't finite can't be run, so its report has only that failed check.

    Attributes:
        title: A one-line description of the pack.
        pack_digest: The pack's digest, by which `mend` knows that the report is of that pack.
        checks: The release checks.
        figures: The measurements, by name. They are `tokens`, `per_term` and `unknown` for token
            counts, `domain` and `ordinary` for the loss, `cloze` for terms predicted, and
            `reading_speed`. A causal model adds `long` for the loss on long passages, `copied`,
            `recalled`, `terms_sampled`, `writing_speed`, `terms_written`, `terms_written_outside`,
            `repetition`, and `drafting_speed` for exact use, which is all that an exact pack has.
            A masked model adds `neighbours`, and a sentence encoder `bare_terms`, `retrieval` and
            `retrieval_old_index`. A pack that teaches meanings has `meanings`. One that couldn't be
            measured is left out.
        terms: A report on each term in use that is one token.
        unlearned: The terms whose meanings were checked, and weren't learned.
        nats_elsewhere: How much the pack raises the loss on the domain's passages, beyond what
            is attributed to its terms.
        landmarks: Some base tokens near the terms, with their places on the terms' map.
        samples: Up to three passages of the documents, each as spans. A span has the texts of
            some base tokens, and the term that replaces them or None.
        curves: The loss curve of each stage of the pack's training.
    """

    title: str
    pack_digest: str
    checks: list[Check]
    figures: dict[str, Figure] = Field(default_factory=dict)
    terms: list[TermReport] = Field(default_factory=list)
    unlearned: list[str] = Field(default_factory=list)
    nats_elsewhere: float = 0.0
    landmarks: dict[str, tuple[float, float]] = Field(default_factory=dict)
    samples: list[list[tuple[list[str], str | None]]] = Field(default_factory=list)
    curves: dict[str, list[float]] = Field(default_factory=dict)

    @property
    def passed(self) -> bool:
        """Whether every check passed. One with too few cases to tell hasn't."""
        return all(check.passed for check in self.checks)

    @property
    def verdict(self) -> str:
        """The outcome in one sentence, with the gain in meanings and any loss in recall."""
        failed, undecided = (
            ", ".join(f'"{check.label}"' for check in self.checks if check.passed is outcome)
            for outcome in (False, None)
        )
        outcome = "The pack passed every check"
        if failed:
            outcome = f"The pack failed {failed}"
        elif undecided:
            outcome = f"The pack hasn't passed: there were too few cases to check {undecided}"
        if meanings := self.figures.get("meanings"):
            outcome += (
                f"; on its terms' meanings the model scores {meanings.pack:.0f}%, against "
                f"{meanings.base:.0f}% plain and {meanings.pasted:.0f}% with them pasted in"
            )
        if self.unlearned:
            outcome += f", and it didn't learn {len(self.unlearned):,} of them"
        recalled = self.figures.get("recalled")
        if recalled and recalled.pack < recalled.base:
            outcome += (
                f"; it recalls {recalled.pack:.0f}% of the terms that it is asked for, and the "
                f"base {recalled.base:.0f}%"
            )
        return f"{outcome}."

    @property
    def poor_terms(self) -> list[str]:
        """The terms that `mend` would deal with. See `TermReport.is_poor`."""
        return [term.text for term in self.terms if term.is_poor]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Read a saved report.

        Args:
            path: A `.json` file that `save` or `sidevocab eval` wrote.

        Returns:
            The report.

        Raises:
            FileError: If the file can't be read, or isn't a report.
        """
        try:
            return cls.model_validate_json(user_path(path).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise FileError(
                f"{path} isn't a report. Write one with eval --out FILE.json."
            ) from error

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the report to a file. Both formats quote the passages in `samples`.

        Args:
            path: A `.json` file, or a `.html` file for a page that needs no other file.
            overwrite: Whether to replace a file that exists.

        Raises:
            FileError: If `path` has another suffix, is in the folder of a pack or an export,
                exists without `overwrite`, or can't be written.
        """
        is_page = Path(path).suffix.lower() == ".html"
        text = self._as_page() if is_page else self.model_dump_json(indent=1)
        write_file(user_path(path), text, REPORT_FILE, overwrite=overwrite)

    def _as_page(self) -> str:
        template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
        data = json.dumps(json.loads(self.model_dump_json()) | {"verdict": self.verdict})
        # With no "<" in it, nothing in the data can end the element that holds it.
        return template.replace("REPORT_DATA", data.replace("<", "\\u003c"))
