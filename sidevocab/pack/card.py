"""Describing a pack to people: its summary, and its model card, in which their edits are kept.

A card is edited as lines of text, since a round trip through YAML would drop its comments.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from huggingface_hub import ModelCard

from sidevocab.pack.account import listing
from sidevocab.pack.fingerprint import BaseFingerprint
from sidevocab.pack.manifest import (
    BYTES_PER_USE,
    AnyMeasure,
    MaskedMeasure,
    ReadoutMeasure,
    Training,
    dilution,
)
from sidevocab.pack.storage import read_base, read_card
from sidevocab.terms import Term, count_forms

if TYPE_CHECKING:
    from sidevocab.pack.pack import Pack

SOURCE_PLACEHOLDER = "this pack's folder or Hub id"
"""The argument in the card's example, until a push replaces it with the repository's id."""

SUMMARY_LABELS = (
    *("Base model", "Terms", "Base tokens", "Drafter", "State", "Removed terms", "Measured"),
    *("Meanings", "Key words in replies", "Queries that find the meaning", "Not learned"),
    *("Tokens saved", "Bits per byte", "Embeddings", "Output", "Masked loss", "Neighbours' loss"),
    *("Masked terms predicted", "Unknown tokens", "Long passages", "Terms recalled"),
    *("Terms copied", "Terms sampled", "Read-only use", "Read-only loss", "Out-of-domain loss"),
    "Listed terms",
    *("Terms guessed", "Reading alone", "Ordinary text"),  # Of earlier releases.
)
"""Every label that `summary` uses or once used. A line with another label is its author's."""

# The lines that each save writes anew, as any release words them. The rest of a card is kept.
_GENERATED_LINE = re.compile(
    r"""(?P<base>base_model: "[^"]*")"""
    r"|(?P<relation>base_model_relation: adapter)"
    r"|(?P<title># A sidevocab pack for (a local \S+ model|\S+))"
    r"|(?P<purpose>It (gives each of its terms one token|drafts text for the base to check"
    r"|teaches what its terms mean, and holds their definitions"
    r"|speeds up generation by speculative decoding)\. The base model's weights stay as they are\.)"
    rf"|(?P<summary>- \*\*({'|'.join(SUMMARY_LABELS)}):\*\* .*)"
    r"""|(?P<example>vocab = sidevocab\.from_pretrained\("[^"]*"(, model="the base's folder")?\))"""
    r"|(?P<order>(Those that save the most( tokens)?|The first ones)\. `terms\.jsonl` lists them "
    r"all\.)"
    r"|(?P<terms>- (?P<fence>`+) .* (?P=fence))"
)

_TERMS_SHOWN = 20
_MIN_USES_FOR_A_RATE = 20
_RATE_REMARKS = {True: "", False: ", which is OUTSIDE the budget", None: ": too few cases to judge"}


class EditedCard(NamedTuple):
    """A model card that somebody has edited, and the resolved folder that it was read from."""

    text: str
    folder: Path


def headline(pack: "Pack") -> str:
    """Describe a pack in one line."""
    base, count, untrained = pack.manifest.base.label, len(pack.terms), len(untrained_terms(pack))
    if pack.exact:
        return f"Pack for speculative decoding with {base}"
    state = "untrained" if untrained >= count else f"{untrained:,} of them untrained"
    noun = "term" if count == 1 else "terms"
    return f"Pack of {count:,} {noun} for {base}, {state if untrained else 'trained'}"


def summary(pack: "Pack") -> dict[str, str]:
    """Return a few lines by their labels: what a pack is, what it saves, and how the loss rises."""
    manifest, terms = pack.manifest, pack.terms
    lines = {
        "Base model": manifest.base.label,
        "Terms": "none: it only speeds up generation, and doesn't change the output"
        if pack.exact
        else f"{len(terms):,} ({count_forms(pack.all_terms):,} token ids)",
    }
    if base_tokens := sum(term.base_id is not None for term in terms):
        lines["Base tokens"] = f"{base_tokens:,} of the terms, whose embeddings the pack overrides"
    if drafting := manifest.drafting:
        state = "trained" if drafting.completed else "interrupted while it was trained"
        lines["Drafter"] = f"for speculative decoding, {state} on {drafting.text_tokens:,} tokens"
    lines |= _meaning_lines(pack)
    if caveats := _caveats(pack):
        lines["State"] = "; ".join(caveats)
    if not_erased := sum(term.removed and bool(term.text) for term in pack.all_terms):
        lines["Removed terms"] = f"{not_erased:,} still in its files, for rolling back"
    if training := manifest.training:
        if len(pack.versions) > 1 or not training.had_corpus:
            number = [version.training for version in pack.versions].index(training) + 1
            text = "its corpus" if training.had_corpus else "synthetic text, not on real text"
            lines["Measured"] = f"when version {number}'s terms were trained, on {text}"
        lines |= _figures(training)
    return lines


