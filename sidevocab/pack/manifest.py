"""What a pack says about itself: its base, its versions and what was measured."""

from typing import Literal

from pydantic import Field

from sidevocab.config import BuildConfig, Record, Table
from sidevocab.errors import PackError
from sidevocab.pack.fingerprint import BaseFingerprint

MANIFEST, TERMS, WEIGHTS, CARD = "pack.json", "terms.jsonl", "weights.safetensors", "README.md"
FILES = (MANIFEST, TERMS, WEIGHTS, CARD)

MAX_VERSIONS = 1000

_FEWEST_MASKS = 50


class Measure(Record):
    """A pack against its base on one sample of text. Savings and costs are percentages."""

    bytes: int
    term_uses: int
    tokens_saved: float
    cost: float
    """The relative rise in the loss."""
    cost_error: float
    """The standard error of `cost`."""
    read_only_cost: float
    """What reading terms alone costs: the same rise, among base tokens."""

    @property
    def is_telling(self) -> bool:
        """Whether the sample is large enough for its cost and error to decide anything."""
        return True


class CausalMeasure(Measure):
    base_bits_per_byte: float
    pack_bits_per_byte: float
    lead: float = 0.0
    """How much likelier the pack finds terms than the base does, in nats for each token saved."""


class MaskedMeasure(Measure):
    """The losses are in nats, on `masked_tokens` that are the same base tokens on both sides."""

    masked_tokens: int
    base_loss: float
    pack_loss: float
    masked_terms: int
    term_accuracy: float
    """How often the likeliest token for a masked term is that term."""
    base_unknowns: int
    pack_unknowns: int

    @property
    def is_telling(self) -> bool:
        return self.masked_tokens >= _FEWEST_MASKS


AnyMeasure = CausalMeasure | MaskedMeasure
OrdinaryText = Literal["given", "written by the base"] | None


class Training(Record):
    settings: BuildConfig
    completed: bool
    """False if training was interrupted."""
    had_corpus: bool = True
    """False if all of the text, held-out text included, was written for the terms."""
    held_out: AnyMeasure
    ordinary: AnyMeasure | None
    """None where too few terms occurred in the ordinary text for a fair figure."""
    ordinary_text: OrdinaryText
    listed_terms: AnyMeasure | None
    """The terms that the user listed, on held-out text, without any mined ones."""
    curves: dict[str, list[float]] = Field(default_factory=dict)
    """By stage: its training loss, from start to end."""


class Version(Record):
    """One change to a pack. Its ranges count from the pack's first term and first id."""

    change: Literal["added", "removed", "tuned"]
    terms: tuple[int, int] = (0, 0)
    """The start and the stop of the terms that were added or tuned."""
    ids: tuple[int, int] = (0, 0)
    removed: tuple[int, ...] = ()
    initializer: str | None = Field(default=None, max_length=600, pattern=r"^[a-z0-9_ ,.=()]+$")
    table: Table | None = None
    """Set where the added terms have networks of their own, and so begin a part."""
    training: Training | None = None
    """None unless `build` made the terms."""


class Manifest(Record):
    base: BaseFingerprint
    anchored: bool
    """Whether a term's logit starts from its first piece's, as it does in a causal model."""
    versions: tuple[Version, ...] = Field(min_length=1, max_length=MAX_VERSIONS)

    @property
    def training(self) -> Training | None:
        """The latest figures. Later versions may have changed the pack since."""
        return next((each.training for each in reversed(self.versions) if each.training), None)

    @property
    def trained_terms(self) -> set[int]:
        """By their places among all terms."""
        trainings = (each for each in self.versions if each.training or each.change == "tuned")
        return {index for each in trainings for index in range(*each.terms)}

    def after(self, *versions: Version) -> "Manifest":
        if len(self.versions) + len(versions) > MAX_VERSIONS:
            raise PackError(f"A pack has at most {MAX_VERSIONS:,} versions. Build it anew.")
        return self.model_copy(update={"versions": (*self.versions, *versions)})
