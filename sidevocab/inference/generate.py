"""Streaming text from a wrapped model, also from a prompt that ends inside a term."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.generation import BaseStreamer

from sidevocab.errors import SideVocabError
from sidevocab.host.view import ModelView, start_token_id
from sidevocab.tokenization.decoding import TextPiece, TextPieces
from sidevocab.wrapper import SideVocab

_LONGEST_OPEN_END = 32  # In tokens: how far back an unfinished term is looked for.


@dataclass(frozen=True)
class _Completion:
    """A term that starts at token `position` of the prompt and runs on past its end."""

    position: int
    token_id: int


class Continuation:
    """A prompt that has been checked, ready for the model to go on from."""

    def __init__(
        self, vocab: SideVocab, prompt: str, *, chat: bool = False, max_new_tokens: int = 100
    ) -> None:
        self._vocab, self._view = vocab, ModelView(vocab.model, vocab.tokenizer)
        if not self._view.writes_in_order:
            raise SideVocabError("This pack's base is a masked language model. Use fill.")
        self.is_a_new_text: bool = vocab.model.config.is_encoder_decoder
        self._ids, self._max_new_tokens = _prompt_ids(vocab, prompt, chat=chat), max_new_tokens
        needed = (max if self.is_a_new_text else sum)((len(self._ids), max_new_tokens))
        if (limit := self._view.context_length) and needed > limit:
            raise SideVocabError(
                f"The prompt's {len(self._ids):,} tokens and {max_new_tokens:,} new ones exceed "
                f"the model's context of {limit:,}. Shorten the prompt, or lower --max-new-tokens."
            )

    def stream(self, on_piece: Callable[[TextPiece], None], temperature: float = 0.0) -> None:
        """Pass on each piece of new text as it is written. A temperature of 0 is greedy."""
        view, ids, remaining = self._view, self._ids, self._max_new_tokens
        before = [] if self.is_a_new_text else ids
        pieces = TextPieces(self._vocab.tokenizer, after=before, skip_special_tokens=True)
        streamer = _Streamer(pieces, on_piece)
        if completions := _completions(self._vocab, before):
            ids = self._first_step(completions, temperature)
            streamer.show(pieces.rewrite(ids))
            stops = view.model.generation_config.eos_token_id
            remaining = (
                0 if ids[-1] in (stops if isinstance(stops, list) else [stops]) else remaining - 1
            )
        if remaining:
            inputs = torch.tensor([ids], device=view.device)
            view.model.generate(
                input_ids=inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=remaining,
                pad_token_id=start_token_id(view.tokenizer),
                streamer=streamer,
                num_beams=1,
                do_sample=temperature > 0,
                **({"temperature": temperature} if temperature else {}),
            )
        streamer.show(pieces.finish())

    def _first_step(self, completions: Sequence[_Completion], temperature: float) -> list[int]:
        """Choose between going on from the prompt and rewriting its end as a longer term.

        A model that knows "aim of this study" as one token has never seen "aim of" lead to "this".
        Each choice is weighed by the probability of all its tokens, so they compete fairly.
        """
        ids, first = self._ids, min(completion.position for completion in completions)
        odds = self._log_odds_from(first, sampling=temperature > 0)
        steps = odds[:-1].gather(1, torch.tensor(ids[first:])[:, None])[:, 0]
        reached = torch.cat([torch.zeros(1), steps.cumsum(0)])
        rows = torch.tensor([completion.position - first for completion in completions])
        columns = torch.tensor([completion.token_id for completion in completions])
        scores = torch.cat([reached[rows] + odds[rows, columns], reached[-1] + odds[-1]])

        best = scores.topk(min(50, len(scores)))  # As `generate` does by default when it samples.
        drawn = int((best.values / temperature).softmax(0).multinomial(1)) if temperature else 0
        choice = int(best.indices[drawn])
        if choice >= len(completions):
            return [*ids, choice - len(completions)]
        return [*ids[: completions[choice].position], completions[choice].token_id]

    def _log_odds_from(self, first: int, *, sampling: bool) -> Tensor:
        """As `generate` sees them, for the token at each position from `first` to the next one."""
        ids = torch.tensor([self._ids], device=self._view.device)
        logits = self._view.run(ids).logits[:, first - 1 :].float()
        config = copy.copy(self._view.model.generation_config)
        config.do_sample = sampling
        process = self._vocab.logits_processors(config)
        rows = [process(ids[:, :at], row) for at, row in enumerate(logits.unbind(1), first)]
        return torch.cat(rows).log_softmax(-1).cpu()


def _prompt_ids(vocab: SideVocab, prompt: str, *, chat: bool) -> list[int]:
    tokenizer = vocab.tokenizer
    if not chat:
        return tokenizer.encode(prompt) or [start_token_id(tokenizer)]
    if tokenizer.chat_template is None:
        raise SideVocabError("This base has no chat template. Leave out --chat.")
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def _completions(vocab: SideVocab, ids: Sequence[int]) -> list[_Completion]:
    backend = vocab.tokenizer.backend_tokenizer
    positions = range(max(1, len(ids) - _LONGEST_OPEN_END), len(ids))
    open_ends = {tuple(backend.expand(ids[position:])): position for position in positions}
    return [
        _Completion(open_ends[form[:length]], token_id)
        for term_index in backend.active
        for token_id, (_, form) in term_index.in_use.items()
        for length in range(1, len(form))
        if form[:length] in open_ends
    ]


class _Streamer(BaseStreamer):
    def __init__(self, pieces: TextPieces, on_piece: Callable[[TextPiece], None]) -> None:
        self._pieces, self._on_piece = pieces, on_piece

    def put(self, value: Tensor) -> None:
        if value.ndim == 1:  # The prompt comes first, as a whole batch.
            self.show(self._pieces.append(int(value)))

    def end(self) -> None:
        pass

    def show(self, piece: TextPiece | None) -> None:
        if piece:
            self._on_piece(piece)