def untrained_terms(pack: "Pack") -> list[Term]:
    """Return the terms that are neither trained nor removed."""
    trained = pack.manifest.trained_terms
    return [term for i, term in enumerate(pack.all_terms) if not (term.removed or i in trained)]


def most_saving(terms: Sequence[Term], count: int) -> list[Term]:
    """Return the `count` terms that saved the most tokens in the training text."""
    return sorted(terms, key=lambda term: -term.tokens_saved)[:count]


def model_card(pack: "Pack") -> str:
    """Return the pack's README.md, with any edits that it was read with."""
    text = _default_card(pack.manifest.base, summary(pack), pack.terms)
    return refreshed(pack.edited_card.text, text) if pack.edited_card else text


def edits_in(folder: Path, base: BaseFingerprint) -> EditedCard | None:
    """Return the model card in `folder`, if somebody has edited it."""
    text = read_card(folder)
    return EditedCard(text, folder.resolve()) if is_edited(text, base) else None


def inherited_edits(folder: Path, base: BaseFingerprint) -> EditedCard | None:
    """Return the edited card that a pack for `base` takes over from the pack that it replaces."""
    old_base = read_base(folder) or base
    edited = edits_in(folder, old_base)
    if edited and old_base.name and not base.name:  # No new line would replace the old base's.
        lines = (
            line for kind, line in _classified(edited.text) if kind not in ("base", "relation")
        )
        return edited._replace(text="\n".join(lines))
    return edited


def is_edited(text: str, base: BaseFingerprint) -> bool:
    """Return whether a card differs from that of every pack for `base`, but for generated lines."""
    defaults = (_default_card(base, {"Terms": "1"}, terms) for terms in ([Term("a")], []))
    return bool(text.strip()) and all(refreshed(text, default) != default for default in defaults)


def own_lines(text: str) -> list[str]:
    """Return the lines of a card that aren't written anew at each save."""
    return [line for kind, line in _classified(text) if not kind]


def refreshed(text: str, default: str) -> str:
    """Return an edited card with each kind of generated line as it is in the `default` card."""
    pending: dict[str | None, list[str]] = defaultdict(list)
    pending["terms"] = []  # The old list goes even if the pack now has no terms.
    for kind, line in _classified(default):
        pending[kind].append(line)
    lines = []
    for kind, line in _classified(text):
        if kind and kind in pending:
            lines += pending[kind]
            pending[kind] = []
        else:
            lines.append(line)
    return "\n".join(lines)


def joined(readme: str, card: str) -> str:
    """Return `card` with the metadata and text of a `readme` that was there before any pack."""
    if not readme.lstrip().startswith("---"):
        readme = f"---\n{{}}\n---\n{readme}"
    theirs, ours = ModelCard(readme), ModelCard(card)
    for key, value in theirs.data.to_dict().items():
        if ours.data.get(key) is None:
            ours.data[key] = value
    ours.text = theirs.text + ours.text
    return ours.content


def _classified(text: str) -> list[tuple[str | None, str]]:
    """Return each line of a card, after its kind if it is a generated one."""
    lines = text.replace("\r\n", "\n").split("\n")
    matches = (_GENERATED_LINE.fullmatch(line.rstrip()) for line in lines)
    return [
        (match.lastgroup if match else None, line)
        for match, line in zip(matches, lines, strict=True)
    ]


