import torch

from sidevocab.evaluation.inference import greedy_replies, sample_ids
from sidevocab.model.view import ModelView

PROMPT = [5, 6, 7]


def test_sampling_ignores_the_end_of_the_text_and_leaves_it_in_force(model, tokenizer):
    model.generation_config.eos_token_id = list(range(len(tokenizer)))
    sampled = sample_ids(ModelView(model, tokenizer), [PROMPT], 8, torch.Generator(), [])
    assert sampled.shape == (1, len(PROMPT) + 8)

    steps = []
    (reply,) = greedy_replies(model, [PROMPT], 8, lambda *a: steps.append(None) or a[-1])
    assert len(reply) == len(steps) == 1
