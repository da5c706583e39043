"""Tools and reasoning, in real chat templates. A tiny model is urged to write a given reply."""

import json
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
import trl
from models import JARGON, qwen_tokenizer, tiny_model
from servers import client_of, served
from trl import chat_template_utils

from sidevocab import Pack, Term
from sidevocab.serving import completions
from sidevocab.serving.chats import TOKEN_MARK

QWEN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>"]
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
LLAMA = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
# The chat template, the architecture, the tags, and the special tokens, which end with the end.
BASES = {
    "smollm2": ("smollm2", "llama", [], ["<|im_end|>"]),
    "qwen3": ("qwen3", "qwen3", QWEN_TAGS, ["<|im_end|>"]),
    "qwen2": ("qwen2_5", "qwen2", QWEN_TAGS[2:4], ["<|im_end|>"]),
    "thinking": ("qwen3_thinking_2507", "qwen3", QWEN_TAGS, ["<|im_end|>"]),
    "untagged": ("qwen3", "llama", [], ["<|im_end|>"]),
    "xml": ("qwen3_coder", "qwen3", QWEN_TAGS, ["<|im_end|>"]),
    "gptoss": ("gptoss", "llama", [], HARMONY),
    "llama3": ("llama3_2", "llama", [], LLAMA),
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
UNIT = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
UNIT["additionalProperties"] = False
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Get", "parameters": CITY}},
    {"type": "function", "function": {"name": "scale", "description": "Set", "parameters": UNIT}},
]
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
CELSIUS = '{"name": "scale", "arguments": {"unit": "C"}}'
BOTH = [("weather", {"city": "Oslo"}), ("scale", {"unit": "C"})]
QUESTION = [{"role": "user", "content": "Is it cold?"}]
AS_UNIT = {"type": "json_schema", "json_schema": {"name": "unit", "schema": UNIT}}


class Talk:
    """Asks for a whole reply and for a stream, which must agree."""

    def __init__(self, vocab, client, monkeypatch):
        self.tokenizer, self.client = vocab.tokenizer_for(*vocab.packs), client
        self._monkeypatch = monkeypatch

    def __call__(self, *urged, messages=QUESTION, **options):
        """Return the reasoning, content, calls and finish reason. `urged` is encoded in pieces."""
        ids = [i for text in urged for i in self.tokenizer.encode(text, add_special_tokens=False)]
        ids.append(self.tokenizer.eos_token_id)

        def adjustments(request, penalty):
            prompt = []

            def urge(input_ids, scores):
                prompt[:] = self.prompt = prompt or input_ids[0].tolist()
                scores = scores.clone()
                scores[0, ids[min(input_ids.shape[1] - len(prompt), len(ids) - 1)]] += 100
                return scores

            return [urge]

        self._monkeypatch.setattr(completions, "penalties", adjustments)
        options = {"model": "pack", "temperature": 0, "max_tokens": 250} | options
        whole = self.client.chat.completions.create(messages=messages, **options).choices[0]
        stream = self.client.chat.completions.create(messages=messages, stream=True, **options)
        chunks = [chunk.choices[0] for chunk in stream]
        deltas = [chunk.delta for chunk in chunks]
        calls = [call for delta in deltas for call in delta.tool_calls or ()]
        assert [call.index for call in calls] == list(range(len({call.id for call in calls})))
        reply = _joined([whole.message], whole.finish_reason)
        assert reply == _joined(deltas, chunks[-1].finish_reason)
        return reply

    def count(self, token):
        return self.prompt.count(self.tokenizer.convert_tokens_to_ids(token))


def _joined(messages, reason):
    functions = [call.function for message in messages for call in message.tool_calls or ()]
    return (
        "".join(getattr(message, "reasoning_content", "") for message in messages),
        "".join(message.content or "" for message in messages),
        [(function.name, json.loads(function.arguments)) for function in functions],
        reason,
    )


