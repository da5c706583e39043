"""The student: the frozen base with the side weights that a build trains, and some of its terms."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from sidevocab.building.merged.text import HeldOut, TrainingText
from sidevocab.building.mining.text import in_few_sources, with_usage
from sidevocab.building.teacher import FrozenModel, HiddenStates, SideInputs
from sidevocab.evaluation.inference import batch_by_length
from sidevocab.evaluation.predictor import Predictor, TextEncoder, TokenScores
from sidevocab.model.head import LinearHead, SideEmbeddings, fold_anchors
from sidevocab.model.pointer_features import TermTable
from sidevocab.model.router import MASKED
from sidevocab.model.weights import SideWeights
from sidevocab.pack import Pack
from sidevocab.pack.weights import Part, compress, expand
from sidevocab.terms import Form, Term, count_forms
from sidevocab.tokenization.base_encoder import word_edges
from sidevocab.tokenization.matching import Trie, merge, number_forms
from sidevocab.tokenization.tokenizer import PackTokenizer
from sidevocab.tokenization.tokens import Ints, TokenStream

_UNSEEN_USES = 0.05


@dataclass(frozen=True)
class SideHead(LinearHead):
    """A linear head over centred hidden states that gives the side logits of some forms."""

    column_of: Tensor
    """By form: the index of its logit, if it has one."""


class TokenCounts(NamedTuple):
    """How often a text uses each form, and how many of its tokens lie outside any term."""

    by_form: Ints
    unmerged: int


class SideModel:
    """The weights that a build trains, and how they give embeddings and logits, with gradients.

    Args:
        text: The build's text and its given terms. Inherited terms keep their embeddings.
        terms: All the terms that may be kept: the fixed ones, then the mined ones, best first.
        weights: Their initial weights. Those of an extended pack's last adapter are copied in.

    Attributes:
        uncounted: Listed terms in so few sources that their counts may be private. They
            are stored, and their bias is initialised, as if the corpus lacked them.
        base_scores: A cache of a causal base's scores on held-out text.
        base_states: A cache of an encoder's final states on held-out text, on the CPU.
    """

    def __init__(self, text: TrainingText, terms: Sequence[Term], weights: SideWeights) -> None:
        self.text, self.terms, self.weights = text, terms, weights
        self.job, self.frozen = text.job, text.job.frozen
        view, given = self.frozen.view, text.given
        self.side_start = view.side_start
        self.inherited_count, self.fixed_count = len(given.inherited), len(given.fixed)
        self.subwords = weights.subword_views(terms, view.embed, anchored=view.is_autoregressive)
        counted = given.listed if text.has_corpus else ()
        self.uncounted = in_few_sources(counted, text.train, text.stream)
        self.base_scores: dict[tuple[int, ...], TokenScores] = {}
        self.base_states: dict[tuple[int, ...], Tensor] = {}
        tokenizer = PackTokenizer.over(view.tokenizer, self.side_start)
        self._encoder = TextEncoder(tokenizer, self.frozen.max_window_tokens)
        self._encoded_terms: tuple[int, frozenset[int]] = 0, frozenset()
        self._inherited: SideEmbeddings | None = None
        if given.extended and given.inherited:
            _copy_input_adapter(given.extended, weights)
            self._inherited = _finished_embeddings(given.extended, given.inherited, self.frozen)

    def encoder_for(self, count: int, dropped: frozenset[int] = frozenset()) -> TextEncoder:
        """Switch the one tokenizer to the first `count` terms. A copy would be slow and large."""
        if (count, dropped) != self._encoded_terms:
            terms = [
                replace(t, removed=i >= count or i in dropped) for i, t in enumerate(self.terms)
            ]
            self._encoder.tokenizer.backend_tokenizer.use_only(terms)
            self._encoded_terms = count, dropped
        return self._encoder

    def states(self, windows: Sequence[Tensor]) -> HiddenStates:
        """Return the hidden states at each of the base and side ids of `windows`."""
        return self.frozen.states(windows, self._inputs(torch.cat(list(windows))))

    def states_before(self, windows: Sequence[Tensor], *, final: bool = True) -> HiddenStates:
        """Return the hidden states from which a causal model predicts each id of `windows`."""
        inputs = self._inputs(torch.cat([window[:-1] for window in windows]))
        return self.frozen.states_before(windows, inputs, final=final)

    def head(
        self, initial_bias: Tensor, forms: Tensor | None = None, views: Tensor | None = None
    ) -> SideHead:
        """Run the output network, and return the side head.

        Args:
            initial_bias: By form, for the leading forms: what the learned bias is added to.
            forms: The forms that get a logit. By default all that have an initial bias.
            views: `subwords.at(forms)`, if the caller keeps it.
        """
        weights, base, device = self.weights, self.frozen.head, self.frozen.device
        if forms is None:
            forms = torch.arange(len(initial_bias), device=device)
        with self.frozen.autocast():
            views = self.subwords.at(forms) if views is None else views
            outputs = weights.output_embeddings(views, self.subwords.terms[forms])
        outputs = outputs * weights.projected[forms, None]
        bias = initial_bias[forms] + weights.bias[forms]
        if old := self._inherited:
            outputs = _unless_inherited(outputs, forms, old.outputs)
            bias = _unless_inherited(bias, forms, old.bias + old.outputs @ weights.hidden_mean)
        own = LinearHead(outputs / base.scale.factor, bias / base.scale.factor)
        folded = fold_anchors(base.linear, own, self.subwords.anchors[forms], weights.hidden_mean)
        column_of = torch.zeros(len(self.subwords), dtype=torch.long, device=device)
        column_of[forms] = torch.arange(len(forms), device=device)
        return SideHead(folded.weight, folded.bias, column_of)

    def logits(self, head: SideHead, hidden: Tensor) -> Tensor:
        """Return the side logits: (n, width) -> (n, forms of `head`)."""
        with self.frozen.autocast():
            products = functional.linear(hidden.float() - self.weights.hidden_mean, head.weight)
        return self.frozen.head.scale(products + head.bias)

    def nll(self, head: SideHead, hidden: Tensor, log_normalizer: Tensor, ids: Tensor) -> Tensor:
        """Return the loss on each of `ids`, over base and side logits together.

        Args:
            head: A head with a logit for every side id among `ids`.
            hidden: (n, width), the final states.
            log_normalizer: (n,), the log-sum-exp of the base logits at those states.
            ids: (n,), base or side ids.
        """
        side_logits, is_side = self.logits(head, hidden), ids >= self.side_start
        columns = head.column_of[(ids - self.side_start).clamp(min=0)]
        target_logits = torch.where(
            is_side,
            side_logits.gather(1, columns[:, None])[:, 0],
            self.frozen.head.logits_of(hidden, ids.masked_fill(is_side, 0)),
        )
        return torch.logaddexp(log_normalizer, side_logits.logsumexp(-1)) - target_logits

    def quantize(self) -> None:
        """Round the weights, in place, to the values that a pack stores."""
        self.weights.load_state_dict(expand(compress(self.weights.state_dict())))

    def _inputs(self, ids: Tensor) -> SideInputs:
        """Return what the model reads for the side ids among `ids`."""
        forms = (ids[ids >= self.side_start] - self.side_start).to(self.frozen.device)
        embeddings = self.weights.input_embeddings(self.subwords, forms)
        if self._inherited:
            embeddings = _unless_inherited(embeddings, forms, self._inherited.inputs)
        return SideInputs(embeddings, self.subwords.stand_ins[forms])


@dataclass(frozen=True, eq=False, kw_only=True)
class Student(ABC):
    """A side model that uses only its first `count` terms. Its copies share the same weights.

    Args:
        side: The weights.
        held_out: The text that it is measured on.
        count: How many of the side model's terms are in use.
        dropped: The indices of any among those that are left out all the same.
        read_only: Whether a causal model reads the terms, and generates only base tokens.
    """

    side: SideModel
    held_out: HeldOut
    count: int
    dropped: frozenset[int] = frozenset()
    read_only: bool = False

    def with_first(self, count: int) -> Self:
        """Return a student that uses the first `count` terms."""
        return replace(self, count=count)

    @property
    def terms(self) -> Sequence[Term]:
        return self.side.terms[: self.count]

    @property
    def stream(self) -> TokenStream:
        """The whole training text."""
        return self.side.text.stream

    @property
    def new_indices(self) -> list[int]:
        """The indices of the terms that this build would add to a pack."""
        indices = range(self.side.inherited_count, self.count)
        return [index for index in indices if index not in self.dropped]

    @cached_property
    def entries(self) -> list[tuple[int, tuple[Term, Form]]]:
        """The id, term and form of every form in use."""
        dropped = {self.side.terms[index] for index in self.dropped}
        entries = number_forms(self.terms, self.side.side_start)
        return [(token_id, entry) for token_id, entry in entries if entry[0] not in dropped]

    @cached_property
    def trie(self) -> Trie:
        return Trie.over(self.entries)

    @property
    def encoder(self) -> TextEncoder:
        """Encodes text as the finished pack's tokenizer will, until another student's is used."""
        return self.side.encoder_for(self.count, self.dropped)

    @cached_property
    def counts(self) -> TokenCounts:
        """What the training text is made of, once these terms are merged."""
        start = self.side.side_start
        ids = merge(self.stream.symbols, self.stream.edges, [self.trie]).ids
        by_form = np.bincount(ids[ids >= start] - start, minlength=count_forms(self.terms))
        return TokenCounts(by_form, unmerged=len(ids) - int(by_form.sum()))

    @cached_property
    def initial_bias(self) -> Tensor:
        """By form: the initial bias, from its frequency. Training learns an offset from it."""
        is_counted = [term not in self.side.uncounted for term in self.terms for _ in term.forms]
        bias = self._bias_for(self.counts.by_form * is_counted + _UNSEEN_USES)
        return torch.tensor(bias, dtype=torch.float32, device=self.side.frozen.device)

    def head(self) -> SideHead:
        """Return the side head for all the forms in use."""
        return self.side.head(self.initial_bias)

    def to_part(self) -> Part:
        """Return the terms in use that aren't inherited, with their weights as a pack has them."""
        terms = list(self.side.terms)
        if self.side.text.has_corpus:
            in_use = [index for index in range(self.count) if index not in self.dropped]
            counted = with_usage([terms[index] for index in in_use], self.stream)
            for index, term in zip(in_use, counted, strict=True):
                if terms[index] not in self.side.uncounted:
                    terms[index] = term
        state = self.side.weights.state_dict()
        unused = len(state["bias"]) - len(self.initial_bias)
        state["bias"] = state["bias"] + functional.pad(self.initial_bias, (0, unused))
        return Part.of(terms, self.side.job.config.table, state).only(self.new_indices)

    @abstractmethod
    def _bias_for(self, uses: NDArray[np.floating]) -> NDArray[np.floating]:
        """Return each form's initial bias, given its smoothed count in the training text."""