def _default_card(base: BaseFingerprint, fields: dict[str, str], terms: Sequence[Term]) -> str:
    metadata = ["library_name: sidevocab", "tags: [sidevocab]"]
    if base.name:
        metadata += [f'base_model: "{base.name}"', "base_model_relation: adapter"]
    model_argument = "" if base.name else ', model="the base\'s folder"'
    purpose, order = "gives each of its terms one token", "Those that save the most tokens"
    if any(term.meaning for term in terms):
        purpose = "teaches what its terms mean, and holds their definitions"
        order = "The first ones"
    elif not terms:
        purpose = "speeds up generation by speculative decoding"
    lines = [
        *("---", *metadata, "---", ""),
        *(f"# A sidevocab pack for {base.label}", ""),
        *(f"It {purpose}. The base model's weights stay as they are.", ""),
        *(f"- **{label}:** {value}" for label, value in fields.items()),
        *("", "## Use", "", "```python", "import sidevocab", ""),
        f'vocab = sidevocab.from_pretrained("{SOURCE_PLACEHOLDER}"{model_argument})',
        'inputs = vocab.tokenizer(text, return_tensors="pt").to(vocab.model.device)',
        "vocab.model(**inputs)" if terms else "vocab.model.generate(**inputs)",
        "```",
    ]
    if terms:
        lines += ["", "## Terms", "", f"{order}. `terms.jsonl` lists them all.", ""]
        lines += [f"- {_code_span(term.text)}" for term in most_saving(terms, _TERMS_SHOWN)]
    return "\n".join(lines) + "\n"


def _code_span(text: str) -> str:
    """Return Markdown that shows `text` as it is, whatever markup it contains."""
    text = repr(text) if text != " ".join(text.split()) else text  # White space wouldn't show.
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}"


def _caveats(pack: "Pack") -> list[str]:
    caveats, manifest = [], pack.manifest
    if untrained := untrained_terms(pack):
        is_all = len(untrained) >= len(pack.terms)
        which = "untrained" if is_all else f"{len(untrained):,} of its terms are untrained"
        if all(term.meaning for term in untrained):
            caveats.append(f"{which}: the model reads their meanings as if they were pasted in")
        else:
            caveats.append(
                f"{which}: such tokens lower the model's accuracy until they are trained"
            )
    if any(version.change == "tuned" for version in pack.versions):
        caveats.append("fine-tuned outside sidevocab build, and not measured since")
    elif any(record and not record.completed for record in (manifest.training, manifest.meanings)):
        caveats.append("interrupted before training ended")
    return caveats


def _meaning_lines(pack: "Pack") -> dict[str, str]:
    terms = [term for term in pack.terms if term.meaning]
    if not terms:
        return {}
    ids = sum(len(term.meaning) for term in terms) / len(terms)
    lines = {"Meanings": f"{len(terms):,}, which take {ids:.1f} tokens each in a prompt"}
    if (record := pack.manifest.meanings) and record.checked:
        is_generative = pack.manifest.anchored
        lines["Key words in replies" if is_generative else "Queries that find the meaning"] = (
            f"{record.pack:.0f}%, against {record.plain:.0f}% for the plain model and "
            f"{record.pasted:.0f}% with the meaning pasted in (terms checked: {record.checked:,})"
        )
    if unlearned := [term.text for term in terms if term.is_learned is False]:
        names = listing(unlearned, _TERMS_SHOWN, _code_span)
        lines["Not learned"] = f"{names}: the base fails on these even with the meaning pasted in"
    return lines


def _figures(training: Training) -> dict[str, str]:
    held_out = training.held_out
    text = "held-out" if training.had_corpus else "synthetic"
    lines = {"Tokens saved": f"{held_out.tokens_saved:.1f}% of {text} text"}
    loss = _loss_and_verdict(held_out, training)
    if isinstance(held_out, ReadoutMeasure):
        lines["Embeddings" if held_out.output == "embedding" else "Output"] = loss
    elif isinstance(held_out, MaskedMeasure):
        lines |= _masked_figures(held_out, loss)
    else:
        lines |= {"Bits per byte": loss, **_fidelity_figures(training)}
    has_head = not isinstance(held_out, ReadoutMeasure)
    if has_head and held_out.is_telling and not training.fidelity:
        lines["Read-only loss"] = f"{held_out.read_only_cost:+.1f}%, with terms in the input only"
    if has_head or training.ordinary:
        lines["Out-of-domain loss"] = _out_of_domain_loss(training)
    if listed := training.listed_terms:
        change = f"{listed.cost:+.1f}%" if listed.is_telling else "an unknown amount"
        lines["Listed terms"] = (
            f"alone they save {listed.tokens_saved:.1f}% of tokens and change the loss by {change} "
            f"(uses in held-out text: {listed.term_uses:,})"
        )
    return lines


