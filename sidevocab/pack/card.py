"""Describing a pack to people: its summary, and its model card."""

import re
from collections.abc import Sequence

from sidevocab.pack.manifest import (
    BYTES_PER_USE,
    AnyMeasure,
    Manifest,
    MaskedMeasure,
    ReadoutMeasure,
    Training,
    dilution,
)
from sidevocab.terms import Term, count_forms

CARD_SOURCE = "this pack's folder or Hub id"
"""Stands in the card's example until a push replaces it with the repository's id."""

SUMMARY_LABELS = (
    *("Base model", "Terms", "State", "Removed terms", "Measured", "Tokens saved", "Bits per byte"),
    *("Neighbours' loss", "Terms guessed", "Unknown tokens", "Reading alone", "Ordinary text"),
    *("Listed terms", "Long passages", "Terms copied", "Terms recalled", "Terms sampled"),
    *("Read-only use", "Base tokens", "Drafter", "Masked loss", "Embeddings", "Output"),
    *("Meanings", "Key words in replies", "Queries that find the meaning", "Not learned"),
)
"""Every label that `summary` gives or once gave. An edited card's other lines are its author's."""

_NO_TERMS = "none: it only drafts, and the text is the base's own"
_TERMS_SHOWN = 20
_MIN_MASKED_TERMS = 20  # For a percentage.
_MIN_ORDINARY_USES = 20
_RATE_REMARKS = {True: "", False: ", which is OUTSIDE the budget", None: ": too few cases to judge"}


def untrained_count(manifest: Manifest, all_terms: Sequence[Term]) -> int:
    """Count the terms that are neither trained nor removed."""
    trained = manifest.trained_terms
    return sum(not (term.removed or index in trained) for index, term in enumerate(all_terms))


def headline(manifest: Manifest, all_terms: Sequence[Term], terms: Sequence[Term]) -> str:
    """Describe a pack in one line. The arguments are as for `summary`."""
    if not all_terms:
        return f"Pack that drafts for {manifest.base.label}"
    untrained = untrained_count(manifest, all_terms)
    if not untrained:
        state = "trained"
    elif untrained >= len(terms):
        state = "untrained"
    else:
        state = f"{untrained:,} of them untrained"
    noun = "term" if len(terms) == 1 else "terms"
    return f"Pack of {len(terms):,} {noun} for {manifest.base.label}, {state}"


def summary(manifest: Manifest, all_terms: Sequence[Term], terms: Sequence[Term]) -> dict[str, str]:
    """Say what a pack is, what it saves and what it costs.

    Args:
        manifest: The pack's manifest.
        all_terms: Its terms, with those that were removed.
        terms: Its terms in use.

    Returns:
        A few lines of text, by their labels.
    """
    lines = {
        "Base model": manifest.base.label,
        "Terms": f"{len(terms):,} ({count_forms(all_terms):,} ids)" if all_terms else _NO_TERMS,
    }
    if base_tokens := sum(term.base_id is not None for term in terms):
        lines["Base tokens"] = f"{base_tokens:,} of them, which have its rows while it is active"
    if drafting := manifest.drafting:
        state = "trained" if drafting.completed else "interrupted while it was trained"
        lines["Drafter"] = f"{state} on {drafting.text_tokens:,} tokens"
    lines |= _meaning_lines(manifest, [term for term in terms if term.meaning])
    caveats = _caveats(manifest, all_terms, len(terms))
    if caveats:
        lines["State"] = "; ".join(caveats)
    not_erased = sum(term.removed and bool(term.text) for term in all_terms)
    if not_erased:
        lines["Removed terms"] = f"{not_erased:,} still in its files, for rolling back"

    training = manifest.training
    if training is None:
        return lines
    if len(manifest.versions) > 1 or not training.had_corpus:
        number = [version.training for version in manifest.versions].index(training) + 1
        text = "its corpus" if training.had_corpus else "text written for them, not on real text"
        lines["Measured"] = f"when version {number}'s terms were trained, on {text}"
    return lines | _figures(training)


