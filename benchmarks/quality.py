"""Measure one pack on test text: python benchmarks/quality.py PACK TEST_FILE

Costs, savings and rates are percentages. docs/benchmarks.md says what each check does.
"""

import json
from collections.abc import Callable, Sequence
from enum import StrEnum
from itertools import product
from operator import truediv
from pathlib import Path
from typing import Annotated, Any

import typer
from health import continue_all, copying, describe_writing, recall
from scoring import TextScores, bits, encode, evenly, passages, percent, read_lines, rise

import sidevocab
from sidevocab.cli.options import LocalModel, PackName, base_of, load_base
from sidevocab.model.architectures import start_token_id

_LONG_PASSAGE_BYTES = 6000
_WRITTEN_TOKENS = 64
_WAYS_OF_WRITING = list(product(["base", "pack"], ["greedy", "sampled"]))
_COPIED_PIECES = 8
_REQUEST = "Write the next paragraph of this text, in its language:\n\n"


class Check(StrEnum):
    domain = "domain"
    ordinary = "ordinary"
    read_only = "read_only"
    long = "long"
    copying = "copying"
    recall = "recall"
    writing = "writing"


class QualityChecks:
    """Has a method for each `Check`. With `chat`, prompts go through the chat template."""

    def __init__(
        self, vocab: sidevocab.SideVocab, lines: list[str], count: int, *, chat: bool
    ) -> None:
        self._vocab, self._lines, self._count, self._chat = vocab, lines, count, chat
        self._pack = vocab.packs["pack"]

    def domain(self) -> dict[str, Any]:
        if self._chat:
            return self._second_halves("pack")
        return self.on(passages(self._lines), self._count)

    def on(self, texts: Sequence[str], count: int) -> dict[str, Any]:
        vocab = self._vocab
        vocab.use()
        base = TextScores.of(vocab.model, vocab.tokenizer, texts, count)
        vocab.use("pack")
        return base.compare(vocab.model, vocab.tokenizer)

    def read_only(self) -> dict[str, Any]:
        if self._chat:
            return self._second_halves("read-only")
        return self._after_a_prompt(passages(self._lines), self._count)

    def long(self) -> dict[str, Any]:
        size = min(_LONG_PASSAGE_BYTES, self._vocab.model.config.max_position_embeddings * 3 // 4)
        texts, count = passages([" ".join(self._lines)], size)[:-1], max(1, self._count // 10)
        return (self._after_a_prompt if self._pack.read_only else self.on)(texts, count)

    def copying(self) -> dict[str, Any]:
        return self._by_use(copying)

    def recall(self) -> dict[str, Any]:
        return self._by_use(recall)

    def writing(self) -> dict[str, Any]:
        vocab, figures = self._vocab, {}
        prompt_texts = evenly(passages(self._lines, 150), self._count // 2)
        for name, way in _WAYS_OF_WRITING:
            self._use(name)
            prompts = list(map(self._prompt, prompt_texts))
            written = continue_all(
                vocab.model, vocab.tokenizer, prompts, _WRITTEN_TOKENS, sample=way == "sampled"
            )
            self._use("pack")  # Terms are counted in every text, whoever wrote it.
            figures[f"{name}, {way}"] = describe_writing(written, vocab.tokenizer, _WRITTEN_TOKENS)
        return figures

    def _by_use(self, measure: Callable[..., float]) -> dict[str, Any]:
        vocab, rates = self._vocab, {}
        terms = [term.text for term in self._pack.terms if len(term.forms[0]) <= _COPIED_PIECES]
        for name in ("base", "pack", "read-only"):
            self._use(name)
            rates[name] = measure(vocab.model, vocab.tokenizer, terms, self._count)
        return rates

    def _after_a_prompt(self, texts: Sequence[str], count: int) -> dict[str, Any]:
        """Return the cost of a text's second half in base tokens, after its first is merged."""
        vocab, scores = self._vocab, []
        self._use("read-only")
        merged = [[start_token_id(vocab.tokenizer), *encode(vocab.tokenizer, t)] for t in texts]
        halves = [(ids[: len(ids) // 2], ids[len(ids) // 2 :]) for ids in evenly(merged, count)]
        for name, read in ("base", vocab.expand), ("read-only", list):
            self._use(name)
            scores.append([bits(vocab.model, read(a), vocab.expand(b)) for a, b in halves])
        lengths = (sum(len(ids) - 1 for ids in rows) for rows in (merged, vocab.expand(merged)))
        return {"tokens_saved": percent(1 - truediv(*lengths)), **rise(*scores)}

    def _second_halves(self, name: str) -> dict[str, Any]:
        """Return the cost of a passage's second half as a chat's reply to its first."""
        vocab, scores, tokens = self._vocab, [], []
        pairs = [passages([text], 520) for text in evenly(passages(self._lines), self._count)]
        pairs = [parts for parts in pairs if len(parts) > 1]
        for side in ("base", name):
            self._use(side)
            reply_tokenizer = vocab.tokenizer if side == "pack" else vocab.tokenizer.base_tokenizer
            prompts = [self._prompt(parts[0]) for parts in pairs]
            replies = [encode(reply_tokenizer, parts[1]) for parts in pairs]
            scores.append([bits(vocab.model, *pair) for pair in zip(prompts, replies, strict=True)])
            tokens.append(sum(map(len, prompts + replies if name == "pack" else prompts)))
        return {"tokens_saved": percent(1 - tokens[1] / tokens[0]), **rise(*scores)}

    def _prompt(self, text: str) -> list[int]:
        tokenizer = self._vocab.tokenizer
        if not self._chat:
            return [start_token_id(tokenizer), *encode(tokenizer, text)]
        messages = [{"role": "user", "content": _REQUEST + text}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def _use(self, name: str) -> None:
        self._vocab.use(*([] if name == "base" else [name]))


def main(
    pack: PackName,
    test: Annotated[Path, typer.Argument(help="Domain text, one document a line.")],
    ordinary: Annotated[Path | None, typer.Option(help="Text from outside the domain.")] = None,
    check: Annotated[list[Check] | None, typer.Option(help="By default, all of them.")] = None,
    chat: Annotated[bool, typer.Option(help="Go through the base's chat template.")] = False,
    count: Annotated[int, typer.Option(min=8, help="How many passages to score.")] = 64,
    model: LocalModel = None,
) -> None:
    loaded = sidevocab.Pack.from_pretrained(pack)
    vocab = sidevocab.wrap(*load_base(*base_of(loaded, model)))
    vocab.load(loaded, "pack", merge_terms=True)
    vocab.load(loaded, "read-only", read_only=True)
    if loaded.read_only:  # The others score text in merged tokens, which it never writes.
        check = check or [Check.read_only, Check.long, Check.copying, Check.recall, Check.writing]
    checks = QualityChecks(vocab, read_lines(test), count, chat=chat)
    for name in check or Check:
        if name is not Check.ordinary:
            print(json.dumps({name: getattr(checks, name)()}), flush=True)
        elif ordinary:
            print(json.dumps({name: checks.on(passages(read_lines(ordinary)), count)}), flush=True)


if __name__ == "__main__":
    typer.run(main)