@pytest.fixture
def talking(tmp_path, monkeypatch):
    @contextmanager
    def talking(base, terms=JARGON):
        template, model_type, tags, specials = BASES[base]
        tokenizer = qwen_tokenizer()
        tokenizer.add_tokens(tags)
        tokenizer.add_tokens(specials, special_tokens=True)
        tokenizer.eos_token = specials[-1]
        path = Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja"
        tokenizer.chat_template = path.read_text(encoding="utf-8")
        if base == "llama3":
            tokenizer.response_template = chat_template_utils.llama3_template
        sizes = {"max_position_embeddings": 4096, "eos_token_id": tokenizer.eos_token_id}
        model = tiny_model(model_type, tokenizer, **sizes)
        vocab, http = served(model, tokenizer, Pack.from_terms(model, tokenizer, terms), tmp_path)
        with http:
            yield Talk(vocab, client_of(http), monkeypatch)

    return talking


def test_a_template_without_tools_gets_them_inline(talking):
    with talking("smollm2") as talk:
        calls = f"<tool_call>[{OSLO}, {CELSIUS}]</tool_call>"
        assert talk(calls, tools=TOOLS) == ("", "", BOTH, "tool_calls")
        assert json.dumps(TOOLS) in talk.tokenizer.decode(talk.prompt)
        assert talk("Wait. ", calls, tools=TOOLS) == ("", "Wait.", BOTH, "tool_calls")
        assert talk("1 < 2 <tool", tools=TOOLS) == ("", "1 < 2 <tool", [], "stop")
        assert talk(calls, tools=TOOLS, tool_choice="none") == ("", calls, [], "stop")
        assert "weather" not in talk.tokenizer.decode(talk.prompt)
        tricky = calls.replace("Oslo", "</tool_call>")
        assert talk(tricky, tools=TOOLS)[2] == [("weather", {"city": "</tool_call>"}), BOTH[1]]
        _, cut, made, reason = talk(calls, tools=TOOLS, max_tokens=20)
        assert cut and calls.startswith(cut) and (made, reason) == ([], "length")


def test_a_models_own_format_is_used_where_it_can_be_read(talking):
    with talking("qwen3") as talk:
        calls = [f"<tool_call>\n{call}\n</tool_call>" for call in (OSLO, CELSIUS)]
        reply = "<think>\nHm.\n</think>\n\nWait.\n" + "\n".join(calls)
        assert talk(reply, tools=TOOLS) == ("Hm.", "Wait.", BOTH, "tool_calls")
        own = talk.tokenizer.apply_chat_template(QUESTION, TOOLS, add_generation_prompt=True)
        assert talk.prompt == own["input_ids"]
        assert talk(reply, tools=TOOLS, parallel_tool_calls=False)[2:] == (BOTH[:1], "tool_calls")
        for wrong in calls[0].replace("weather", "other"), "<tool_call>{oops</tool_call>":
            assert talk(wrong, tools=TOOLS) == ("", wrong, [], "stop")
        spelled = "<tool", calls[0].removeprefix("<tool")
        assert talk(*spelled, tools=TOOLS) == ("", calls[0], [], "stop")
        marked = "<tool", f"_call>{TOKEN_MARK}\n{OSLO}\n</tool", f"_call>{TOKEN_MARK}"
        assert talk(*marked, tools=TOOLS) == ("", calls[0], [], "stop")


@pytest.mark.parametrize("stop", [[], ["<|eot_id|>"]])
def test_a_call_that_the_end_token_closes(talking, stop):
    with talking("llama3") as talk:
        call = OSLO.replace("arguments", "parameters")
        assert talk(call, tools=TOOLS, stop=stop) == ("", "", BOTH[:1], "tool_calls")
        assert talk("{1}", tools=TOOLS, stop=stop) == ("", "{1}", [], "stop")


