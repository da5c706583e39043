"""The only weights that are trained: two small tables, two adapters and a bias."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from sidevocab.layers.pieces import VIEWS, Pieces
from sidevocab.layers.rows import Rows
from sidevocab.terms import Term

_ADAPTER_WIDTH = 128
_INPUT_TABLE_WIDTH = 64
_OUTPUT_TABLE_WIDTH = 96
_STARTING_MIX = {"first": 0.25, "last": 0.5, "mean": 0.25}
_FORMS_AT_ONCE = 4096


class RowNetwork(nn.Module):
    """A row for each form: a mix of its pieces, plus an MLP over them, plus its term's table row.

    The MLP is shared, so rare terms learn from frequent ones and the table can be narrow.
    """

    def __init__(self, term_count: int, width: int, table_width: int, row_width: int) -> None:
        super().__init__()
        # Pieces can't be mixed into a row of another width, as RemBERT's head has.
        self.mix = nn.Parameter(torch.zeros(len(VIEWS), width if width == row_width else 0))
        self.adapter_in = nn.Linear(len(VIEWS) * width, _ADAPTER_WIDTH)
        self.adapter_out = nn.Linear(_ADAPTER_WIDTH, row_width)
        self.table = nn.Parameter(torch.zeros(term_count, table_width))
        self.table_out = nn.Linear(table_width, row_width, bias=False)
        nn.init.zeros_(self.adapter_out.weight)
        nn.init.zeros_(self.adapter_out.bias)
        nn.init.normal_(self.table_out.weight, std=table_width**-0.5)

    def forward(self, views: Tensor, terms: Tensor) -> Tensor:
        """(forms, views, width), (forms,) -> (forms, row width)"""
        adapted = self.adapter_out(nn.functional.gelu(self.adapter_in(views.flatten(1))))
        own = self.table_out(nn.functional.embedding(terms, self.table))
        mixed = (views * self.mix.to(views)).sum(1) if self.mix.numel() else 0
        return mixed + adapted + own


class SideWeights(nn.Module):
    """A pack's weights. Both networks work in standard units, so one recipe fits every base."""

    embedding_mean: Tensor
    embedding_spread: Tensor
    hidden_mean: Tensor
    hidden_spread: Tensor
    projected: Tensor
    """By form: whether its head row was trained. If not, its logit is its anchor and bias alone."""

    def __init__(self, terms: Sequence[Term], width: int, head_width: int) -> None:
        super().__init__()
        form_count = sum(len(term.forms) for term in terms)
        self.inputs = RowNetwork(len(terms), width, _INPUT_TABLE_WIDTH, width)
        self.outputs = RowNetwork(len(terms), width, _OUTPUT_TABLE_WIDTH, head_width)
        self.bias = nn.Parameter(torch.zeros(form_count))
        self.register_buffer("embedding_mean", torch.zeros(width))
        self.register_buffer("embedding_spread", torch.ones(()))
        self.register_buffer("hidden_mean", torch.zeros(head_width))
        self.register_buffer("hidden_spread", torch.ones(head_width))
        self.register_buffer("projected", torch.zeros(form_count))

    @classmethod
    def starting(
        cls, terms: Sequence[Term], base_rows: Tensor, head_width: int, seed: int = 0
    ) -> "SideWeights":
        """Weights whose input rows mix each form's pieces, for a table like `base_rows`."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            weights = cls(terms, base_rows.shape[1], head_width).to(base_rows.device)
            weights.embedding_mean = base_rows.mean(0)
            weights.embedding_spread = (base_rows - weights.embedding_mean).std()
            for view, share in _STARTING_MIX.items():
                weights.inputs.mix[VIEWS.index(view)] = share
        return weights

    def set_head_units(self, sample_states: Tensor) -> None:
        """Suit the head to states like these. A row of ones then moves a logit by about 4."""
        states = sample_states.to(self.hidden_mean)
        self.hidden_mean = states.mean(0)
        self.hidden_spread = (states.std(0) + 1e-6) * states.shape[1] ** 0.5 / 4

    def pieces(
        self, terms: Sequence[Term], embed: Callable[[Tensor], Tensor], *, anchored: bool
    ) -> Pieces:
        def standard_rows(ids: Tensor) -> Tensor:
            return (
                embed(ids).to(self.embedding_mean) - self.embedding_mean
            ) / self.embedding_spread

        return Pieces(terms, standard_rows, anchored=anchored)

    def input_rows(self, pieces: Pieces, forms: Tensor) -> Tensor:
        rows = self.inputs(pieces.views(forms), pieces.terms[forms])
        return self.embedding_mean + self.embedding_spread * rows

    def output_rows(self, views: Tensor, terms: Tensor) -> Tensor:
        """What each form adds to its anchor's logit, as a row for the centred hidden state."""
        return self.outputs(views, terms) / self.hidden_spread

    def head(self, pieces: Pieces) -> tuple[Tensor, Tensor]:
        """Every form's row and bias, for the hidden state as it comes."""
        rows = torch.cat(
            [
                self.output_rows(pieces.views(forms), pieces.terms[forms])
                * self.projected[forms, None]
                for forms in self._in_parts(pieces)
            ]
        )
        return rows, self.bias - rows @ self.hidden_mean

    @torch.no_grad()
    def fold(self, pieces: Pieces) -> Rows:
        """Run the networks once, so that inference is one look-up and one matrix product."""
        inputs = torch.cat([self.input_rows(pieces, forms) for forms in self._in_parts(pieces)])
        return Rows(inputs, *self.head(pieces), pieces.anchors, pieces.stand_ins)

    def state_for(self, leading_terms: Sequence[Term]) -> dict[str, Tensor]:
        """The state of a pack that keeps only the first of these weights' terms."""
        form_count = sum(len(term.forms) for term in leading_terms)
        lengths = dict.fromkeys(("inputs.table", "outputs.table"), len(leading_terms))
        lengths |= dict.fromkeys(("bias", "projected"), form_count)
        return {
            name: (tensor[: lengths[name]] if name in lengths else tensor).clone()
            for name, tensor in self.state_dict().items()
        }

    def _in_parts(self, pieces: Pieces) -> Sequence[Tensor]:
        return torch.arange(len(pieces), device=self.bias.device).split(_FORMS_AT_ONCE)
