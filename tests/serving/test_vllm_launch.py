"""What `serve --engine vllm` asks of vLLM. It needs no vLLM, unlike the tests in vllm/."""

import json
import os
import shutil
from importlib.util import find_spec

import pytest
from models import FORMAT_1
from typer.testing import CliRunner

from sidevocab import SideVocabError
from sidevocab.cli import app, serve

PACK, BASE = str(FORMAT_1 / "causal_pack"), str(FORMAT_1 / "causal_base")
WITH_DRAFTER = str(FORMAT_1.with_name("format_2") / "exact_pack")


@pytest.fixture
def launch(monkeypatch):
    def replace_process(program, command, environment):
        calls.append((command, environment))
        raise SystemExit

    def run(*arguments):
        start = ["serve", PACK, "--model", BASE, "--port", "0", "--engine", "vllm"]
        CliRunner().invoke(app, [*start, *arguments], catch_exceptions=False)
        return calls.pop()

    calls = []
    monkeypatch.setattr(serve, "find_spec", lambda name: name == "vllm" or find_spec(name))
    monkeypatch.setattr(os, "execve", replace_process)
    for name in "VLLM_HOST_IP", "VLLM_NO_USAGE_STATS", "VLLM_PLUGINS", "SIDEVOCAB_VLLM":
        monkeypatch.delenv(name, raising=False)
    return run


def test_it_keeps_to_this_machine_and_shows_no_key(launch):
    command, environment = launch("--api-key", "secret", "--exact", "--", "-tp", "2")
    assert command[3:5] == ["serve", BASE] and "-tp 2" in " ".join(command)
    assert {"--host=127.0.0.1", "--allowed-origins=[]"} <= set(command)
    assert "secret" not in " ".join(command) and environment["VLLM_API_KEY"] == "secret"
    assert (environment["VLLM_HOST_IP"], environment["VLLM_NO_USAGE_STATS"]) == ("127.0.0.1", "1")
    settings = json.loads(environment["SIDEVOCAB_VLLM"])
    assert (settings["packs"], settings["load_options"]) == ([PACK], {"exact": True})


def test_it_drafts_if_a_pack_has_a_drafter(launch):
    for others in [], [WITH_DRAFTER]:
        assert ("--speculative-config" in " ".join(launch(*others)[0])) == bool(others)


def test_it_keeps_the_users_plugins_and_capacity(launch, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "mine")
    monkeypatch.setenv("SIDEVOCAB_VLLM", '{"capacity": 77}')
    _, environment = launch()
    assert environment["VLLM_PLUGINS"] == "sidevocab,mine"
    assert json.loads(environment["SIDEVOCAB_VLLM"])["capacity"] == 77


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--host", "0.0.0.0"], "needs an API key"),
        (["--", "--host=0.0.0.0"], "--host before --"),
        (["--", "--api_key", "a"], "--api-key before --"),
        (["--", "--load-format", "pt"], "their own --load-format"),
        (["--max-batch", "3"], "--max-num-seqs after --"),
        (["--truncate"], "only the embedded server"),
        (["--engine", "embedded", "--", "-tp", "2"], "need --engine vllm"),
        ([PACK], "that name is taken"),
    ],
)
def test_a_wrong_option_is_refused_before_vllm_starts(launch, arguments, advice):
    with pytest.raises(SideVocabError, match=advice):
        launch(*arguments)


def test_a_load_option_that_the_plugin_lacks_is_named(launch, monkeypatch):
    monkeypatch.setenv("SIDEVOCAB_VLLM", '{"load_options": {"is_trainable": true}}')
    with pytest.raises(SideVocabError, match=r"load_options\.is_trainable"):
        launch()


def test_a_damaged_pack_is_refused_before_vllm_starts(launch, tmp_path):
    shutil.copytree(PACK, tmp_path / "cut")
    (tmp_path / "cut" / "terms.jsonl").write_text("")
    with pytest.raises(SideVocabError, match="cut short"):
        launch(str(tmp_path / "cut"))