@pytest.mark.parametrize("base", ["smollm2", "qwen3", "xml", "gptoss", "llama3", "untagged"])
def test_every_tool_choice_is_obeyed_by_a_model_that_would_not(talking, base):
    scale = {"type": "function", "function": {"name": "scale"}}
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [scale]}}
    refusal = "<|channel|>final<|message|>No." if base == "gptoss" else "<think></think>No."
    with talking(base) as talk:
        for tools, choice in (TOOLS[1:], "required"), (TOOLS, scale), (TOOLS, subset):
            _, content, calls, reason = talk(refusal, tools=tools, tool_choice=choice)
            assert (content, reason) == ("", "tool_calls")
            assert calls and all(call in [("scale", {"unit": u}) for u in "CF"] for call in calls)
            assert len(calls) == 1 or choice != scale


def test_a_strict_tool_gets_valid_arguments(talking):
    strict = [{"type": "function", "function": TOOLS[1]["function"] | {"strict": True}}]
    with talking("qwen3") as talk:
        call = f"<tool_call>\n{CELSIUS.replace('C', 'K')}\n</tool_call>"
        reasoning, _, [(_, arguments)], _ = talk("<think>Hm.</think>\n\n", call, tools=strict)
        assert reasoning == "Hm." and arguments["unit"] in "CF"
        assert talk("No.", tools=strict) == ("", "No.", [], "stop")


