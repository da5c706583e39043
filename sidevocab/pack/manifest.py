"""The records of a pack: its base, its versions and what was measured.

These classes are pack.json, so their field names are the file format.
"""

from typing import Literal

from pydantic import Field

from sidevocab.config import BuildConfig, Record, Table
from sidevocab.errors import PackError
from sidevocab.model.drafter import MAX_TOKENS
from sidevocab.pack.fingerprint import BaseFingerprint

MAX_VERSIONS = 1000
MAX_PARTS = 64

# The limits that `Fidelity.verdicts` describes.
_MAX_COPYING_DROP = 5.0
MIN_RECALL_RATIO = 0.75
MAX_TERM_RATE_RATIO = 1.5
_NEGLIGIBLE_TERM_RATE = 0.1
_MIN_TOKENS_FOR_NEGLIGIBLE = 1000

MIN_CASES = 15
"""With fewer cases than this, such as uses of terms, a check is undecided."""

MIN_SCORED_TOKENS = 50
"""With fewer tokens than this to measure the loss on, a check is undecided."""

BYTES_PER_USE = 200
"""Without a corpus, real text is assumed to have one term in this many bytes."""


def dilution(size: int, term_uses: int) -> float:
    """Return the factor that scales a rise in loss on `size` bytes to real text's term density."""
    return min(1, size / max(1, term_uses) / BYTES_PER_USE)


class Measure(Record):
    """How a pack compares with its base on one sample of text.

    Attributes:
        bytes: The size of the sample, in UTF-8.
        term_uses: How many times the pack's terms occur in it.
        tokens_saved: How many fewer tokens the pack needs for it, in percent.
        cost: The relative rise in the loss, in percent.
        cost_error: The standard error of `cost`. It is 0 if the sample is too small to have one.
        read_only_cost: The same rise when terms are in the input, but only base tokens are
            predicted.
    """

    bytes: int
    term_uses: int
    tokens_saved: float
    cost: float
    cost_error: float
    read_only_cost: float

    @property
    def is_telling(self) -> bool:
        """Whether the sample is large enough for `cost` to be checked against a limit."""
        return True

    @property
    def cost_text(self) -> str:
        """The rise in loss with its standard error, as in "+1.2% ± 0.3"."""
        if self.cost and not self.cost_error:
            return f"{self.cost:+.1f}%, with an unknown error"
        return f"{self.cost:+.1f}% ± {self.cost_error:.{1 if self.cost_error >= 0.1 else 2}f}"


class CausalMeasure(Measure):
    """A `Measure` on a causal model, whose loss is in bits per byte.

    Attributes:
        base_bits_per_byte: The loss without the pack.
        pack_bits_per_byte: The loss with it.
        lead: Unused, and 0 since format 2. Earlier releases lowered a term's logit by this many
            nats for each token that it saves, when sampling from a format 1 pack.
    """

    base_bits_per_byte: float
    pack_bits_per_byte: float
    lead: float = 0.0


class Neighbours(Record):
    """The loss on masked tokens next to a term, with the softmax over base tokens only.

    Attributes:
        masked_tokens: How many there were.
        base_loss: The mean loss on them without the pack, in nats.
        pack_loss: The same with the pack.
    """

    masked_tokens: int
    base_loss: float
    pack_loss: float


class MaskedMeasure(Measure):
    """A `Measure` on a masked model, whose loss is on masked base tokens all over the text.

    Attributes:
        masked_tokens: How many base tokens were masked. They are the same on both sides.
        base_loss: The mean loss on them without the pack, in nats.
        pack_loss: The same with the pack.
        neighbours: The loss next to terms. It is None in format 1, where no other token of the
            domain's text was masked, so that the figures above are the neighbours'.
        masked_terms: How many terms were masked.
        term_accuracy: How often the likeliest token for a masked term is that term, in percent.
        base_unknowns: How many unknown tokens the sample has without the pack.
        pack_unknowns: How many it has with the pack.
    """

    masked_tokens: int
    base_loss: float
    pack_loss: float
    neighbours: Neighbours | None = None
    masked_terms: int
    term_accuracy: float
    base_unknowns: int
    pack_unknowns: int

    @property
    def is_telling(self) -> bool:
        """Whether enough tokens were masked for `cost` to be checked against a limit."""
        return self.masked_tokens >= MIN_SCORED_TOKENS