class StudentPredictor(Predictor):
    """Lets the measures of `sidevocab.evaluation` run on a student, with its present weights.

    Make a new one after the weights change, or another student has been measured.
    """

    def __init__(self, student: Student) -> None:
        side = self._side = student.side
        self.view, self.read_only = side.frozen.view, student.read_only
        self.encoder = student.encoder
        self.base_scores, self.batch_tokens = side.base_scores, side.job.config.micro_batch_tokens
        terms = {token_id: term for token_id, (term, _) in student.entries}
        if self.view.is_causal:
            forms = {token_id: list(map(int, form)) for token_id, (_, form) in student.entries}
            generated, edges = () if self.read_only else forms, word_edges(side.text.base_encoder)
            table = TermTable(forms, generated, side.frozen.device, terms, edges)
            self.copying = table, side.weights.pointer
        if self.view.is_causal or self.view.is_masked:
            with torch.no_grad():
                self._head = student.head()
            is_used = [side.side_start + form in terms for form in range(len(self._head.bias))]
            self._is_used = torch.tensor(is_used, dtype=torch.bool, device=side.frozen.device)

    @torch.no_grad()
    def run(self, sequences: Sequence[Tensor], *, with_pack: bool) -> list[Tensor]:
        side, keys = self._side, [tuple(ids.tolist()) for ids in sequences]
        # Text with no term has the base's states, with the pack too.
        found = {key: side.base_states[key] for key in keys if key in side.base_states}
        new = [key for key in dict.fromkeys(keys) if key not in found]
        for batch in batch_by_length(new, len, self.batch_tokens):
            final = side.states(list(map(torch.tensor, batch))).final
            found.update(zip(batch, final.split(list(map(len, batch))), strict=True))
        if not (with_pack or self.view.is_causal):
            side.base_states.update((key, found[key].cpu()) for key in new)
        return [found[key].to(side.frozen.device) for key in keys]

    @torch.no_grad()
    def logits(self, outputs: Tensor, *, with_pack: bool) -> Tensor:
        base = self._side.frozen.head.logits(outputs)
        if self.read_only or not with_pack:
            return base
        gap = base.new_full((len(base), self._side.side_start - base.shape[1]), MASKED)
        side = self._side.logits(self._head, outputs).where(self._is_used, MASKED)
        return torch.cat([base, gap, side], dim=1)


@torch.no_grad()
def _copy_input_adapter(pack: Pack, weights: SideWeights) -> None:
    if pack.trained and pack.parts and not (pack.parts[-1].is_compact or weights.inputs.is_compact):
        for name, parameter in pack.parts[-1].weights(pack.manifest.base).inputs.named_parameters():
            if "table" not in name:
                weights.inputs.get_parameter(name).copy_(parameter)


@torch.no_grad()
def _finished_embeddings(pack: Pack, terms: Sequence[Term], frozen: FrozenModel) -> SideEmbeddings:
    slots = [slot for term in terms for slot in pack.slots(term)]
    tensors = vars(pack.fold(frozen.view)).values()
    return SideEmbeddings(*(tensor[slots].to(frozen.view.device) for tensor in tensors))


def _unless_inherited(values: Tensor, forms: Tensor, inherited: Tensor) -> Tensor:
    """Return `values`, one for each of `forms`, with the leading forms' taken from `inherited`."""
    is_inherited = (forms < len(inherited)).view(-1, *[1] * (values.ndim - 1))
    return torch.where(is_inherited, inherited[forms.clamp(max=len(inherited) - 1)], values)