def model_card(manifest: Manifest, all_terms: Sequence[Term], terms: Sequence[Term]) -> str:
    """Return the pack's README.md. The arguments are as for `summary`."""
    base = manifest.base
    lines = summary(manifest, all_terms, terms)
    model_argument = "" if base.name else ', model="the base\'s folder"'
    metadata = ["library_name: sidevocab", "tags: [sidevocab]"]
    if base.name:
        metadata += [f'base_model: "{base.name}"', "base_model_relation: adapter"]
    purpose = "gives each of its terms one token" if terms else "drafts text for the base to check"
    order = "Those that save the most"
    if any(term.meaning for term in terms):
        purpose, order = (
            "teaches what its terms mean, and holds their definitions",
            "The first ones",
        )
    listing = [
        *("## Terms", "", f"{order}. `terms.jsonl` lists them all.", ""),
        *(f"- {_code_span(term.text)}" for term in most_saving(terms, _TERMS_SHOWN)),
        "",
    ]
    return "\n".join(
        [
            "---",
            *metadata,
            "---",
            "",
            f"# A sidevocab pack for {base.label}",
            "",
            f"It {purpose}. The base model's weights stay as they are.",
            "",
            *(f"- **{label}:** {value}" for label, value in lines.items()),
            "",
            "## Use",
            "",
            "```python",
            "import sidevocab",
            "",
            f'vocab = sidevocab.from_pretrained("{CARD_SOURCE}"{model_argument})',
            'inputs = vocab.tokenizer(text, return_tensors="pt").to(vocab.model.device)',
            "vocab.model(**inputs)" if terms else "vocab.model.generate(**inputs)",
            "```",
            "",
            *(listing if terms else ()),
        ]
    )


def most_saving(terms: Sequence[Term], count: int) -> list[Term]:
    """Return the `count` terms that saved the most tokens in the training text."""
    return sorted(terms, key=lambda term: -term.tokens_saved)[:count]


def _caveats(manifest: Manifest, all_terms: Sequence[Term], term_count: int) -> list[str]:
    caveats = []
    untrained = untrained_count(manifest, all_terms)
    if untrained:
        is_all = untrained >= term_count
        which = "untrained" if is_all else f"{untrained:,} of its terms are untrained"
        trained = manifest.trained_terms
        if all(t.meaning or t.removed or i in trained for i, t in enumerate(all_terms)):
            caveats.append(f"{which}: the model reads such a meaning as if it were pasted in")
        else:
            caveats.append(f"{which}: reading such terms costs the model accuracy")
    if any(version.change == "tuned" for version in manifest.versions):
        caveats.append("trained by its user's own code, and not measured after that")
    elif any(record and not record.completed for record in (manifest.training, manifest.meanings)):
        caveats.append("interrupted before training ended")
    return caveats


def _meaning_lines(manifest: Manifest, terms: Sequence[Term]) -> dict[str, str]:
    """Return the lines on `terms`, which have meanings."""
    if not terms:
        return {}
    ids = sum(len(term.meaning) for term in terms) / len(terms)
    lines = {"Meanings": f"{len(terms):,}, which take {ids:.1f} ids each in a text"}
    if (record := manifest.meanings) and record.checked:
        label = "Key words in replies" if manifest.anchored else "Queries that find the meaning"
        lines[label] = (
            f"{record.pack:.0f}%, against {record.plain:.0f}% for the plain model and "
            f"{record.pasted:.0f}% with the meaning pasted in (terms checked: {record.checked:,})"
        )
    if unlearned := [term.text for term in terms if term.is_learned is False]:
        rest = len(unlearned) - _TERMS_SHOWN
        names = ", ".join(map(_code_span, unlearned[:_TERMS_SHOWN]))
        more = f" and {rest:,} more" if rest > 0 else ""
        lines["Not learned"] = f"{names}{more}: the base misses these even when they are pasted in"
    return lines


def _figures(training: Training) -> dict[str, str]:
    held_out = training.held_out
    loss = _loss_against(held_out, training)
    text = "held-out" if training.had_corpus else "the written"
    lines = {"Tokens saved": f"{held_out.tokens_saved:.1f}% of {text} text"}
    if isinstance(held_out, ReadoutMeasure):
        lines["Embeddings" if held_out.output == "embedding" else "Output"] = loss
    elif isinstance(held_out, MaskedMeasure):
        lines |= _masked_figures(held_out, loss)
    else:
        lines["Bits per byte"] = loss
        lines |= _fidelity(training)
    has_head = not isinstance(held_out, ReadoutMeasure)
    if has_head and held_out.is_telling and not training.fidelity:
        lines["Reading alone"] = f"{held_out.read_only_cost:+.1f}%"
    if has_head or training.ordinary:
        lines["Ordinary text"] = _ordinary_cost(training)

    listed = training.listed_terms
    if listed:
        cost = f"and cost {listed.cost:+.1f}%" if listed.is_telling else "at an unknown cost"
        lines["Listed terms"] = (
            f"alone they save {listed.tokens_saved:.1f}% {cost} "
            f"(uses in held-out text: {listed.term_uses:,})"
        )
    return lines


