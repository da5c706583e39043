import shutil
import threading
import time

import pytest
import torch
import transformers
from hub_server import TOKEN, Hub
from huggingface_hub import HfApi, ModelCard, constants, hf_api
from models import tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import sidevocab
from sidevocab import Pack, SideVocabError
from sidevocab.errors import PackError
from sidevocab.model.loading import load_model
from sidevocab.pack.storage import FILES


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
        monkeypatch.setattr("transformers.utils.hub._hf_api", HfApi(server.url))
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
    assert torch.equal(vocab.model.lm_head.weight.cpu(), model.lm_head.weight.bfloat16())

    monkeypatch.chdir(tmp_path)
    (tmp_path / "ward" / "base").mkdir(parents=True)
    with pytest.raises(SideVocabError, match="a folder here has that name"):
        sidevocab.from_pretrained("ward/drugs", token=TOKEN)


@pytest.mark.parametrize(
    ("failure", "message"), [(429, "rate limit"), (503, "unavailable"), (None, "HF_HUB_OFFLINE")]
)
def test_trouble_at_the_hub_isnt_taken_for_a_wrong_name(hub, pack, monkeypatch, failure, message):
    hub.failure = failure
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", failure is None)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # Between retries.
    for call in [
        lambda: Pack.from_pretrained("ward/drugs"),
        lambda: pack.push_to_hub("ward/drugs", token=TOKEN),
        lambda: load_model("ward/base"),
    ]:
        with pytest.raises(SideVocabError, match=message):
            call()


def test_a_wrong_revision_and_a_lost_connection_are_named(hub, pack):
    pack.push_to_hub("ward/drugs", token=TOKEN)
    with pytest.raises(PackError, match="no such revision"):
        Pack.from_pretrained("ward/drugs", token=TOKEN, revision="v9")
    hub.RequestHandlerClass = lambda request, *_: request.close()
    with pytest.raises(PackError, match="no connection"):
        Pack.from_pretrained("ward/drugs", token=TOKEN)


def test_a_push_doesnt_bury_a_commit_that_came_in_meanwhile(hub, pack, monkeypatch):
    create_commit = HfApi.create_commit

    def be_overtaken(*args, **options):
        hub.commit("ward/drugs", {"README.md": b"theirs"})
        return create_commit(*args, **options)

    monkeypatch.setattr(HfApi, "create_commit", be_overtaken)
    with pytest.raises(PackError, match="just changed it"):
        pack.push_to_hub("ward/drugs", token=TOKEN)
    assert hub.files("ward/drugs")["README.md"] == b"theirs"


def test_a_push_keeps_edits_to_the_card_from_either_side(hub, pack, tmp_path, caplog):
    def push(pack):
        pack.push_to_hub("ward/drugs", token=TOKEN, overwrite=True)
        return ModelCard(hub.files("ward/drugs")["README.md"].decode())

    hub.private["ward/drugs"], hub.commits["ward/drugs"] = True, {}
    hub.commit("ward/drugs", {"README.md": b"---\nlicense: mit\n---\nFrom the Hub.\n"})
    card = push(pack)
    assert (card.data.license, card.data.library_name) == ("mit", "sidevocab")
    assert "From the Hub." in card.text and "Jane" in card.text

    card = push(pack.remove_terms(["Jane Q Public"]))
    assert card.data.license == "mit" and "From the Hub." in card.text and "Jane" not in card.text
    assert "Earlier revisions" in caplog.text

    pack.save_pretrained(tmp_path / "pack")
    with (tmp_path / "pack" / "README.md").open("a") as readme:
        readme.write("From the folder.\n")
    assert "From the folder." in push(Pack.from_pretrained(tmp_path / "pack")).text
    assert "replaces one with other text" in caplog.text


def test_a_pack_records_the_revision_that_was_loaded(hub, tokenizer, tmp_path):
    def origin(model, its_tokenizer=tokenizer):
        base = Pack.from_terms(model, its_tokenizer, ["apixaban"]).manifest.base
        return base.name, base.revision

    hub.private["ward/base"], hub.commits["ward/base"], revisions = False, {}, []
    for seed in range(2):
        tiny_model("llama", tokenizer, seed).save_pretrained(tmp_path / "base")
        tokenizer.save_pretrained(tmp_path / "base")
        files = {file.name: file.read_bytes() for file in (tmp_path / "base").iterdir()}
        revisions.append(hub.commit("ward/base", files))

    elsewhere = {"cache_dir": tmp_path / "elsewhere"}
    model = AutoModelForCausalLM.from_pretrained("ward/base", **elsewhere)
    assert origin(model, AutoTokenizer.from_pretrained("ward/base", **elsewhere))[0] == "ward/base"
    for revision in revisions:
        assert origin(load_model("ward/base", revision, **elsewhere)) == ("ward/base", revision)

    pinned = AutoModelForCausalLM.from_pretrained("ward/base", revision=revisions[0])
    latest = AutoModelForCausalLM.from_pretrained("ward/base", dtype=torch.bfloat16)
    assert [origin(pinned)[1], origin(latest)[1]] == revisions


def test_a_relative_path_is_never_taken_for_a_hub_id(model, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (model, tokenizer):
        part.save_pretrained("clients/acme")
    local = AutoModelForCausalLM.from_pretrained("clients/acme")
    tokenizers = AutoTokenizer.from_pretrained("clients/acme"), tokenizer
    shutil.move("clients", "archive")
    for its_tokenizer in tokenizers:
        files = Pack.from_terms(local, its_tokenizer, ["apixaban"]).files()
        assert not any(b"acme" in content for content in files.values())


def test_a_checkpoint_on_the_hub_loads_with_the_auto_classes(hub, pack, model, tokenizer, tmp_path):
    def upload(name, *parts):
        folder = tmp_path / name
        for part in parts:
            part.save_pretrained(folder)
        files = (path for path in folder.rglob("*") if path.is_file())
        hub.private[name], hub.commits[name] = False, {}
        hub.commit(name, {path.relative_to(folder).as_posix(): path.read_bytes() for path in files})

    upload("ward/base", model, tokenizer)
    vocab = sidevocab.wrap(load_model("ward/base"), tokenizer)
    vocab.load(pack)
    upload("ward/tuned", vocab.model)
    inputs = transformers.AutoTokenizer.from_pretrained("ward/tuned")(
        "apixaban", return_tensors="pt"
    )
    reloaded = transformers.AutoModelForCausalLM.from_pretrained("ward/tuned")
    assert inputs.input_ids.item() in vocab.ids("default")
    assert reloaded(**inputs).logits.equal(vocab.model.cpu()(**inputs).logits)
