"""The figures and checks that say whether a pack keeps its budget."""

from collections.abc import Sequence

from sidevocab.config import BuildConfig
from sidevocab.evaluation import fidelity
from sidevocab.evaluation.figures import paired_loss
from sidevocab.evaluation.passages import PassageScore
from sidevocab.evaluation.report import Check, Figure
from sidevocab.evaluation.scoring import PairedLoss, evenly_spaced
from sidevocab.pack import Pack
from sidevocab.pack.manifest import (
    BYTES_PER_USE,
    MIN_CASES,
    MIN_SCORED_TOKENS,
    Fidelity,
    Rate,
    Training,
    dilution,
)

_PASSAGES_PER_LONG_ONE = 8
_MORE = "Give more text that has the terms, or raise --passages"


def long_figure(predictor: fidelity.Predictor, texts: Sequence[str], passages: int) -> Figure:
    """Return the loss on long passages of `texts`, an eighth as many as the short `passages`."""
    count = max(1, passages // _PASSAGES_PER_LONG_ONE)
    comparisons = fidelity.compare(predictor, evenly_spaced(fidelity.long_passages(texts), count))
    loss = PairedLoss(
        base=[float(comparison.base.nll.sum()) for comparison in comparisons],
        pack=[float(comparison.pack.nll.sum()) for comparison in comparisons],
        groups=range(len(comparisons)),
    )
    base_tokens = sum(int(comparison.lengths.sum()) for comparison in comparisons)
    return Figure(
        label="Nats per base token, long passages",
        base=round(sum(loss.base) / base_tokens, 4),
        pack=round(sum(loss.pack) / base_tokens, 4),
        change=loss.cost,
        interval=loss.interval,
    )


def fidelity_rates(
    predictor: fidelity.Predictor,
    recalled: Rate,
    texts: Sequence[str],
    continuations: Sequence[str],
    passages: int,
) -> Fidelity:
    """Measure copying on `texts` and the rate of terms in `continuations`, beside `recalled`."""
    return Fidelity(
        copied=fidelity.rate_of(fidelity.copying_trials(predictor, texts, passages)),
        recalled=recalled,
        written=fidelity.rate_of(fidelity.term_rate_trials(predictor, continuations)),
    )


def fidelity_figures(rates: Fidelity) -> dict[str, Figure]:
    """Return a figure for each of the `rates` that had any trials."""
    labels = {
        "copied": "Terms copied, of {:,} (%)",
        "recalled": "Terms recalled freely, of {:,} (%)",
        "terms_sampled": "Terms sampled, of {:,} tokens (%)",
    }
    return {
        name: Figure(label=label.format(rate.trials), base=rate.base, pack=rate.pack)
        for (name, label), (_, rate) in zip(labels.items(), rates, strict=True)
        if rate.trials
    }


def domain_checks(pack: Pack, scores: Sequence[PassageScore]) -> list[Check]:
    """Check the cost in the domain. A pack that its user trained has no budget to keep."""
    builds = _builds(pack)
    if not builds and set(pack.terms) <= set(pack.trained_terms):
        return []
    loss = paired_loss(scores, with_quiet_cost=False)
    figure = Figure(label="", base=0, pack=0, change=loss.cost, interval=loss.interval)
    cost, detail = loss.cost, figure.change_text
    if builds and not any(build.had_corpus for build in builds):  # As the build judged it.
        size = sum(len(score.passage.text.encode()) for score in scores)
        cost *= dilution(size, _term_uses(scores))
        if cost != loss.cost:
            detail += f", which is {cost:+.1f}% at one term in {BYTES_PER_USE} bytes"
    lack = _lack_of_terms(scores) or _lack_of_text(scores, "domain")
    return [_cost_check("The domain", cost, _budget(pack).max_cost, detail, lack)]


def ordinary_checks(
    pack: Pack, scores: Sequence[PassageScore], *, is_synthetic: bool
) -> list[Check]:
    """Check the cost on ordinary text, if any was given or the base wrote some."""
    if not scores:
        return []
    loss = paired_loss(scores)
    figure = Figure(label="", base=0, pack=0, change=loss.cost, interval=loss.interval)
    detail = figure.change_text + (", on text that the base wrote" if is_synthetic else "")
    limit, lack = _budget(pack).max_ordinary_cost, _lack_of_text(scores, "--ordinary")
    return [_cost_check("Ordinary text", loss.cost, limit, detail, lack)]


def fidelity_checks(
    pack: Pack, scores: Sequence[PassageScore], long: Figure, rates: Fidelity
) -> list[Check]:
    """Check the rest of a causal pack's budget, if it was built with `fidelity`.

    Recall is the price of merging, which a build reports and doesn't limit. So it has no check.
    """
    builds, budget = _builds(pack), _budget(pack)
    if not (builds and budget.fidelity):
        return []
    checks = [_rate_check("Terms copied", rates.copied, rates.verdicts["copied"])]
    if any(build.had_corpus for build in builds):  # Synthetic text has no long passages.
        cost, lack = long.change or 0, _lack_of_terms(scores)
        checks.insert(
            0, _cost_check("Long passages", cost, budget.max_cost, long.change_text, lack)
        )
    if not pack.read_only:
        label = "Terms sampled in proportion"
        checks.append(_rate_check(label, rates.written, rates.verdicts["written"]))
    return checks


def _builds(pack: Pack) -> list[Training]:
    return [version.training for version in pack.versions if version.training]


def _budget(pack: Pack) -> BuildConfig:
    """Return the loosest limits of the pack's builds, or the defaults if it has none."""
    settings = [build.settings for build in _builds(pack)] or [BuildConfig()]
    return BuildConfig(
        max_cost=max(build.max_cost for build in settings),
        max_ordinary_cost=max(build.max_ordinary_cost for build in settings),
        fidelity=all(build.fidelity for build in settings),
    )


def _term_uses(scores: Sequence[PassageScore]) -> int:
    return sum(score.passage.term_uses for score in scores)


def _lack_of_terms(scores: Sequence[PassageScore]) -> str | None:
    uses = _term_uses(scores)
    return f"only {uses} uses of terms were read. {_MORE}" if uses < MIN_CASES else None


def _lack_of_text(scores: Sequence[PassageScore], kind: str) -> str | None:
    tokens = sum(score.passage.tokens for score in scores if score.size)
    if tokens >= MIN_SCORED_TOKENS:
        return None
    return f"only {tokens} tokens were read. Give more {kind} text, or raise --passages"


def _cost_check(text: str, cost: float, limit: float, detail: str, lack: str | None) -> Check:
    """Check a cost against its limit. With a `lack` of cases, it can fail but not pass."""
    label = f"{text} within {limit:g}%"
    if lack and cost <= limit:
        return Check(label=label, passed=None, detail=lack)
    return Check(label=label, passed=cost <= limit, detail=detail)


def _rate_check(label: str, rate: Rate, passed: bool | None) -> Check:
    detail = f"too few cases: {rate}. {_MORE}" if passed is None else str(rate)
    return Check(label=label, passed=passed, detail=detail)
