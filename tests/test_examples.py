"""Each example runs as it is written, but for a tiny base in the place of the one it names."""

import re
from pathlib import Path

import pytest
from models import masked_tokenizer, save_base, tiny_bert, tiny_model, tiny_tokenizer

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "is_masked", "expected"),
    [
        ("rare_characters.py", True, r"Pack: \['𬭊', .*'𬬻'"),
        ("classifier.py", True, r"\(18 tokens, from 27\)"),
        ("lora_control_tokens.py", False, r"stock\. \[TRADE\]\n.*Hooli\? \[QUOTE\]"),
        ("tool_tags_trl.py", False, r"Reply: <tool_call>[\s\S]*</tool_call>"),
        ("serve_domains.py", False, "four threads: True"),
    ],
)
def test_an_example_runs(name, is_masked, expected, tmp_path, capsys):
    tokenizer = masked_tokenizer() if is_masked else tiny_tokenizer("byte_level")
    model = tiny_bert(tokenizer) if is_masked else tiny_model("llama", tokenizer)
    save_base(model, tokenizer, tmp_path)
    source = (EXAMPLES / name).read_text(encoding="utf-8")
    exec(re.sub(r"(?m)^BASE = .*", f"BASE = {str(tmp_path)!r}", source), {})
    assert re.search(expected, capsys.readouterr().out)
