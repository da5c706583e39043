"""The figures and checks that say whether a pack keeps its budget."""

from collections.abc import Sequence

from sidevocab.config import BuildConfig
from sidevocab.evaluation import fidelity
from sidevocab.evaluation.figures import paired_loss
from sidevocab.evaluation.passages import PassageScore
from sidevocab.evaluation.report import Check, Figure
from sidevocab.evaluation.scoring import PairedLoss, evenly_spaced
from sidevocab.pack import Pack
from sidevocab.pack.manifest import Fidelity, Rate

_PASSAGES_PER_LONG_ONE = 8
_RECALL_TRIALS_PER_PASSAGE = 3
_TRADED = "it was built without fidelity"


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
    pack: Pack,
    texts: Sequence[str],
    continuations: Sequence[str],
    passages: int,
) -> Fidelity:
    """Measure copying on `texts`, recall of the pack's terms, and their rate in `continuations`."""
    asked = fidelity.terms_to_recall(pack.terms, _RECALL_TRIALS_PER_PASSAGE * passages)
    return Fidelity(
        copied=fidelity.rate_of(fidelity.copying_trials(predictor, texts, passages)),
        recalled=fidelity.rate_of(fidelity.recall_trials(predictor, asked)),
        written=fidelity.rate_of(fidelity.term_rate_trials(predictor, continuations)),
    )


def fidelity_figures(rates: Fidelity) -> dict[str, Figure]:
    """Return a figure for each of the `rates` that had any trials."""
    labels = {
        "copied": "Terms copied, of {:,} (%)",
        "recalled": "Terms recalled, of {:,} (%)",
        "terms_sampled": "Terms sampled, of {:,} tokens (%)",
    }
    return {
        name: Figure(label=label.format(rate.trials), base=rate.base, pack=rate.pack)
        for (name, label), (_, rate) in zip(labels.items(), rates, strict=True)
        if rate.trials
    }


def domain_checks(pack: Pack, scores: Sequence[PassageScore], *, has_terms: bool) -> list[Check]:
    """Check the cost in the domain. A pack that its user trained has no budget to keep."""
    budget = _budget(pack)
    if budget is None and set(pack.terms) <= set(pack.trained_terms):
        return []
    loss = paired_loss(scores, with_quiet_cost=False)
    change = loss.cost if any(loss.base) else None
    figure = Figure(label="", base=0, pack=0, change=change, interval=loss.interval)
    check = _cost_check("The domain", figure, (budget or BuildConfig()).max_cost)
    if check.passed and not has_terms:
        return [Check(label=check.label, passed=None, detail="no term occurs in the text")]
    return [check]


def fidelity_checks(pack: Pack, long: Figure, rates: Fidelity) -> list[Check]:
    """Check the rest of a built causal pack's budget."""
    budget = _budget(pack)
    if budget is None:
        return []
    checks = [
        _cost_check("Long passages", long, budget.max_cost),
        _rate_check("Terms copied", rates.copied, rates.verdicts["copied"]),
        _rate_check("Terms recalled", rates.recalled, rates.verdicts["recalled"]),
        _rate_check("Terms sampled in proportion", rates.written, rates.verdicts["written"]),
    ]
    if budget.fidelity:
        return checks
    return [Check(label=check.label, passed=None, detail=_TRADED) for check in checks]


def _budget(pack: Pack) -> BuildConfig | None:
    """Return the loosest limits of the pack's builds, if it has any."""
    builds = [version.training.settings for version in pack.versions if version.training]
    if not builds:
        return None
    return BuildConfig(
        max_cost=max(build.max_cost for build in builds),
        fidelity=all(build.fidelity for build in builds),
    )


def _cost_check(text: str, loss: Figure, max_cost: float) -> Check:
    label = f"{text} within {max_cost:g}%"
    if loss.change is None:
        return Check(label=label, passed=None, detail="too little text to tell")
    return Check(label=label, passed=loss.change <= max_cost, detail=loss.change_text)


def _rate_check(label: str, rate: Rate, passed: bool | None) -> Check:
    detail = "too few cases to tell" if passed is None else str(rate)
    return Check(label=label, passed=passed, detail=detail)
