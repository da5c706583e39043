"""The checks that a pack must pass before it ships."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import einops
import torch
from torch import Tensor

from sidevocab.config import BuildConfig
from sidevocab.evaluation.figures import loss_figure
from sidevocab.evaluation.losses import PassageScore
from sidevocab.evaluation.predictor import Predictor
from sidevocab.evaluation.report import Check, TermReport
from sidevocab.model.view import SAMPLE_TEXT, ModelView, same_draws
from sidevocab.pack import Pack
from sidevocab.pack.manifest import (
    BYTES_PER_USE,
    MIN_CASES,
    MIN_SCORED_TOKENS,
    Fidelity,
    Training,
    dilution,
)
from sidevocab.terms import has_unknown
from sidevocab.tokenization.tokenizer import PackTokenizer

_BATCH_SIZE = 500
_MIN_SHARE_NEAR_RELATED = 0.9
_MORE_TERMS = "Give more text that has the terms, or raise --passages"


class RoundTrip(NamedTuple):
    """The result of encoding and decoding the documents, with the base's tokenizer and the pack's.

    Attributes:
        check: Whether each document decoded alike.
        base_counts: How often each id occurs in the base's encodings.
        pack_counts: How often each id occurs in the pack's.
    """

    check: Check
    base_counts: Counter[int]
    pack_counts: Counter[int]


def round_trip(tokenizer: PackTokenizer, texts: Sequence[str]) -> RoundTrip:
    """Check that each text decodes as its base tokens do, and count the ids in the same pass."""
    base_tokenizer = tokenizer.base_tokenizer
    # These decode to the term as listed, and may take a space's or a whole unknown word's place.
    literal_ids = {
        token_id
        for token_id, (term, form) in tokenizer.backend_tokenizer.active[0].in_use.items()
        if term.is_added_token or has_unknown(form)
    }
    base_counts: Counter[int] = Counter()
    pack_counts: Counter[int] = Counter()
    intact = 0
    for start in range(0, len(texts), _BATCH_SIZE):
        batch = list(texts[start : start + _BATCH_SIZE])
        base_rows = base_tokenizer(batch, add_special_tokens=False, verbose=False).input_ids
        pack_rows = tokenizer(batch, add_special_tokens=False, verbose=False).input_ids
        for base_ids, pack_ids in zip(base_rows, pack_rows, strict=True):
            base_counts.update(base_ids)
            pack_counts.update(pack_ids)
            if literal_ids.isdisjoint(pack_ids):
                intact += tokenizer.decode(pack_ids) == base_tokenizer.decode(base_ids)
            else:
                intact += _keeps_known_text(tokenizer, base_ids, pack_ids)

    detail = f"{intact:,} of {len(texts):,} documents decode as the base's tokens do"
    check = Check(label="Round trip", passed=intact == len(texts), detail=detail)
    return RoundTrip(check, base_counts, pack_counts)


def _keeps_known_text(tokenizer: PackTokenizer, base_ids: list[int], pack_ids: list[int]) -> bool:
    """Return whether the characters that the base knows are a subsequence of the pack's text."""
    normalize = tokenizer.backend_tokenizer.base_encoder.normalized
    known_ids = [token_id for token_id in base_ids if token_id != tokenizer.unk_token_id]
    known_text = normalize(tokenizer.decode(known_ids)).replace(" ", "")
    remaining = iter(normalize(tokenizer.decode(pack_ids)))
    return all(character in remaining for character in known_text)  # `in` consumes the iterator.


def finite_weights(pack: Pack, view: ModelView) -> Check:
    """Check for NaN and infinity in the pack itself, since loading would refuse it."""
    side = pack.fold(view)
    values, _ = einops.pack([side.inputs, side.outputs, side.bias], "ids *")
    is_finite = values.isfinite().all(1)
    detail = f"{int(is_finite.sum()):,} of {len(is_finite):,} ids"
    return Check(label="Finite weights", passed=bool(is_finite.all()), detail=detail)


@same_draws()
def sample_logits(view: ModelView, pack: Pack) -> Tensor:
    """Return the base's logit columns for a fixed text in base tokens: (1, length, columns).

    A model without a head gives its hidden states. Base tokens that the pack retrains are left out
    of both the text and the columns.
    """
    listed = {term.base_id for term in pack.terms}
    ids = view.tokenizer.encode(SAMPLE_TEXT, verbose=False)[: view.context_length]
    output: Tensor = view.run(torch.tensor([[i for i in ids if i not in listed]]))[0]
    columns = [column for column in range(view.head_size) if column not in listed]
    return output[..., columns] if view.head else output


def base_unchanged(plain: Tensor, wrapped: Tensor) -> Check:
    """Check that `sample_logits` gave the same bits without the pack and with it."""
    largest_gap = float((plain - wrapped).abs().max())
    detail = f"with the pack, base logits differ by {largest_gap:g}"
    return Check(label="Base unchanged", passed=torch.equal(plain, wrapped), detail=detail)


