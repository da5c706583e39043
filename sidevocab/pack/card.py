"""Describing a pack to people: its summary, and its model card."""

import re
from collections.abc import Iterator, Sequence

from sidevocab.pack.manifest import AnyMeasure, Manifest, MaskedMeasure
from sidevocab.terms import Term, count_forms

CARD_SOURCE = "this pack's folder or Hub id"

_TERMS_SHOWN = 20


def untrained_count(manifest: Manifest, all_terms: Sequence[Term]) -> int:
    trained = manifest.trained_terms
    return sum(not (term.removed or index in trained) for index, term in enumerate(all_terms))


def summary(manifest: Manifest, all_terms: Sequence[Term], terms: Sequence[Term]) -> dict[str, str]:
    """The few lines that say what a pack is, what it saves and what it costs."""
    lines = {
        "Base model": manifest.base.label,
        "Terms": f"{len(terms):,} ({count_forms(all_terms):,} ids)",
    }
    training = manifest.training
    if states := list(_states(manifest, all_terms, len(terms))):
        lines["State"] = "; ".join(states)
    if kept := sum(term.removed and bool(term.text) for term in all_terms):
        lines["Removed terms"] = f"{kept:,} still in its files, for rolling back"
    if training is None:
        return lines
    if len(manifest.versions) > 1 or not training.had_corpus:
        number = [version.training for version in manifest.versions].index(training) + 1
        text = "its corpus" if training.had_corpus else "text written for them, not on real text"
        lines["Measured"] = f"when version {number}'s terms were trained, on {text}"
    held_out, budget = training.held_out, training.settings.max_cost
    within = "within" if held_out.cost <= budget else "OVER"
    within = within if held_out.is_telling else "on too few tokens to judge by"
    lines["Tokens saved"] = f"{held_out.tokens_saved:.1f}% of held-out text"
    loss = "Neighbours' loss" if isinstance(held_out, MaskedMeasure) else "Bits per byte"
    lines[loss] = f"{_change(held_out)}, {within} the budget of {budget:g}%"
    if isinstance(held_out, MaskedMeasure):
        lines["Terms guessed"] = (
            f"{held_out.term_accuracy:.1f}% of {held_out.masked_terms:,} masked"
        )
        if held_out.base_unknowns:
            lines["Unknown tokens"] = f"{held_out.base_unknowns:,} -> {held_out.pack_unknowns:,}"
    lines["Reading alone"] = f"{held_out.read_only_cost:+.1f}%"
    why_not = "too few terms occur in it" if training.ordinary_text else "none was given"
    lines["Ordinary text"] = (
        f"{_change(training.ordinary)}, on text {training.ordinary_text}"
        if training.ordinary
        else f"not measured: {why_not}"
    )
    if listed := training.listed_terms:
        lines["Listed terms"] = (
            f"alone they save {listed.tokens_saved:.1f}% and cost {listed.cost:+.1f}% "
            f"(uses in held-out text: {listed.term_uses:,})"
        )
    return lines


def model_card(manifest: Manifest, all_terms: Sequence[Term], terms: Sequence[Term]) -> str:
    base, lines = manifest.base, summary(manifest, all_terms, terms)
    local = "" if base.name else ', model="the base\'s folder"'
    metadata = ["library_name: sidevocab", "tags: [sidevocab]"]
    if base.name:
        metadata += [f'base_model: "{base.name}"', "base_model_relation: adapter"]
    return "\n".join(
        [
            "---",
            *metadata,
            "---",
            "",
            f"# A sidevocab pack for {base.label}",
            "",
            "It gives each of its terms one token. The base model's weights stay as they are.",
            "",
            *(f"- **{label}:** {value}" for label, value in lines.items()),
            "",
            "## Use",
            "",
            "```python",
            "import sidevocab",
            "",
            f'vocab = sidevocab.from_pretrained("{CARD_SOURCE}"{local})',
            'inputs = vocab.tokenizer(text, return_tensors="pt").to(vocab.model.device)',
            "vocab.model(**inputs)",
            "```",
            "",
            "## Terms",
            "",
            "Those that save the most. `terms.jsonl` lists them all.",
            "",
            *(f"- {_code_span(term.text)}" for term in most_saving(terms, _TERMS_SHOWN)),
            "",
        ]
    )


def most_saving(terms: Sequence[Term], count: int) -> list[Term]:
    return sorted(terms, key=lambda term: -term.tokens_saved)[:count]


def _states(manifest: Manifest, all_terms: Sequence[Term], count: int) -> Iterator[str]:
    if untrained := untrained_count(manifest, all_terms):
        which = "untrained" if untrained >= count else f"{untrained:,} of its terms are untrained"
        yield f"{which}: reading such terms costs the model accuracy"
    if any(version.change == "tuned" for version in manifest.versions):
        yield "trained by its user's own code, and not measured after that"
    elif manifest.training and not manifest.training.completed:
        yield "interrupted before training ended"


def _change(measure: AnyMeasure) -> str:
    before, after = (
        (measure.base_loss, measure.pack_loss)
        if isinstance(measure, MaskedMeasure)
        else (measure.base_bits_per_byte, measure.pack_bits_per_byte)
    )
    return f"{before:.3f} -> {after:.3f} ({measure.cost:+.1f}% ± {measure.cost_error:.1f})"


def _code_span(text: str) -> str:
    """Markdown that shows `text` as it is, whatever markup it holds."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"
