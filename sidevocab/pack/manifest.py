"""What a pack says about itself: its base, its versions and what was measured."""

from typing import Any, Literal

from pydantic import Field, ValidationError

from sidevocab.errors import PackError, SideVocabError
from sidevocab.layers.network import Table
from sidevocab.pack.fingerprint import Base
from sidevocab.pack.record import Record

MAX_VERSIONS = 1000

_FEWEST_MASKS = 50


class Settings(Record):
    """The options of `sidevocab.build`. Costs are percentages of the base's loss."""

    size: int | None = Field(default=None, gt=0, le=50_000)
    """The most terms to keep. Listed terms count towards it, but are never dropped."""
    max_cost: float = Field(default=2.0, ge=0)
    """The most that the pack may cost on new text from the domain."""
    max_ordinary_cost: float = Field(default=2.0, ge=0)
    """The most that it may cost on ordinary text."""
    tokens: int | None = Field(default=None, ge=1_000)
    """How much text to train on, in base tokens. By default it suits the model and the device."""
    table: Table = "full"
    seed: int = Field(default=0, ge=0, lt=2**32)
    precision: Literal["bfloat16", "float32"] | None = None
    """What the frozen model computes in. Side weights always train in float32."""
    micro_batch_tokens: int = Field(default=1024, gt=0)
    """The most tokens in one pass. A larger batch has its gradients accumulated."""
    gradient_checkpointing: bool = False


def check_settings(options: dict[str, Any]) -> Settings:
    try:
        return Settings(**options)
    except ValidationError as error:
        first = error.errors()[0]
        raise SideVocabError(
            f"The setting {first['loc'][0]}={first['input']!r} is wrong: {first['msg'].lower()}."
        ) from error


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
    settings: Settings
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
    base: Base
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