def near_related_words(terms: Sequence[TermReport]) -> list[Check]:
    """Check that most terms lie near their related words, if any has some."""
    is_near = [term.is_near_related for term in terms if term.is_near_related is not None]
    passed = sum(is_near) >= _MIN_SHARE_NEAR_RELATED * len(is_near)
    detail = f"{sum(is_near):,} of {len(is_near):,}"
    check = Check(label="Terms near related words", passed=passed, detail=detail)
    return [check] if is_near else []


class BudgetChecks:
    """Checks a pack against the loosest limits of its builds, or if it has none, the defaults.

    Args:
        pack: The pack.
        predictor: The base and that pack.
        scores: The scored passages, by kind of text: "domain", "ordinary", and for a causal model
            "long".
    """

    def __init__(
        self, pack: Pack, predictor: Predictor, scores: dict[str, list[PassageScore]]
    ) -> None:
        self._pack, self._view, self._scores = pack, predictor.view, scores
        self._builds: list[Training] = [v.training for v in pack.versions if v.training]
        self._settings = [build.settings for build in self._builds] or [BuildConfig()]
        self._had_corpus = any(build.had_corpus for build in self._builds)
        self._uses = sum(predictor.encoder.count_terms(score.ids) for score in scores["domain"])

    def domain(self) -> list[Check]:
        """Check the rise in loss in the domain. A pack that its user trained has no limit there."""
        if not self._builds and set(self._pack.terms) <= set(self._pack.trained_terms):
            return []
        scores = self._scores["domain"]
        figure = loss_figure(scores, self._view, "domain", untrained_is_free=True)
        cost, detail = figure.change or 0, figure.change_text
        if self._builds and not self._had_corpus:  # It is scaled as in the build.
            scale = dilution(sum(len(score.passage.text.encode()) for score in scores), self._uses)
            if cost * scale != cost:
                cost *= scale
                detail += f", which is {cost:+.1f}% at one term in {BYTES_PER_USE} bytes"
        lack = self._lack_of_terms() or _lack_of_text(scores, "domain")
        return [_loss_check("In-domain loss", cost, self._max_cost, detail, lack)]

    def fidelity(self, rates: Fidelity) -> list[Check]:
        """Check the other limits of a causal pack, if it was built with `fidelity`.

        Recall in free generation is reported but not limited, so it has no check.
        """
        if not (self._builds and all(settings.fidelity for settings in self._settings)):
            return []
        checks = []
        if self._had_corpus:  # Synthetic text has no long passages.
            long = loss_figure(self._scores["long"], self._view, "long", untrained_is_free=True)
            cost, limit, lack = long.change or 0, self._max_cost, self._lack_of_terms()
            checks.append(_loss_check("Loss on long passages", cost, limit, long.change_text, lack))
        labels = {"copied": "Terms copied"}
        if not self._pack.read_only:
            labels["written"] = "Terms sampled in proportion"
        for name, label in labels.items():
            rate, passed = getattr(rates, name), rates.verdicts[name]
            detail = f"too few cases: {rate}. {_MORE_TERMS}" if passed is None else str(rate)
            checks.append(Check(label=label, passed=passed, detail=detail))
        return checks

    def ordinary(self, *, is_synthetic: bool) -> list[Check]:
        """Check the rise in loss on out-of-domain text, if there is any."""
        if not (scores := self._scores["ordinary"]):
            return []
        figure = loss_figure(scores, self._view, "ordinary")
        detail = figure.change_text + (", on synthetic text" if is_synthetic else "")
        limit = max(settings.max_ordinary_cost for settings in self._settings)
        label, lack = "Ordinary (out-of-domain) loss", _lack_of_text(scores, "--ordinary")
        return [_loss_check(label, figure.change or 0, limit, detail, lack)]

    @property
    def _max_cost(self) -> float:
        return max(settings.max_cost for settings in self._settings)

    def _lack_of_terms(self) -> str | None:
        if self._uses >= MIN_CASES:
            return None
        return f"only {self._uses} uses of terms were read. {_MORE_TERMS}"


def _lack_of_text(scores: Sequence[PassageScore], kind: str) -> str | None:
    tokens = sum(len(score.ids) for score in scores if score.size)
    if tokens >= MIN_SCORED_TOKENS:
        return None
    return f"only {tokens} tokens were read. Give more {kind} text, or raise --passages"


def _loss_check(name: str, cost: float, limit: float, detail: str, lack: str | None) -> Check:
    """Check a rise in loss against its limit. With a `lack` of data, it can fail but not pass."""
    label = f"{name} within {limit:g}%"
    if lack and cost <= limit:
        return Check(label=label, passed=None, detail=lack)
    return Check(label=label, passed=cost <= limit, detail=detail)