class ReadoutMeasure(Measure):
    """A `Measure` on a model with neither a causal nor a masked head, against the base's output.

    Attributes:
        output: For an "embedding", `cost` is 1 minus the mean cosine similarity to the base's, in
            percent. For an encoder-decoder's "text", the loss is on what the base generates.
    """

    output: Literal["embedding", "text"]


class Rate(Record):
    """How often something happens with the base and with the pack.

    Attributes:
        base: The percentage without the pack.
        pack: The percentage with it.
        trials: The number of cases on each side.
    """

    base: float
    pack: float
    trials: int

    @property
    def most_hits(self) -> float:
        """In how many cases it happened, on the side where it happened most."""
        return max(self.base, self.pack) * self.trials / 100

    @property
    def base_at_most(self) -> float:
        """The base's percentage plus its standard error, for something that is rare."""
        return self.base + (100 * self.base / max(1, self.trials)) ** 0.5

    def __str__(self) -> str:
        return f"{self.pack:.1f}% of {self.trials:,}, against the base's {self.base:.1f}%"


class Fidelity(Record):
    """How reliably a causal model with merged terms reproduces them.

    Attributes:
        copied: The terms that greedy search gets right when it repeats a passage.
        recalled: The terms that it recalls when it is asked for them in other words. A build
            measures this by teacher forcing, in the prompts that it chooses terms by, so it is
            optimistic. `Training.recall` is the figure to trust.
        written: The share of tokens that are terms, in text that the base generated. The pack's
            figure is the mean probability of a term at the same positions.
    """

    copied: Rate
    recalled: Rate
    written: Rate

    @property
    def verdicts(self) -> dict[str, bool | None]:
        """By field: whether the rate is within its limit, or None if it has too few cases.

        A pack may copy 5 points less often than its base, must have three quarters of its recall,
        and may generate terms 1.5 times as often as the base does, give or take the standard
        error. Terms that take under 0.1% of the probability are never too frequent.
        """
        copied, recalled, written = self.copied, self.recalled, self.written
        is_negligible = (
            written.trials >= _MIN_TOKENS_FOR_NEGLIGIBLE and written.pack < _NEGLIGIBLE_TERM_RATE
        )
        cases_and_verdicts = {
            "copied": (copied.trials, copied.pack >= copied.base - _MAX_COPYING_DROP),
            "recalled": (recalled.most_hits, recalled.pack >= MIN_RECALL_RATIO * recalled.base),
            "written": (
                written.trials if is_negligible else written.most_hits,
                is_negligible or written.pack <= MAX_TERM_RATE_RATIO * written.base_at_most,
            ),
        }
        return {
            name: verdict if cases >= MIN_CASES else None
            for name, (cases, verdict) in cases_and_verdicts.items()
        }


AnyMeasure = CausalMeasure | MaskedMeasure | ReadoutMeasure

OrdinaryText = Literal["given", "written by the base"] | None
"""Whether the out-of-domain text was given or synthetic. None if there was none."""


class Training(Record):
    """The record of one run of `sidevocab.build`.

    Attributes:
        settings: The options of the build.
        completed: False if training was interrupted.
        had_corpus: False if all of the text, held-out text included, was synthetic.
        held_out: The figures on held-out text from the domain.
        ordinary: The figures on out-of-domain text. None if there was none. Format 1
            also left them out if few terms occurred in it.
        ordinary_text: Where that text came from: "given", "written by the base", or None.
        listed_terms: The figures on held-out text for the terms that the user listed, without any
            mined ones. None if none were listed, or there was no corpus.
        long: The figures on long passages of the held-out text, for a causal pack.
        fidelity: How well a causal model copies, recalls and generates the terms.
        recall: How often it recalls one of the new terms in free generation, in prompts that
            played no part in the build. None before format 3, and after an interrupted build.
        read_only_terms: How many of the first terms keep the loss within its limit in read-only
            use, which merges only those. None stands for all.
        curves: The training loss of each stage from start to end, by the stage's label.
    """

    settings: BuildConfig
    completed: bool
    had_corpus: bool = True
    held_out: AnyMeasure
    ordinary: AnyMeasure | None
    ordinary_text: OrdinaryText
    listed_terms: AnyMeasure | None
    long: AnyMeasure | None = None
    fidelity: Fidelity | None = None
    recall: Rate | None = None
    read_only_terms: int | None = Field(default=None, ge=0)
    curves: dict[str, list[float]] = Field(default_factory=dict)


