"""Whether a model with a pack still copies from its prompt, and writes as the base does."""

import random
from collections.abc import Sequence

import torch
from scoring import encode, percent
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from sidevocab import SideVocab
from sidevocab.host.view import start_token_id

_REPEAT_TOKENS = 8


def continue_all(
    vocab: SideVocab, prompts: Sequence[list[int]], tokens: int, *, sample: bool = False
) -> list[list[int]]:
    start = start_token_id(vocab.tokenizer)
    ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], True, -1, "left")
    ids = ids.to(vocab.model.device)
    torch.manual_seed(0)
    written = vocab.model.generate(
        input_ids=ids.masked_fill(ids < 0, start),
        attention_mask=(ids >= 0).long(),
        max_new_tokens=tokens,
        do_sample=sample,
        pad_token_id=start,
    )
    special = set(vocab.tokenizer.all_special_ids)
    return [[i for i in row if i not in special] for row in written[:, ids.shape[1] :].tolist()]


def copying(vocab: SideVocab, terms: Sequence[str], count: int) -> float:
    """Show a list of terms and then its start again. Return how often the next term is exact."""
    rng, tokenizer = random.Random(0), vocab.tokenizer
    lists = [rng.sample(terms, 4) for _ in range(count)]
    prompts = [f"Terms: {'; '.join(listed)}.\nTerms: {'; '.join(listed[:2])};" for listed in lists]
    longest = max(len(encode(tokenizer.base_tokenizer, f" {listed[2]}")) for listed in lists)
    start = start_token_id(tokenizer)
    written = continue_all(vocab, [[start, *encode(tokenizer, p)] for p in prompts], longest)
    texts = (text.lstrip() for text in tokenizer.batch_decode(written))
    hits = sum(text.startswith(listed[2]) for text, listed in zip(texts, lists, strict=True))
    return percent(hits / count)


def describe_writing(
    written: Sequence[list[int]], with_terms: PreTrainedTokenizerBase, base_tokens: int
) -> dict[str, float]:
    """Measure the first `base_tokens` of each text, so that all are compared at one length."""
    spelled = [with_terms.backend_tokenizer.expand(ids) for ids in written]
    starts = [ids[:base_tokens] for ids in spelled]
    # The cut may fall inside a character.
    texts = [text.strip("\ufffd") for text in with_terms.batch_decode(starts)]
    ngrams_by_text = [
        [tuple(ids[at : at + _REPEAT_TOKENS]) for at in range(len(ids) - _REPEAT_TOKENS + 1)]
        for ids in starts
    ]
    side_start = with_terms.backend_tokenizer.side_start
    terms = sum(i >= side_start for text in texts for i in encode(with_terms, text))
    whole = "".join(texts)
    return {
        "repeated_runs": percent(
            1 - sum(len(set(ngrams)) for ngrams in ngrams_by_text) / sum(map(len, ngrams_by_text))
        ),
        "broken_characters": percent(whole.count("\ufffd") / len(whole)),
        "terms_per_kilobyte": round(1000 * terms / len(whole.encode()), 1),
        "steps_saved": percent(1 - sum(map(len, written)) / sum(map(len, spelled))),
    }