def _masked_figures(measure: MaskedMeasure, loss: str) -> dict[str, str]:
    beside, asked, accuracy = measure.neighbours, measure.masked_terms, measure.term_accuracy
    lines = {"Masked loss" if beside else "Neighbours' loss": loss}
    if beside and beside.masked_tokens:
        lines["Neighbours' loss"] = (
            f"{beside.base_loss:.3f} -> {beside.pack_loss:.3f}, "
            f"on {beside.masked_tokens:,} masked tokens next to a term"
        )
    lines["Masked terms predicted"] = (
        f"{accuracy:.1f}% of {asked:,}"
        if asked >= _MIN_USES_FOR_A_RATE
        else f"{round(accuracy * asked / 100)} of {asked}, too few for a rate"
    )
    if measure.base_unknowns:
        lines["Unknown tokens"] = f"{measure.base_unknowns:,} -> {measure.pack_unknowns:,}"
    return lines


def _fidelity_figures(training: Training) -> dict[str, str]:
    """Return a causal pack's lines on long passages, copying, recall and read-only use."""
    rates, lines = training.fidelity, {}
    if rates is None:
        return {"Terms recalled": "not measured, and likely poor: build this format 1 pack again"}
    if training.long:
        lines["Long passages"] = _loss_and_verdict(training.long, training)
    if training.recall is None:
        lines["Terms recalled"] = (
            "not measured in free generation: run sidevocab eval --merge-terms"
        )
    elif training.recall.trials:
        lines["Terms recalled"] = f"{training.recall}, in free generation"
    for label, name in ("Terms copied", "copied"), ("Terms sampled", "written"):
        if (rate := getattr(rates, name)).trials:
            lines[label] = f"{rate}{_RATE_REMARKS[rates.verdicts[name]]}"
    if training.settings.read_only:
        lines["Read-only use"] = "built to shorten prompts, so losses are on the text after one"
    elif (count := training.read_only_terms) is not None:
        lines["Read-only use"] = f"merges the {count:,} terms that keep the loss within the budget"
    return lines


def _out_of_domain_loss(training: Training) -> str:
    measure = training.ordinary
    if measure is None:
        if training.ordinary_text:
            return "checked by the build, but not recorded: few terms occur in that text"
        return "not measured: no such text was given (--ordinary)"
    text = "the given text" if training.ordinary_text == "given" else "synthetic text"
    line = f"{_loss_change(measure)} on {text}"
    if measure.is_telling:
        line += f", {_verdict(measure.cost, training.settings.max_ordinary_cost)}"
    if measure.term_uses < _MIN_USES_FOR_A_RATE:
        line += f", with few uses of terms ({measure.term_uses})"
    return line


def _loss_and_verdict(measure: AnyMeasure, training: Training) -> str:
    change, limit = _loss_change(measure), training.settings.max_cost
    if not measure.is_telling or (not measure.term_uses and measure.cost <= limit):
        where = "" if measure.term_uses else ", on text with no term"
        return f"{change}{where}. Check the budget of {limit:g}% with sidevocab eval"
    if training.had_corpus:
        return f"{change}, {_verdict(measure.cost, limit)}"
    rise = measure.cost * dilution(measure.bytes, measure.term_uses)
    return (
        f"{change} on synthetic text. At one term in {BYTES_PER_USE} bytes that is {rise:+.1f}%, "
        f"{_verdict(rise, limit)}. Check real text with sidevocab eval"
    )


def _verdict(rise: float, limit: float) -> str:
    return f"{'within' if rise <= limit else 'OVER'} the budget of {limit:g}% more loss"


def _loss_change(measure: AnyMeasure) -> str:
    if isinstance(measure, ReadoutMeasure):
        if measure.output == "text":
            return f"the loss on the base's own output changes by {measure.cost_text}"
        return f"a cosine of {1 - measure.cost / 100:.3f} to the base's ({measure.cost_text})"
    if isinstance(measure, MaskedMeasure):
        if not measure.is_telling:
            return f"unknown: too few tokens were masked ({measure.masked_tokens})"
        before, after = measure.base_loss, measure.pack_loss
    else:
        before, after = measure.base_bits_per_byte, measure.pack_bits_per_byte
    return f"{before:.3f} -> {after:.3f} ({measure.cost_text})"
