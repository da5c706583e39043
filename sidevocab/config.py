"""The options of a build, and the base class of everything that is stored as JSON."""

from typing import Literal, TypedDict, Unpack

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sidevocab.errors import ConfigError

Table = Literal["full", "clusters", "none"]
"""A term's own weights: an embedding, a small offset from its cluster's embedding, or none."""

Precision = Literal["bfloat16", "float32"]


class Record(BaseModel):
    """An immutable, strictly validated JSON object. Its field names are part of the file format."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class BuildOptions(TypedDict, total=False):
    """The fields of `BuildConfig`, as keyword arguments."""

    merge_terms: bool
    size: int | None
    max_cost: float
    max_ordinary_cost: float
    keep_terms: bool
    fidelity: bool
    exact: bool
    read_only: bool
    tokens: int | None
    rounds: int | None
    table: Table
    seed: int
    precision: Precision | None
    micro_batch_tokens: int
    gradient_checkpointing: bool


class BuildConfig(Record):
    """The options of `sidevocab.build`, which also takes each of them as a keyword.

    A cost is the relative rise in the model's loss, in percent. The budget is the limits on it.

    >>> sidevocab.build(model, tokenizer, documents, config=BuildConfig(merge_terms=True))

    Args:
        merge_terms: Whether a causal pack merges terms into single tokens. That shortens text, but
            the model reproduces those terms less reliably. Without it, the options for merged terms
            have no effect on a causal model. On any model, it also merges a term that has a
            meaning, instead of teaching that.
        size: The most terms to keep. Listed terms count towards it, but may exceed it. By default
            it is 5,000 for a causal model and 4,000 for an encoder, or with listed terms, those
            alone.
        max_cost: The limit for the rise in loss on held-out text from the domain.
        max_ordinary_cost: The limit for the rise in loss on out-of-domain text.
        keep_terms: Whether listed terms are kept however much they raise the loss. By default
            those that exceed a limit stay as subwords.
        fidelity: Whether a causal pack must also keep `max_cost` on long passages and in read-only
            use, and copy, recall and sample its terms about as the base does. False trades these
            for shorter text.
        exact: Whether a causal pack is only for speculative decoding, so that the model generates
            just what the base does, sooner. Options that would give it terms are then refused.
        read_only: Whether a causal pack only shortens prompts. Its loss is then that of the text
            after a prompt, so more terms fit. It loads as read-only, and can't generate its terms.
            This implies `merge_terms`.
        tokens: How much text to train on, in base tokens. By default it suits the model and the
            device, and the number of listed terms. If it is too low to train a meaning, that
            keeps a side id for each of its tokens.
        rounds: The most rounds of training for a causal pack, each on `tokens` of text. They stop
            when held-out text stops improving. By default there is one on a CPU, and there are
            twelve on an accelerator unless `tokens` is given. More `tokens` than fit in memory are
            split into rounds.
        table: Each term's own weights, beside the shared adapter: a `"full"` embedding, an offset
            from an embedding that `"clusters"` of terms share, or `"none"`.
        seed: The same seed, options and machine give the same pack, byte for byte. On a GPU that
            takes `torch.use_deterministic_algorithms(True)`.
        precision: The frozen model's dtype. By default it is bfloat16 where that is fast.
            Side weights always train in float32.
        micro_batch_tokens: The most tokens in one pass. Gradients are accumulated beyond it.
        gradient_checkpointing: Recompute each layer's activations, to save memory.

    Raises:
        ConfigError: If an option is unknown or out of range.
    """

    merge_terms: bool = False
    size: int | None = Field(default=None, gt=0, le=50_000)
    max_cost: float = Field(default=2.0, ge=0)
    max_ordinary_cost: float = Field(default=2.0, ge=0)
    keep_terms: bool = False
    fidelity: bool = True
    exact: bool = False
    read_only: bool = False
    tokens: int | None = Field(default=None, ge=1_000)
    rounds: int | None = Field(default=None, ge=1, le=1000)
    table: Table = "full"
    seed: int = Field(default=0, ge=0, lt=2**32)
    precision: Precision | None = None
    micro_batch_tokens: int = Field(default=1024, gt=0)
    gradient_checkpointing: bool = False

    def __init__(self, **options: Unpack[BuildOptions]) -> None:
        try:
            BaseModel.__init__(self, **options)
        except ValidationError as error:
            first = error.errors()[0]
            setting = f"{first['loc'][0]}={first['input']!r:.60}"
            raise ConfigError(f"The setting {setting} is wrong: {first['msg'].lower()}.") from error

    def replace(self, **options: Unpack[BuildOptions]) -> "BuildConfig":
        """Return a copy with `options` changed.

        Args:
            **options: New values, by field name.

        Returns:
            The new config.

        Raises:
            ConfigError: If an option is unknown or out of range.
        """
        return BuildConfig(**{**self.model_dump(), **options})
