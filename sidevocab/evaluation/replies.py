"""Asking a model questions, and having it reply by greedy search."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase

from sidevocab.errors import UnsupportedModelError
from sidevocab.model.view import evaluating

_BATCH_SIZE = 48


def as_prompt(tokenizer: PreTrainedTokenizerBase, question: str) -> str:
    """Return a question as the model is asked it, in its chat template if it has one."""
    if tokenizer.chat_template is None:
        return f"Question: {question}\nAnswer:"
    chat = [{"role": "user", "content": question}]
    options = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
    return str(tokenizer.apply_chat_template(chat, **options))


def encode_question(tokenizer: PreTrainedTokenizerBase, question: str) -> list[int]:
    """Return the ids of `as_prompt`. A chat template writes its own special tokens."""
    is_plain = tokenizer.chat_template is None
    return list(tokenizer.encode(as_prompt(tokenizer, question), add_special_tokens=is_plain))


def check_context(needed: int, context: int | None) -> None:
    """Raise `UnsupportedModelError` unless texts of `needed` tokens fit in `context`."""
    if context and needed > context:
        raise UnsupportedModelError(
            f"Training and checking these meanings takes texts of {needed} tokens, and this "
            f"model's context has {context}. Use sidevocab init (Pack.from_glossary) instead."
        )


@torch.no_grad()
def greedy_replies(
    model: PreTrainedModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    watch: Callable[[int, Tensor], None] | None = None,
) -> list[list[int]]:
    """Return the ids that follow each prompt, up to and including any that ends the text.

    Args:
        model: A causal model or an encoder-decoder.
        prompts: The ids of each prompt.
        max_new_tokens: The most ids in a reply.
        watch: Gets the index of a batch's first prompt and its logits (batch, ids), at each step.

    Raises:
        UnsupportedModelError: If a prompt and its reply don't fit in the model's context.
    """
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    check_context(max(map(len, prompts)) + max_new_tokens, context)
    is_seq2seq, end = model.config.is_encoder_decoder, model.generation_config.eos_token_id
    ends = end if isinstance(end, list) else [end]
    replies = []
    for first in range(0, len(prompts), _BATCH_SIZE):

        def record(ids: Tensor, logits: Tensor, first: int = first) -> Tensor:
            if watch:
                watch(first, logits)
            return logits

        rows = [torch.tensor(ids) for ids in prompts[first : first + _BATCH_SIZE]]
        side = "right" if is_seq2seq else "left"
        ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
        with evaluating(model):
            output = model.generate(
                input_ids=ids.clamp(min=0).to(model.device),
                attention_mask=(ids >= 0).long().to(model.device),
                max_new_tokens=max_new_tokens,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                repetition_penalty=1.0,
                no_repeat_ngram_size=0,
                return_dict_in_generate=False,
                pad_token_id=0,
                logits_processor=LogitsProcessorList([record]),
            )
        for reply in output[:, 1 if is_seq2seq else ids.shape[1] :].tolist():
            stop = next((at + 1 for at, token in enumerate(reply) if token in ends), None)
            replies.append(reply[:stop])
    return replies
