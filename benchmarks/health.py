"""Whether a model with a pack still copies and recalls its prompt, and writes as the base does."""

import random
from collections.abc import Sequence
from itertools import cycle

import torch
from scoring import encode, evenly, percent
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.model.architectures import start_token_id

_REPEAT_TOKENS = 8
_ANSWER_TOKENS = 24

# No build trains or validates on these wordings.
_RECALL_PROMPTS = (
    "Subject: snow\nThe letter concerns snow\n\nSubject: {}\nThe letter concerns",
    "Ann studies wild geese. Tom studies {}. Ann wrote a book on wild geese, and Tom one on",
    "Search: rye\nShowing results for rye\nSearch: oak\nShowing results for oak\n"
    "Search: {}\nShowing results for",
)


def continue_all(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[list[int]],
    tokens: int,
    *,
    sample: bool = False,
) -> list[list[int]]:
    start = start_token_id(tokenizer)
    ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], True, -1, "left")
    ids = ids.to(model.device)
    torch.manual_seed(0)
    written = model.generate(
        input_ids=ids.masked_fill(ids < 0, start),
        attention_mask=(ids >= 0).long(),
        max_new_tokens=tokens,
        do_sample=sample,
        pad_token_id=start,
    )
    special = set(tokenizer.all_special_ids)
    return [[i for i in row if i not in special] for row in written[:, ids.shape[1] :].tolist()]


def copying(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, terms: Sequence[str], count: int
) -> float:
    """Show a list of terms and then its start again. Return how often the next term is exact."""
    rng = random.Random(0)
    lists = [rng.sample([*terms] * (1 + 3 // len(terms)), 4) for _ in range(count)]
    prompts = [f"Terms: {'; '.join(listed)}.\nTerms: {'; '.join(listed[:2])};" for listed in lists]
    return _share_answered(model, tokenizer, prompts, [listed[2] for listed in lists])


def recall(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, terms: Sequence[str], count: int
) -> float:
    """Name a term, and ask for it in other words. Return how often it is given back exactly."""
    asked = evenly([term for term in terms if term[0].isalpha()], count)
    prompts = [wording.format(term) for term, wording in zip(asked, cycle(_RECALL_PROMPTS))]
    return _share_answered(model, tokenizer, prompts, asked)


def _share_answered(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[str],
    answers: Sequence[str],
) -> float:
    ids = [[start_token_id(tokenizer), *encode(tokenizer, prompt)] for prompt in prompts]
    texts = tokenizer.batch_decode(continue_all(model, tokenizer, ids, _ANSWER_TOKENS))
    hits = sum(text.lstrip().startswith(term) for text, term in zip(texts, answers, strict=True))
    return percent(hits / len(answers))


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