class Drafting(Record):
    """The record of a pack's drafter, the draft model for speculative decoding.

    Attributes:
        tokens: How many base tokens it has embeddings for.
        text_tokens: On how many tokens of text it was trained.
        completed: False if training was interrupted.
    """

    tokens: int = Field(gt=0, le=MAX_TOKENS)
    text_tokens: int
    completed: bool


class Meanings(Record):
    """How well a build taught some terms' meanings, on prompts that weren't used in training.

    A generative model's score is the percentage of a meaning's key words in its average reply.
    An encoder's is the percentage of queries with a term that retrieve its meaning from among all.

    Attributes:
        checked: How many terms were checked. The scores are 0 if none was.
        plain: The base's score.
        pasted: The base's score with each meaning pasted into the text.
        pack: The score with the pack.
        completed: False if the build was interrupted.
    """

    checked: int = Field(default=0, ge=0)
    plain: float = 0.0
    pasted: float = 0.0
    pack: float = 0.0
    completed: bool = True


class Version(Record):
    """One change to a pack. Its ranges count from the pack's first term and first id.

    Attributes:
        change: Whether terms were "added", "removed", or "tuned" by the user's own training, or
            whether only a "drafter" was added.
        terms: The start and the stop, in `Pack.all_terms`, of the terms that were added or tuned.
        ids: The start and the stop of their ids.
        removed: The indices, in `Pack.all_terms`, of the terms that were removed.
        initializer: The initialisers of the added terms, each with its number of terms. It is for
            people to read.
        table: The kind of side table, if the added terms have networks of their own and so begin
            a part. None if they joined the last part, or none were added.
        training: The record of the build, if `sidevocab.build` merged the terms.
        meanings: The record of the build, if it taught their meanings.
        drafting: The record of the drafter, if this version gave the pack one. At most one does.
        samples_before: If this version added to the fingerprint's weight samples, how many there
            were before.
    """

    change: Literal["added", "removed", "tuned", "drafter"]
    terms: tuple[int, int] = (0, 0)
    ids: tuple[int, int] = (0, 0)
    removed: tuple[int, ...] = ()
    initializer: str | None = Field(default=None, max_length=600, pattern=r"^[a-z0-9_ ,.=()]+$")
    table: Table | None = None
    training: Training | None = None
    meanings: Meanings | None = None
    drafting: Drafting | None = None
    samples_before: int | None = Field(default=None, ge=0)


class Manifest(Record):
    """Everything that a pack records, apart from its terms and its weights.

    Attributes:
        base: The fingerprint of the model that the pack is for.
        anchored: Whether a term's logit is an offset from its first subword's, as it is in a causal
            model. If not, it is an offset from the mean base logit.
        versions: Every change, from version 1 on.
    """

    base: BaseFingerprint
    anchored: bool
    versions: tuple[Version, ...] = Field(min_length=1, max_length=MAX_VERSIONS)

    @property
    def training(self) -> Training | None:
        """The record of the latest build, if any. Later versions may have changed the pack."""
        return next((v.training for v in reversed(self.versions) if v.training), None)

    @property
    def meanings(self) -> Meanings | None:
        """The scores of all the terms whose meanings a build taught, if one did."""
        records = [version.meanings for version in self.versions if version.meanings]
        checked = sum(record.checked for record in records)
        means = {
            side: round(sum(getattr(r, side) * r.checked for r in records) / max(1, checked), 1)
            for side in ("plain", "pasted", "pack")
        }
        return records[-1].model_copy(update={"checked": checked, **means}) if records else None

    @property
    def drafting(self) -> Drafting | None:
        """The record of the pack's drafter, if it has one."""
        return next((version.drafting for version in self.versions if version.drafting), None)

    @property
    def trained_terms(self) -> set[int]:
        """The indices, in `Pack.all_terms`, of the terms that were built or fine-tuned."""
        return {
            index
            for version in self.versions
            if version.training or version.meanings or version.change == "tuned"
            for index in range(*version.terms)
        }

    def after(self, *versions: Version) -> "Manifest":
        """Return a copy with more versions, or raise `PackError` if that makes too many."""
        if len(self.versions) + len(versions) > MAX_VERSIONS:
            raise PackError(f"A pack has at most {MAX_VERSIONS:,} versions. Build it anew.")
        return self.model_copy(update={"versions": (*self.versions, *versions)})
