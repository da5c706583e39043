"""The usual ways to add tokens, which peers.py runs. Each resizes a copy of the base."""

import copy
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, cycle
from typing import Self

import torch
from peft import PeftModel, TrainableTokensConfig, get_peft_model
from scoring import encode, passages, start_token_id
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import sidevocab
from sidevocab.building.teacher import use_plain_attention

_WINDOWS, _WINDOW_TOKENS = 4, 128
_SNIPPETS, _SNIPPET_TOKENS, _SNIPPETS_PER_TERM = 16, 50, 100
_WARM_UP = 0.05
_FIRST_RATE, _RATE_STEP = 1e-3, 3
_MASKED_TERMS, _MASKED_NEIGHBOURS, _MASKED_OTHERS = 0.4, 0.4, 0.07


@dataclass(frozen=True)
class Task:
    """The inputs that every method gets.

    Attributes:
        base: The plain base model.
        vocab: A copy of the base with the pack loaded, whose tokenizer every method uses.
        documents: The text to train on.
    """

    base: PreTrainedModel
    vocab: sidevocab.SideVocab
    documents: Sequence[str]

    @classmethod
    def of(
        cls,
        base: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        pack: sidevocab.Pack,
        documents: Sequence[str],
    ) -> Self:
        vocab = sidevocab.wrap(copy.deepcopy(base), tokenizer)
        vocab.load(pack, "pack", merge_terms=True)
        return cls(base, vocab, documents)

    @property
    def tokenizer(self) -> sidevocab.PackTokenizer:
        return self.vocab.tokenizer

    @property
    def new_ids(self) -> range:
        return self.vocab.ids("pack")

    @property
    def dtype(self) -> torch.dtype:
        """The precision that the pack was trained in."""
        training = self.vocab.packs["pack"].manifest.training
        return getattr(torch, training.settings.precision) if training else torch.float32


def tuned_rate(loss_at: Callable[[float], float]) -> tuple[float, dict[str, float]]:
    """Return a learning rate that beats both of its neighbours, and the loss of each one tried."""
    tries: dict[str, float] = {}

    @cache
    def loss(steps: int) -> float:
        rate = _FIRST_RATE * _RATE_STEP**steps
        return tries.setdefault(f"{rate:.2g}", round(loss_at(rate)))

    at = 0
    while (best := min(at, at - 1, at + 1, key=loss)) != at:
        at = best
    return _FIRST_RATE * _RATE_STEP**at, tries


def add_tokens(task: Task, words: list[str]) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Add the terms with the two calls that the transformers documentation shows."""
    model, tokenizer = copy.deepcopy(task.base), copy.deepcopy(task.tokenizer.base_tokenizer)
    tokenizer.add_tokens(words)
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer))
    return model, tokenizer


def subword_mean(task: Task) -> PreTrainedModel:
    """Resize the base, and initialise each new embedding as the mean of its subwords'."""
    return _resized(task, input_slope=0, output_slope=0)


def adaptivocab(task: Task) -> PreTrainedModel:
    """Weight input embeddings towards the last subword, and output ones towards the first."""
    return _resized(task, input_slope=2, output_slope=-2)


def trainable_tokens(task: Task, rate: float, seconds: float) -> PreTrainedModel:
    """Train the new embeddings with peft on the next-token loss, from the subword mean."""
    tuned, rows = _with_trainable_tokens(task)
    start, room = start_token_id(task.tokenizer), _WINDOW_TOKENS - 1
    encoded = (encode(task.tokenizer, text) for text in task.documents)
    windows = [[start, *ids[at : at + room]] for ids in encoded for at in range(0, len(ids), room)]

    def loss(batch: list[list[int]]) -> Tensor:
        labels = _padded(batch, -100).to(tuned.device)
        return tuned(input_ids=labels.clamp(min=0), labels=labels, use_cache=False).loss

    _train(rows, map(loss, _batches(windows, _WINDOWS)), rate, seconds)
    return _with_embeddings_of(tuned.merge_and_unload(), task)


