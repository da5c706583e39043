"""Streaming text from a wrapped model, with token healing for a prompt that ends inside a term."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers.generation import BaseStreamer

from sidevocab.errors import SideVocabError
from sidevocab.generation.likelihood import (
    UnfinishedTerm,
    path_log_probs,
    step_log_probs,
    unfinished_terms,
)
from sidevocab.generation.prompts import encode_prompt
from sidevocab.model.architectures import start_token_id
from sidevocab.model.view import ModelView
from sidevocab.tokenization.decoding import TextPiece, TextPieces
from sidevocab.wrapper import SideVocab

_TOP_K = 50  # As `generate` samples by default.


class Continuation:
    """A prompt that has been encoded and checked, ready for the model to continue.

    Args:
        vocab: A wrapped causal or encoder-decoder model. Its active packs are used.
        prompt: The text to continue.
        chat: Whether to apply the chat template, with `prompt` as the user's message.
        max_new_tokens: The most tokens to generate.

    Attributes:
        is_encoder_decoder: Whether the output is a text of its own, and not the prompt's sequel.

    Raises:
        SideVocabError: If the model is masked, has no chat template for `chat`, or has too short
            a context.
    """

    def __init__(
        self, vocab: SideVocab, prompt: str, *, chat: bool = False, max_new_tokens: int = 100
    ) -> None:
        self._vocab = vocab
        self._view = ModelView(vocab.model, vocab.tokenizer)
        if not self._view.writes_in_order:
            raise SideVocabError("This pack's base is a masked language model. Use fill.")
        self.is_encoder_decoder: bool = vocab.model.config.is_encoder_decoder
        messages = [{"role": "user", "content": prompt}]
        self._prompt_ids = encode_prompt(vocab.tokenizer, messages if chat else prompt)
        self._max_new_tokens = max_new_tokens

        lengths = len(self._prompt_ids), max_new_tokens
        needed = max(lengths) if self.is_encoder_decoder else sum(lengths)
        limit = self._view.context_length
        if limit and needed > limit:
            raise SideVocabError(
                f"The prompt's {len(self._prompt_ids):,} tokens and {max_new_tokens:,} new ones "
                f"exceed the model's context of {limit:,}. Shorten the prompt, or lower "
                "--max-new-tokens."
            )

    def stream(self, on_piece: Callable[[TextPiece], None], temperature: float = 0.0) -> None:
        """Generate, and pass on the new text as it comes.

        Args:
            on_piece: Called with each piece of text, which ends on a whole character.
            temperature: The sampling temperature, or 0 for greedy search.
        """
        ids, remaining = self._prompt_ids, self._max_new_tokens
        preceding_ids = [] if self.is_encoder_decoder else ids
        pieces = TextPieces(self._vocab.tokenizer, after=preceding_ids, skip_special_tokens=True)
        streamer = _Streamer(pieces, on_piece)

        unfinished = unfinished_terms(self._vocab, preceding_ids)
        if unfinished:
            ids = self._heal_prompt(unfinished, temperature)
            streamer.emit(pieces.rewrite(ids))
            remaining = 0 if self._is_end_of_text(ids[-1]) else remaining - 1
        if remaining:
            inputs = torch.tensor([ids], device=self._view.device)
            sampling = {"temperature": temperature} if temperature else {}
            self._view.model.generate(
                input_ids=inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=remaining,
                pad_token_id=start_token_id(self._view.tokenizer),
                streamer=streamer,
                num_beams=1,
                do_sample=temperature > 0,
                **sampling,
            )
        streamer.emit(pieces.finish())

    def _is_end_of_text(self, token_id: int) -> bool:
        end_ids = self._view.model.generation_config.eos_token_id
        return token_id in (end_ids if isinstance(end_ids, list) else [end_ids])

    def _heal_prompt(self, unfinished: Sequence[UnfinishedTerm], temperature: float) -> list[int]:
        """Return the ids after one step, which adds a token or rewrites the end as a longer term.

        A model that knows "aim of this study" as one token has never seen "aim of" lead to "this".
        Each choice is weighed by the probability of all its tokens, so they compete fairly.
        """
        ids = self._prompt_ids
        first = min(term.position for term in unfinished)
        config = copy.copy(self._view.model.generation_config)
        config.do_sample = temperature > 0
        log_probs = step_log_probs(self._vocab, ids, first, config)
        as_it_stands, term_scores = path_log_probs(ids, log_probs, first, unfinished)
        next_token_scores = as_it_stands + log_probs[-1]

        choice = _choose(torch.cat([term_scores, next_token_scores]), temperature)
        if choice >= len(unfinished):
            return [*ids, choice - len(unfinished)]
        return [*ids[: unfinished[choice].position], unfinished[choice].token_id]


def _choose(scores: Tensor, temperature: float) -> int:
    """Return an index into `scores`, by top-k sampling, or the best at a temperature of 0."""
    best = scores.topk(min(_TOP_K, len(scores)))
    rank = int((best.values / temperature).softmax(0).multinomial(1)) if temperature else 0
    return int(best.indices[rank])


class _Streamer(BaseStreamer):
    """Turns the ids that `generate` streams into pieces of text."""

    def __init__(self, pieces: TextPieces, on_piece: Callable[[TextPiece], None]) -> None:
        self._pieces = pieces
        self._on_piece = on_piece

    def put(self, value: Tensor) -> None:
        if value.ndim == 1:  # The prompt comes first, as a whole batch.
            self.emit(self._pieces.append(int(value)))

    def end(self) -> None:
        pass

    def emit(self, piece: TextPiece | None) -> None:
        if piece:
            self._on_piece(piece)
