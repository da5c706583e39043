"""Each example runs as it is written, but for a tiny base in the place of the one it names."""

import re
from pathlib import Path

import pytest
from models import masked_tokenizer, tiny_model
from transformers import AutoModelForMaskedLM

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("rare_characters.py", r"Pack: \['𬭊', .*'𬬻'"), ("classifier.py", r"\(18 tokens, from 27\)")],
)
def test_an_example_runs(name, expected, tmp_path, capsys):
    tokenizer = masked_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    tiny_model("bert", tokenizer, auto=AutoModelForMaskedLM).save_pretrained(tmp_path)
    source = (EXAMPLES / name).read_text(encoding="utf-8")
    exec(re.sub(r"(?m)^BASE = .*", f"BASE = {str(tmp_path)!r}", source), {})
    assert re.search(expected, capsys.readouterr().out)
