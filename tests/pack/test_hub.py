import threading

import pytest
import torch
from hub_server import TOKEN, Hub
from huggingface_hub import ModelCard, constants, hf_api

import sidevocab
from sidevocab import Pack, SideVocabError
from sidevocab.errors import PackError
from sidevocab.pack.manifest import FILES


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        yield server
        server.shutdown()


@pytest.fixture
def pack(model, tokenizer):
    return Pack.from_terms(model, tokenizer, ["apixaban", "Jane Q Public"])


def test_a_push_is_private_and_leaves_removed_terms_behind(hub, pack):
    pack.remove_terms(["Jane Q Public"]).push_to_hub("ward/drugs", token=TOKEN)
    files = hub.files("ward/drugs")
    assert hub.private == {"ward/drugs": True} and files.keys() == {".gitattributes", *FILES}
    assert b"Jane" not in b"".join(files.values())
    assert b'from_pretrained("ward/drugs"' in files["README.md"]
    with pytest.raises(PackError, match="your access"):
        Pack.from_pretrained("ward/drugs", token=False)
    assert [t.text for t in Pack.from_pretrained("ward/drugs", token=TOKEN).terms] == ["apixaban"]


def test_revisions_and_the_offline_cache(hub, pack, model, tokenizer, tmp_path):
    first = pack.push_to_hub("ward/drugs", token=TOKEN)
    grown = pack.add_terms(model, tokenizer, ["warfarin"])
    grown.push_to_hub("ward/drugs", token=TOKEN, overwrite=True)
    options = {"token": TOKEN, "cache_dir": tmp_path / "other"}
    assert Pack.from_pretrained("ward/drugs", revision=first, **options).files() == pack.files()
    assert Pack.from_pretrained("ward/drugs", **options).files() == grown.files()

    hub.commits.clear()
    vocab = sidevocab.wrap(model, tokenizer)
    assert vocab.load("ward/drugs", local_files_only=True, **options) == "drugs"
    assert vocab.packs["drugs"].terms == grown.terms
    with pytest.raises(PackError, match="gave none"):
        Pack.from_pretrained("ward/drugs", local_files_only=True)


def test_a_push_never_publishes_or_replaces_by_surprise(hub, pack):
    pack.push_to_hub("ward/open", private=False, token=TOKEN)
    hub.private["ward/model"], hub.commits["ward/model"] = True, {}
    hub.commit("ward/model", {"config.json": b"{}"})
    before = repr(hub.commits)
    for repo, options, message in [
        ("ward/open", {"overwrite": True}, "is public"),
        ("ward/open", {"private": False}, "--overwrite"),
        ("ward/model", {"overwrite": True}, "other than a pack"),
        ("ward/new", {"token": "hf_wrong"}, "your token"),
    ]:
        with pytest.raises(PackError, match=message):
            pack.push_to_hub(repo, **{"token": TOKEN} | options)
    assert repr(hub.commits) == before


def test_one_call_loads_a_pack_with_its_base(hub, model, tokenizer, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    hub.private["ward/base"], hub.commits["ward/base"] = True, {}
    hub.commit(
        "ward/base", {file.name: file.read_bytes() for file in (tmp_path / "base").iterdir()}
    )
    model.config.name_or_path = "ward/base"
    Pack.from_terms(model, tokenizer, ["apixaban"]).push_to_hub("ward/drugs", token=TOKEN)
    assert ModelCard(hub.files("ward/drugs")["README.md"].decode()).data.base_model == "ward/base"

    vocab = sidevocab.from_pretrained("ward/drugs", token=TOKEN, dtype=torch.bfloat16)
    assert vocab.active == ("drugs",) and len(vocab.tokenizer.encode("apixaban")) == 1
    assert torch.equal(vocab.model.lm_head.weight, model.lm_head.weight.bfloat16())

    monkeypatch.chdir(tmp_path)
    (tmp_path / "ward" / "base").mkdir(parents=True)
    with pytest.raises(SideVocabError, match="a folder here has that name"):
        sidevocab.from_pretrained("ward/drugs", token=TOKEN)
