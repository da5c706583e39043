import pytest
import torch
from shrinking import character_tokenizer, shrunk_model

import sidevocab
from sidevocab.building.teacher import FrozenModel, SideInputs
from sidevocab.model.view import ModelView


@pytest.mark.parametrize(
    ("kind", "model_type"),
    [
        ("causal", "llama"),
        ("causal", "gemma4_text"),  # These three look token ids up in a second table.
        ("causal", "deepseek_v4"),
        ("causal", "qwen4_text"),
        ("masked", "roberta"),  # Positions are counted from what isn't padding.
    ],
)
def test_training_reads_side_ids_as_the_wrapped_model_does(kind, model_type):
    model, tokenizer = shrunk_model(kind, model_type), character_tokenizer()
    view, pack = ModelView(model, tokenizer), sidevocab.Pack.from_terms(model, tokenizer, ["apixa"])
    frozen, rows = FrozenModel(view, torch.float32), pack.fold(view)
    vocab = sidevocab.wrap(model, tokenizer)
    vocab.load(pack)
    ids = torch.tensor(vocab.tokenizer.encode("apixa or apixa it is"))
    slots = ids[ids >= view.side_start] - view.side_start
    states = frozen.states([ids], SideInputs(rows.inputs[slots], rows.stand_ins[slots])).final
    assert len(slots) == 2
    torch.testing.assert_close(states.cpu(), view.head_inputs(ids[None]), atol=1e-4, rtol=0)