def masked_trainable_tokens(task: Task, rate: float, seconds: float) -> PreTrainedModel:
    """Train a masked model's new embeddings with peft. Most masks are on terms or beside them."""
    tuned, rows = _with_trainable_tokens(task)
    tokenizer, first_new = task.tokenizer, task.new_ids.start
    encoded = tokenizer(passages(task.documents, 400), truncation=True).input_ids
    special, generator = torch.tensor(tokenizer.all_special_ids), torch.Generator().manual_seed(0)

    def loss(batch: list[list[int]]) -> Tensor:
        ids = _padded(batch, tokenizer.pad_token_id)
        is_term, draws = ids >= first_new, torch.rand(ids.shape, generator=generator)
        shown = is_term & (draws >= _MASKED_TERMS)
        chance = torch.where(shown.roll(1) | shown.roll(-1), _MASKED_NEIGHBOURS, _MASKED_OTHERS)
        at = (draws < chance.masked_fill(is_term, _MASKED_TERMS)) & ~torch.isin(ids, special)
        inputs = ids.masked_fill(at, tokenizer.mask_token_id), ids != tokenizer.pad_token_id
        # Compute logits only at the masks, as a pack's build does.
        with tuned.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][at]):
            logits = tuned(*(tensor.to(tuned.device) for tensor in inputs)).logits
        # Correct for masking terms more often than other tokens.
        skew = math.log(_MASKED_TERMS / _MASKED_OTHERS) * (
            torch.arange(len(tokenizer)) >= first_new
        )
        return functional.cross_entropy(logits.cpu().float() + skew, ids[at])

    windows = [ids for ids in encoded if max(ids) >= first_new]
    _train(rows, map(loss, _batches(windows, _WINDOWS)), rate, seconds)
    return _with_embeddings_of(tuned.merge_and_unload(), task)


def token_distillation(task: Task, rate: float, seconds: float) -> PreTrainedModel:
    """Train the new embeddings to give the last hidden states of their subwords, on snippets.

    A term is aligned with its last subword. The next-token loss is added, scaled to that error,
    because the same embeddings also serve the head.
    """
    model, first_new = _for_training(task), task.new_ids.start
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    inputs = nn.Parameter(embedding.weight[first_new:].float())
    tied = head.weight is embedding.weight
    outputs = inputs if tied else nn.Parameter(head.weight[first_new:].float())

    def loss(batch: list[list[int]]) -> Tensor:
        ids = _padded(batch, -100).to(model.device)
        last_subwords = [
            list(accumulate(len(task.vocab.expand([i])) for i in row)) for row in batch
        ]
        aligned = (_padded(last_subwords, 1) - 1).to(model.device)
        with torch.no_grad():
            spelled = _padded([task.vocab.expand(row) for row in batch], 0).to(model.device)
            teacher_states = model.base_model(input_ids=spelled, use_cache=False)[0]
        is_new = ids >= first_new
        read = embedding(ids.clamp(min=0)).index_put(
            (is_new,), inputs[ids[is_new] - first_new].to(task.dtype)
        )
        hidden = model.base_model(inputs_embeds=read, use_cache=False)[0]
        affected = (is_new.cumsum(1) > 0) & (ids >= 0)
        target = teacher_states.take_along_dim(aligned[..., None], 1)
        error = functional.mse_loss(hidden[affected].float(), target[affected].float())
        rows = head.weight[:first_new], outputs.to(task.dtype)
        logits = torch.cat([functional.linear(hidden[:, :-1], weight) for weight in rows], -1)
        prediction = functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())
        return error + prediction * (error / prediction).detach()

    batches = _batches(_snippets(task), _SNIPPETS)
    _train([inputs] if tied else [inputs, outputs], map(loss, batches), rate, seconds)
    embedding.weight[first_new:], head.weight[first_new:] = inputs.detach(), outputs.detach()
    return _with_embeddings_of(model, task)


