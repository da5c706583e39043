"""The prompts that a drafter's build makes from a corpus."""

from itertools import islice

import pytest

from sidevocab.building.transcripts import domain_prompts
from sidevocab.readers.corpus import sample_documents

TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
USER_FIRST = "{% if messages[0].role != 'user' %}{{ raise_exception('No.') }}{% endif %}"


def prompts(documents, tokenizer, template, count=8):
    tokenizer.chat_template = template
    made = domain_prompts(sample_documents(documents), tokenizer, 0)
    return [ids for _, ids in islice(made, count)]


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_a_special_tokens_text_stays_text(tokenizer, template):
    text = "we saw <s>{0} {x}</s>"
    for ids in prompts([text, [{"role": "user", "content": text + "."}]], tokenizer, template):
        assert text in tokenizer.decode(ids)
        assert ids.count(tokenizer.bos_token_id) == 1
        assert ids.count(tokenizer.eos_token_id) == (template is not None)


@pytest.mark.parametrize("template", ["{{ raise_exception('No.') }}", "{{ messages[0] + 1 }}"])
def test_a_template_that_takes_no_chat_leaves_text_to_continue(tokenizer, template):
    for ids in prompts([[{"role": "user", "content": "we saw"}]], tokenizer, template):
        assert tokenizer.decode(ids) == "<s>we saw"


def test_a_long_chat_keeps_its_start_and_ends_at_a_users_turn(tokenizer):
    roles = ["assistant", "user"]
    chat = [{"role": roles[i % 2], "content": f"Turn {i}. " * 20} for i in range(60)]
    made = prompts([chat], tokenizer, USER_FIRST + TEMPLATE)
    assert max(map(len, made)) == 320
    for text in tokenizer.batch_decode(made):
        assert text.startswith("<s>user: ") and text.endswith("</s>assistant:")
