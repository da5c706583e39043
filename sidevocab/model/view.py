"""One view of any transformers model: its embedding, its head, its kind, and trial passes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)
from transformers.utils import ModelOutput, logging

from sidevocab.errors import SideVocabError, UnsupportedModelError
from sidevocab.model.architectures import (
    OutsideBias,
    SentenceModule,
    decoder_embedding,
    looks_both_ways,
    tokenizer_of,
)
from sidevocab.model.peft_layers import check_ends_are_plain, is_peft_model

BASE_HEAD_SIZE = "sidevocab_base_size"
"""The attribute that keeps a wrapped head's own size, while `out_features` includes side ids."""

AS_THE_BASE = "sidevocab_as_the_base"
"""Marks a tensor of ids whose base tokens get the base's embeddings, even if a pack has others."""

PROBE_TOKENS = 12  # Funnel pools its input, and fails on fewer.

SAMPLE_TEXT = (
    "Last spring, 42 of us walked from the old harbour to the hills. Was it worth it? Yes: the "
    "road is steep (and dusty), but nobody who has seen the view would say otherwise."
)

_SAMPLE_EMBEDDINGS = 8192
_NON_TEXT_INPUTS = "input_features", "input_values", "inputs", "pixel_values", "flattened_patches"


@dataclass(frozen=True)
class LogitScale:
    """What a model does after its head: `cap * tanh(factor * logit / cap)`, or just the factor."""

    factor: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        scaled = logits if self.factor == 1 else logits * self.factor
        return scaled if self.cap is None else self.cap * torch.tanh(scaled / self.cap)