@torch.no_grad()
def _resized(task: Task, input_slope: float, output_slope: float) -> PreTrainedModel:
    """Resize a copy. A new embedding is its subwords' mean, weighted by `exp(slope * place)`."""
    model = copy.deepcopy(task.base).requires_grad_(False)
    model.resize_token_embeddings(task.new_ids.stop, mean_resizing=False)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if input_slope != output_slope:
        head.weight = nn.Parameter(head.weight.clone())
    for module, slope in ((embedding, input_slope), (head, output_slope)):
        for token_id in task.new_ids:
            rows = module.weight[task.vocab.expand([token_id])]
            module.weight[token_id] = (slope * torch.arange(len(rows)).to(rows)).softmax(0) @ rows
    for token_id in task.new_ids if head.bias is not None else ():
        head.bias[token_id] = head.bias[task.vocab.expand([token_id])].mean()
    return model


def _for_training(task: Task) -> PreTrainedModel:
    """Return the subword mean, with the precision and the attention that sidevocab trains with."""
    model = subword_mean(task).requires_grad_(False)
    for parameter in model.parameters():  # `to` would also round the rotary frequencies.
        parameter.data = parameter.data.to(task.dtype)
    if model.device.type == "cpu":
        use_plain_attention(model)
    return model


def _with_trainable_tokens(task: Task) -> tuple[PeftModel, list[nn.Parameter]]:
    model = _for_training(task)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    tied = ends[0].weight is ends[1].weight
    names = [name for name, module in model.named_modules() if module in ends[: 1 if tied else 2]]
    config = TrainableTokensConfig(target_modules=names, token_indices=list(task.new_ids))
    tuned = get_peft_model(model, config)
    rows = [parameter for parameter in tuned.parameters() if parameter.requires_grad]
    for parameter in rows:
        parameter.data = parameter.data.float()
    return tuned, rows


@torch.no_grad()
def _with_embeddings_of(trained: PreTrainedModel, task: Task) -> PreTrainedModel:
    """Return the base in its own precision, with the new embeddings of `trained`."""
    model, new = subword_mean(task), slice(task.new_ids.start, None)
    model.get_input_embeddings().weight[new] = trained.get_input_embeddings().weight[new]
    model.get_output_embeddings().weight[new] = trained.get_output_embeddings().weight[new]
    return model


def _snippets(task: Task) -> list[list[int]]:
    """Return up to about 50 base tokens around each of a term's first uses."""
    found = defaultdict(list)
    start = start_token_id(task.tokenizer)
    for text in passages(task.documents, 4000):
        ids = encode(task.tokenizer, text)
        half = _SNIPPET_TOKENS * len(ids) // len(task.vocab.expand(ids)) // 2
        for at, token_id in enumerate(ids):
            if token_id in task.new_ids and len(found[token_id]) < _SNIPPETS_PER_TERM:
                found[token_id].append([start, *ids[max(0, at - half) : at + half + 1]])
    return [snippet for snippets in found.values() for snippet in snippets]


def _batches(examples: list[list[int]], size: int) -> Iterator[list[list[int]]]:
    shuffled = cycle(random.Random(0).sample(examples, len(examples)))
    while True:
        yield [next(shuffled) for _ in range(size)]


def _padded(rows: list[list[int]], value: int) -> Tensor:
    """Pad on the right, where a causal model can't see it, and to few lengths, for speed."""
    padded = pad_sequence(list(map(torch.tensor, rows)), True, value)
    return functional.pad(padded, (0, -padded.shape[1] % 4), value=value)


def _train(rows: list[nn.Parameter], losses: Iterator[Tensor], rate: float, seconds: float) -> None:
    """Run AdamW for a given time, with warm-up and linear decay."""
    optimizer, began = torch.optim.AdamW(rows, weight_decay=0), time.monotonic()
    for loss in losses:
        if (done := (time.monotonic() - began) / seconds) >= 1:
            return
        optimizer.param_groups[0]["lr"] = rate * min(done / _WARM_UP, 1 - done)
        loss.backward()
        nn.utils.clip_grad_norm_(rows, 1.0)
        optimizer.step()
        optimizer.zero_grad()


UNTRAINED: dict[str, Callable[[Task], PreTrainedModel]] = {
    "resize": subword_mean,
    "AdaptiVocab's initialisation": adaptivocab,
}
TRAINED: dict[str, Callable[[Task, float, float], PreTrainedModel]] = {
    "peft trainable tokens": trainable_tokens,
    "Token Distillation": token_distillation,
}
