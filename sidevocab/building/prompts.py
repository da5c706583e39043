"""Prompts that are made from a corpus, like those that a model will get in its domain."""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle, dropwhile

import regex
from transformers import PreTrainedTokenizerBase

from sidevocab.errors import SideVocabError
from sidevocab.model.view import start_token_id
from sidevocab.readers.sources import Chat, chat_of
from sidevocab.tokenization.chat import encode_chat
from sidevocab.tokenization.tokenizer import PackTokenizer

# Bare text gets a reply in its own language.
_ABOUT_A_PASSAGE = (
    *("{}", "{}", "Summarize this:\n\n{}", "{}\n\nWhat are the key points?"),
    *("Explain the following in plain words.\n\n{}", "{}\n\nWhat does this mean in practice?"),
    *("{}\n\nRewrite this more clearly.", "Here is an excerpt: {}\n\nWhat is it about?"),
    *("{}\n\nWhy does this matter, and to whom?", "Read this and list the main facts.\n\n{}"),
    *("{}\n\nWhat can be concluded from this?", "Context: {}\n\nQuestion: How does this work?"),
    *("{}\n\nWhat is missing or unclear here?", "Write three questions with answers on this: {}"),
    *("{}\n\nExplain the technical terms.", "Write a short note to a colleague about this.\n{}"),
    *("According to this passage, what applies, and when?\n\n{}", "{}\n\nGive an example."),
)
_ABOUT_A_SENTENCE = (
    *("{}", "{}", "{} Why?", 'What does "{}" mean?', "Is this true? {}", "{} Tell me more."),
    *("Can you explain this? {}", "{} What should I know about this?", "{} What should I do?"),
    *("Write a paragraph on the topic of this sentence: {}", "{} How does that work?"),
    "Give me some background on this: {}",
)
_SENTENCE_TOKENS = 28
_EXCERPT_TOKENS = _SENTENCE_TOKENS, 72, _SENTENCE_TOKENS, 160, 72, _SENTENCE_TOKENS, 72
_PLAIN_TEXT_TOKENS = 256
_CHAT_TOKENS = 320
_CHAT_OPENING_TOKENS = 32  # Many models write nonsense without their first tokens.
_SENTENCE = regex.compile(r".+?(?:[.!?]+(?=\s)|[。！？]|\n|$)\s*", regex.DOTALL)


def domain_prompts(
    documents: Sequence[str], tokenizer: PreTrainedTokenizerBase, seed: int
) -> Iterator[tuple[int, list[int]]]:
    """Yield prompts without end, from each document in turn: its index, and the prompt's ids.

    A chat model is asked about an excerpt, or given a chat up to one of the user's turns. Any
    other model, or one whose template refuses that, gets an excerpt to continue.
    """
    rng, own = random.Random(seed), PackTokenizer.over(tokenizer, len(tokenizer))
    order = rng.sample(range(len(documents)), len(documents))
    for index, length in zip(cycle(order), cycle(_EXCERPT_TOKENS)):
        yield index, _prompt(documents[index], length, own, rng)


def _prompt(document: str, length: int, tokenizer: PackTokenizer, rng: random.Random) -> list[int]:
    base = tokenizer.base_tokenizer
    if tokenizer.chat_template is not None:
        if ids := _from_chat(chat_of(document), tokenizer, rng):
            return ids
        template = rng.choice(_ABOUT_A_SENTENCE if length == _SENTENCE_TOKENS else _ABOUT_A_PASSAGE)
        request = template.format(_excerpt(document, base, length, rng))
        if ids := _encode([{"role": "user", "content": request}], tokenizer):
            return ids
    text = _excerpt(document, base, _PLAIN_TEXT_TOKENS, rng)
    ids = base.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    return [start_token_id(base), *ids]


def _excerpt(
    document: str, tokenizer: PreTrainedTokenizerBase, length: int, rng: random.Random
) -> str:
    """Return some sentences in a row, of about `length` tokens in all."""
    sentences = _SENTENCE.findall(document)
    offsets = tokenizer(
        sentences, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    ).offset_mapping
    starts = [at for at in range(len(sentences)) if sum(map(len, offsets[at:])) >= length]
    first, text, count = rng.choice(starts or [0]), "", 0
    for sentence, spans in zip(sentences[first:], offsets[first:], strict=True):
        room = length * 3 // 2 - count
        text += sentence[: spans[room][0]] if len(spans) > room else sentence
        count += len(spans)
        if count >= length * 3 // 4:
            break
    return text.strip()


def _from_chat(chat: Chat, tokenizer: PackTokenizer, rng: random.Random) -> list[int]:
    """Return the ids of a chat up to one of the user's turns, less its middle if it is long."""
    chat = list(dropwhile(lambda message: message["role"] not in ("system", "user"), chat))
    ends = [end for end, message in enumerate(chat, 1) if message["role"] == "user"]
    ids = _encode(chat[: rng.choice(ends)], tokenizer) if ends else []
    del ids[_CHAT_OPENING_TOKENS : _CHAT_OPENING_TOKENS - _CHAT_TOKENS]
    return ids


def _encode(chat: Chat, tokenizer: PackTokenizer) -> list[int]:
    """Return a chat's ids, or none if the template refuses it for its roles."""
    try:
        return encode_chat(tokenizer, list(map(dict, chat)))
    except SideVocabError:
        return []