class ModelView:
    """A model's embedding and head, with the sizes read from the modules themselves.

    Args:
        model: A transformers model. It may be inside a `PeftModel`, a `torch.compile` wrapper or
            a `SentenceTransformer`.
        tokenizer: Its tokenizer or its processor, or a pack's tokenizer over that.

    Attributes:
        model: The transformers model, without those wrappers.
        tokenizer: The base tokenizer.
        peft_model: The latest `PeftModel` around the model, if any.
        sentence_module: What holds the model in a `SentenceTransformer`, if one was passed.
        embedding: The input embedding.
        decoder_embedding: The decoder's, if it is another table for the same ids.
        head: The language-modelling head, or None for a bare model or one with a task's head.
        head_width: The head's input width, or the embedding's width if there is no head.
        side_start: The first side id, which is past the tokenizer, the embedding and the head.
        outside_bias: The bias that the model adds after its head, if any.

    Raises:
        SideVocabError: The arguments aren't a model and a tokenizer.
        UnsupportedModelError: The embedding, the head or the tokenizer can't be served.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.sentence_module = SentenceModule.find(model)
        model = self.sentence_module.model if self.sentence_module else model
        model = getattr(model, "_orig_mod", model)  # As `torch.compile` wraps it.
        self.peft_model = model if is_peft_model(model) else None
        model = model.get_base_model() if self.peft_model else model
        tokenizer = tokenizer_of(tokenizer)
        if not (hasattr(model, "config") and isinstance(tokenizer, PreTrainedTokenizerBase)):
            raise SideVocabError(
                "Pass a model and then its tokenizer, as from_pretrained() returns them, not "
                f"{type(model).__name__} and {type(tokenizer).__name__}."
            )
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UnsupportedModelError(
                f"{type(tokenizer).__name__} has no `tokenizers` backend, which sidevocab needs "
                "for offsets. Load the model's tokenizer.json with AutoTokenizer."
            )
        self.model = model
        # A pack's tokenizer stands for its base, whose length leaves out the side ids.
        self.tokenizer = getattr(tokenizer, "base_tokenizer", tokenizer)
        try:
            embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        except (AttributeError, NotImplementedError) as error:
            raise self.refusal("it has no token embedding that transformers can name") from error
        check_ends_are_plain(model)
        if not isinstance(embedding, nn.Embedding):
            raise self.refusal(f"its token embedding is a {type(embedding).__name__}")
        if not isinstance(head, nn.Linear | None):
            raise self.refusal(f"its output head is a {type(head).__name__}")
        self.embedding: nn.Embedding = embedding
        self.decoder_embedding = table = decoder_embedding(model)
        if table and len(table.weight) != embedding.num_embeddings:
            raise self.refusal("its encoder and its decoder have different vocabularies")
        self.head: nn.Linear | None = head
        self.side_start = max(len(self.tokenizer), embedding.num_embeddings, self.head_size)
        self.head_width: int = head.in_features if head else embedding.embedding_dim
        self.outside_bias = OutsideBias.find(model, head, self.head_size) if head else None

    @property
    def generator(self) -> PreTrainedModel:
        """What to call `generate` on. A learned prompt, unlike LoRA, is outside the model."""
        has_prompt = self.peft_model and self.peft_model.active_peft_config.is_prompt_learning
        return self.peft_model if has_prompt else self.model

    @property
    def head_size(self) -> int:
        """How many logits the base's head gives, without any pack's. It is 0 with no head."""
        return getattr(self.head, BASE_HEAD_SIZE, self.head.out_features) if self.head else 0

    @property
    def token_count(self) -> int:
        """How many ids have a token, an input embedding and, if there is a head, a logit."""
        count = min(len(self.tokenizer), self.embedding.num_embeddings)
        return min(count, self.head_size or count)

    @property
    def head_bias(self) -> Tensor | None:
        """What is added to the base logits, by the head or after it."""
        if self.outside_bias:
            return self.outside_bias.values.flatten()
        return self.head.bias if self.head else None

    @property
    def embeddings(self) -> list[nn.Module]:
        """Every module that shares the input embedding's weight. An encoder-decoder has several."""
        return [
            module
            for module in self.model.modules()
            if isinstance(module, nn.Embedding) and module.weight is self.embedding.weight
        ]

    @property
    def device(self) -> torch.device:
        """Where inputs go. Offloaded weights report `meta`, and their hooks move what comes in."""
        device = self.embedding.weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def is_causal(self) -> bool:
        """Whether this is a decoder-only language model with its head. It may also see images."""
        config = self.model.config
        if self._is_lm_of(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
            return not looks_both_ways(config)
        return (
            self._is_lm_of(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
            and self.model.main_input_name == "input_ids"
            and not config.is_encoder_decoder
            # PaliGemma's prompt is bidirectional. Gemma 4's "vision" means only its images.
            and getattr(config.get_text_config(), "use_bidirectional_attention", None) is not True
        )

    @property
    def is_masked(self) -> bool:
        """Whether this is an encoder with its masked-language-modelling head."""
        return self._is_lm_of(MODEL_FOR_MASKED_LM_MAPPING_NAMES) and not self.is_autoregressive

    @property
    def is_seq2seq(self) -> bool:
        """Whether this is an encoder-decoder from text to text, with its head."""
        reads_text = self.model.main_input_name not in _NON_TEXT_INPUTS
        return self.is_autoregressive and reads_text and not self.is_causal

    @property
    def is_tagger(self) -> bool:
        """Whether this model labels each token."""
        return any(c.__name__.endswith("ForTokenClassification") for c in type(self.model).__mro__)

    @property
    def encoder(self) -> PreTrainedModel:
        """The module that turns a text's ids into hidden states, without any decoder or head."""
        body = self.model.base_model
        return body.get_encoder() if body.config.is_encoder_decoder else body

    @property
    def is_autoregressive(self) -> bool:
        """Whether the model is autoregressive, so that a term is anchored to its first subword."""
        return self.is_causal or bool(self.head and self.model.config.is_encoder_decoder)

    @property
    def context_length(self) -> int | None:
        """The most positions that the model takes, if its config says."""
        config = self.model.config
        sides = [config.encoder] if config.model_type == "encoder-decoder" else []
        sides.append(config.get_text_config())
        lengths = (getattr(side, "max_position_embeddings", None) for side in sides)
        return min((length for length in lengths if length is not None), default=None)

    @torch.no_grad()
    def embed(self, ids: Tensor) -> Tensor:
        """Return input embeddings in fp32, with the module's own scaling: (...) -> (..., width)."""
        ids = ids.to(self.device, copy=True)
        setattr(ids, AS_THE_BASE, True)
        return self.embedding(ids).float()

    def sample_embeddings(self) -> Tensor:
        """Return enough evenly spaced embeddings to estimate their statistics: (n, width)."""
        size = min(len(self.tokenizer), self.embedding.num_embeddings)
        return self.embed(torch.arange(0, size, 1 + size // _SAMPLE_EMBEDDINGS))

    def sample_states(self) -> Tensor:
        """Return the head's input for a short, fixed text: (tokens, head width)."""
        ids = self.tokenizer.encode(SAMPLE_TEXT, verbose=False)[: self.context_length]
        return self.head_inputs(torch.tensor([ids]))

    def head_inputs(self, ids: Tensor) -> Tensor:
        """Run the model and return its head's input: (batch, length) -> (tokens, head width)."""
        assert self.head is not None
        states: list[Tensor] = []

        def record(head: nn.Module, args: tuple[Tensor, ...]) -> None:
            states.append(args[0])

        with same_draws(), self.head.register_forward_pre_hook(record):
            self.run(ids)
        return rearrange(states[0], "... width -> (...) width")

    def run(self, ids: Tensor, *, with_loss: bool = False) -> ModelOutput:
        """Run one forward pass, without dropout, gradients, a cache or a task's own head.

        Args:
            ids: (batch, length) An encoder-decoder gets them on both sides. If it encodes speech
                or images, it gets zeros as the encoder's output.
            with_loss: Whether to pass `ids` as the labels too.
        """
        ids = ids.to(self.device)
        model = self.model if self.head else self.model.base_model
        inputs: dict[str, object] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if model.config.is_encoder_decoder:
            if self.model.main_input_name in _NON_TEXT_INPUTS:
                inputs = {"encoder_outputs": self._blank_encoding(len(ids))}
            inputs["decoder_input_ids"] = ids
        if with_loss:
            inputs["labels"] = ids
        uncached = {"use_cache": False} if self.is_autoregressive else {}
        with torch.no_grad(), evaluating(model):
            return model(**inputs, return_dict=True, **uncached)

    def measure_logit_scale(self) -> LogitScale:
        """Find how the model scales or caps logits, by replacing its head's with known values."""
        if self.head is None:
            return LogitScale()
        small, huge = 2.0**-6, 2.0**13

        def probe(head: nn.Module, args: tuple[Tensor, ...], logits: Tensor) -> Tensor:
            known = torch.zeros_like(logits)
            known[..., 1], known[..., 2] = small, huge
            return known

        with self.trial(), same_draws(), self.head.register_forward_hook(probe):
            logits = self.run(torch.arange(PROBE_TOKENS)[None]).logits
            from_zero, from_small, from_huge = logits[0, -1, :3].tolist()
        factor = from_small / small
        if from_zero != 0 or not 1e-3 < factor < 1e3:
            return LogitScale()  # Not a plain scale, so it is for the self-check to judge.
        is_capped = from_huge < 0.5 * factor * huge
        return LogitScale(
            factor=1.0 if abs(factor - 1) < 0.01 else factor, cap=from_huge if is_capped else None
        )

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Turn any error in the block into an `UnsupportedModelError`."""
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise self.refusal(f"a trial pass failed ({cause})") from error

    def check_is_a_text_model(self) -> None:
        """Refuse a model that packs can't be built for or evaluated on, though they may run."""
        if self.head and not (self.is_causal or self.is_masked or self.is_seq2seq):
            raise UnsupportedModelError(
                f"{type(self.model).__name__} is no causal, masked or text-to-text model. Load the "
                "base as one, or make a pack with Pack.from_terms and train it in your own loop."
            )
        if self.is_masked and self.tokenizer.mask_token_id is None:
            raise UnsupportedModelError("The tokenizer has no mask token. Set its mask_token.")

    def refusal(self, reason: str) -> UnsupportedModelError:
        """Return the error to raise if this model can't be served. `reason` is a clause."""
        return UnsupportedModelError(
            f"sidevocab can't serve {type(self.model).__name__}: {reason}. "
            "The model is unchanged. Use a base of another architecture.",
            reason=reason,
        )

    def _blank_encoding(self, batch_size: int) -> BaseModelOutput:
        config = self.model.config
        width = getattr(config, "encoder", config).hidden_size
        zeros = torch.zeros(batch_size, 1, width, dtype=self.model.dtype, device=self.device)
        return BaseModelOutput(last_hidden_state=zeros)

    def _is_lm_of(self, class_names: Mapping[str, str]) -> bool:
        names = {base.__name__ for base in type(self.model).__mro__}
        return self.head is not None and not names.isdisjoint(class_names.values())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch dropout off for a block, and give each module its own mode back afterwards."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def same_draws() -> Iterator[None]:
    """Seed the CPU's generator for a block, and restore it afterwards.

    Some models draw random numbers even in evaluation, as Reformer does for its hashing.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' warnings for a block."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` computes in bfloat16 natively."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