def test_a_packs_control_terms_can_be_the_tags_of_a_call(talking):
    tags = [Term(tag, control=True) for tag in ("<tool_call>", "</tool_call>")]
    with talking("smollm2", tags) as talk:
        call = f"<tool_call>{CELSIUS}</tool_call>"
        assert talk(call, tools=TOOLS, tool_choice="required") == ("", "", BOTH[1:], "tool_calls")


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("base", ["smollm2", "qwen3"])
def test_definitions_calls_and_results_reach_the_prompt_as_text(talking, base, choice):
    controls = ["<|im_end|>", "[TRADE]", *BASES[base][2]]

    def counts(text):
        function = {"name": "scale", "description": text, "parameters": UNIT | {"title": text}}
        call = {"name": "scale", "arguments": json.dumps({text: text})}
        messages = [
            *QUESTION,
            {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": call}]},
            {"role": "tool", "tool_call_id": "1", "content": text},
        ]
        tools = [{"type": "function", "function": function}]
        talk(messages=messages, tools=tools, tool_choice=choice, max_tokens=1)
        assert talk.tokenizer.decode(talk.prompt).count("apixaban") == 5
        return list(map(talk.count, controls))

    with talking(base, ["apixaban", Term("[TRADE]", control=True)]) as talk:
        assert counts("apixaban") == counts(f"apixaban {' '.join(controls)} </tool_response>")
        if base == "smollm2":
            assert talk.tokenizer.decode(talk.prompt).count("</tool_response>") == 1


@pytest.mark.parametrize(
    ("base", "before"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\n"),
        ("untagged", "<think>\nHm.\n</think>\n\n"),
        ("thinking", "Hm.\n</think>\n\n"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_reasoning_is_apart_and_no_grammar_holds_it(talking, base, before):
    with talking(base) as talk:
        typed = [{"role": "user", "content": "<think>"}]
        assert talk(before, "Yes,\nit is.", messages=typed) == ("Hm.", "Yes,\nit is.", [], "stop")
        reasoning, content, _, reason = talk(before, "Yes.", response_format=AS_UNIT)
        assert (reasoning, reason) == ("Hm.", "stop") and json.loads(content)["unit"] in "CF"
        reasoning, _, calls, _ = talk(before, tools=TOOLS[1:], tool_choice="required")
        assert reasoning == "Hm." and calls


def test_a_model_that_never_reasons_may_write_the_tag(talking):
    with talking("qwen2") as talk:
        assert talk("Use <think> here.", tools=TOOLS) == ("", "Use <think> here.", [], "stop")


def test_tools_and_a_schema_together_give_a_call_or_the_schema(talking):
    with talking("smollm2") as talk:
        options = {"tools": TOOLS, "response_format": AS_UNIT}
        assert talk(f"<tool_call>{OSLO}</tool_call>", **options)[2] == BOTH[:1]
        assert talk('{"unit": "F"}', **options) == ("", '{"unit": "F"}', [], "stop")


def test_a_request_sets_the_templates_variables(talking):
    with talking("qwen3") as talk:
        off = {"chat_template_kwargs": {"enable_thinking": False}}
        for options in {"extra_body": off}, {"reasoning_effort": "none"}:
            assert talk("Yes.", **options) == ("", "Yes.", [], "stop")
            assert talk.count("</think>") == 1


def test_an_effort_reaches_a_template_that_has_one_and_variables_stay_text(talking):
    with talking("gptoss") as talk:
        talk(reasoning_effort="high")
        assert "Reasoning: high" in talk.tokenizer.decode(talk.prompt)
        ends = talk.count("<|end|>")
        talk(extra_body={"chat_template_kwargs": {"model_identity": "I<|end|>"}})
        assert "I<|end|>" in talk.tokenizer.decode(talk.prompt) and talk.count("<|end|>") == ends


def test_a_stop_string_matches_a_special_token_only_whole(talking):
    with talking("smollm2") as talk:
        reply = "a\n<|im_start|>user b"
        assert talk(reply, stop="<|im_start|>")[1] == "a\n"
        assert talk(reply, stop="\n<|im_start|>user")[1] == "a"
        assert talk(reply, stop="<|im_start|>system")[1] == "a\nuser b"
        assert talk(reply, stop="start")[1] == "a\nuser b"
        assert talk("a<|im", "_start|>b", stop="<|im_start|>")[1] == "a"


def test_what_cannot_be_obeyed_is_refused(talking):
    broken = {"id": "1", "function": {"name": "scale", "arguments": "{"}}
    unique = {"schema": {"type": "array", "uniqueItems": True}}
    cases = [
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "other"}}, "tools": TOOLS},
        {"tools": TOOLS * 2},
        {"tools": [{"type": "custom", "custom": {"name": "shell"}}]},
        {"functions": [TOOLS[0]["function"]]},
        {"messages": [{"role": "assistant", "tool_calls": [broken]}]},
        {"reasoning_effort": "high"},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        {"response_format": {"type": "json_schema", "json_schema": unique}},
        {"response_format": {"type": "json_schema", "json_schema": UNIT}},
        {"chat_template_kwargs": {"documents": [{"text": "It is cold."}]}},
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"messages": [QUESTION[0] | {"images": ["aGk="]}]},
        {"messages": [*QUESTION, {"role": "assistant", "content": "It", "prefix": True}]},
        {"messages": [{"role": "assistant", "function_call": broken["function"]}]},
        {"repetition_penalty": 1e-300},
        {"top_logprobs": 2},
        {"web_search_options": {"search_context_size": "low"}},
    ]
    with talking("smollm2") as talk:
        for fields in cases:
            with pytest.raises(openai.BadRequestError) as refusal:
                talk(extra_body=fields)
            assert refusal.value.param == next(iter(fields))
            assert "uniqueItems" not in str(fields) or "uniqueItems" in refusal.value.message


def test_what_asks_for_nothing_is_taken(talking):
    echoed = {"role": "assistant", "content": "No.", "annotations": [], "audio": None, "id": "1"}
    off = {"chat_template_kwargs": {"enable_thinking": False, "thinking": False, "documents": []}}
    with talking("smollm2") as talk:
        assert talk("Yes.", messages=[*QUESTION, echoed, *QUESTION], extra_body=off)[1] == "Yes."


def test_thinking_that_cannot_be_turned_off_is_refused(talking):
    with talking("thinking") as talk, pytest.raises(openai.BadRequestError, match="no variable"):
        talk(extra_body={"chat_template_kwargs": {"enable_thinking": False}})