def _masked_figures(measure: MaskedMeasure, loss: str) -> dict[str, str]:
    beside = measure.neighbours
    lines = {"Masked loss" if beside else "Neighbours' loss": loss}
    if beside and beside.masked_tokens:
        change = f"{beside.base_loss:.3f} -> {beside.pack_loss:.3f}"
        lines["Neighbours' loss"] = f"{change}, on {beside.masked_tokens:,} masks"
    lines["Terms guessed"] = _terms_guessed(measure)
    if measure.base_unknowns:
        lines["Unknown tokens"] = f"{measure.base_unknowns:,} -> {measure.pack_unknowns:,}"
    return lines


def _fidelity(training: Training) -> dict[str, str]:
    """Return the lines on long passages, copying, recall and read-only use."""
    settings, rates, lines = training.settings, training.fidelity, {}
    if rates is None:
        return {"Terms recalled": "not measured, and likely poor: build this format 1 pack again"}
    if training.long:
        lines["Long passages"] = _loss_against(training.long, training)
    if training.recall is None:
        lines["Terms recalled"] = (
            "not measured in free generation: run sidevocab eval --merge-terms"
        )
    elif training.recall.trials:
        lines["Terms recalled"] = f"{training.recall}, in free generation"
    for label, name in ("Terms copied", "copied"), ("Terms sampled", "written"):
        if (rate := getattr(rates, name)).trials:
            lines[label] = f"{rate}{_RATE_REMARKS[rates.verdicts[name]]}"
    if settings.read_only:
        lines["Read-only use"] = "built for it, so losses are on the text after a prompt"
    elif training.read_only_terms is not None:
        lines["Read-only use"] = (
            f"merges the {training.read_only_terms:,} terms that fit its budget"
        )
    return lines


def _loss_against(measure: AnyMeasure, training: Training) -> str:
    change, budget = _loss_change(measure), training.settings.max_cost
    if not measure.is_telling or (not measure.term_uses and measure.cost <= budget):
        where = "" if measure.term_uses else ", on text with no term"
        return f"{change}{where}. Check the budget of {budget:g}% with sidevocab eval"
    if training.had_corpus:
        return f"{change}, {_verdict(measure.cost, budget)}"
    cost = measure.cost * dilution(measure.bytes, measure.term_uses)
    return (
        f"{change} on synthetic text. At one term in {BYTES_PER_USE} bytes that is {cost:+.1f}%, "
        f"{_verdict(cost, budget)}. Check real text with sidevocab eval"
    )


def _verdict(cost: float, budget: float) -> str:
    return f"{'within' if cost <= budget else 'OVER'} the budget of {budget:g}%"


def _loss_change(measure: AnyMeasure) -> str:
    if isinstance(measure, ReadoutMeasure):
        if measure.output == "text":
            return f"the loss on the base's own changes by {measure.cost_text}"
        return f"a cosine of {1 - measure.cost / 100:.3f} to the base's ({measure.cost_text})"
    if isinstance(measure, MaskedMeasure):
        if not measure.is_telling:
            return f"unknown: too few tokens were masked ({measure.masked_tokens})"
        before, after = measure.base_loss, measure.pack_loss
    else:
        before, after = measure.base_bits_per_byte, measure.pack_bits_per_byte
    return f"{before:.3f} -> {after:.3f} ({measure.cost_text})"


def _terms_guessed(measure: MaskedMeasure) -> str:
    asked = measure.masked_terms
    if asked >= _MIN_MASKED_TERMS:
        return f"{measure.term_accuracy:.1f}% of {asked:,} masked"
    return f"{round(measure.term_accuracy * asked / 100)} of {asked} masked, too few for a rate"


def _ordinary_cost(training: Training) -> str:
    ordinary = training.ordinary
    if ordinary is None:
        if training.ordinary_text:
            return "measured for the budget, but not recorded: few terms occur in it"
        return "not measured: none was given"
    line = f"{_loss_change(ordinary)}, on text {training.ordinary_text}"
    if ordinary.is_telling:
        line += f", {_verdict(ordinary.cost, training.settings.max_ordinary_cost)}"
    if ordinary.term_uses < _MIN_ORDINARY_USES:
        line += f", with few uses of terms ({ordinary.term_uses})"
    return line


def _code_span(text: str) -> str:
    """Return Markdown that shows `text` as it is, whatever markup it holds."""
    text = repr(text) if text != " ".join(text.split()) else text  # White space wouldn't show.
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_run + 1)
    return f"{fence} {text} {fence}"
