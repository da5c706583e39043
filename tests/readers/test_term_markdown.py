"""Markdown glossaries give their terms and meanings, and none of their prose."""

import pytest

from sidevocab import Term, read_terms
from sidevocab.errors import TermError

GLOSSARY = [Term("Jib", definition="The front sail."), Term("Keel", definition="The fin below.")]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "a.md").write_bytes(content.encode())
        return read_terms(tmp_path / "a.md", **options)

    return read


@pytest.mark.parametrize(
    "entry",
    [
        "- **{}**: {}\n",
        "1. **{}:** {}\n\n",
        "* __{}__ — {}\n",
        "- [**{}**](page.md) {}\n",
        "- `{}` - {}\n",
        "- {}: {}\n",
        "-\xa0**{}**:\xa0{}\n",
        "- **{}**\n  {}\n",
        "- **{}**\n  - {}\n",
        "**{}**: {}\n",
        "**{}**:\n{}\n\n",
        "**{}**  \n{}\n\n",
        "**{}**\n\n{}\n\n",
        "{}\n: {}\n\n",
        "### {}\n\n{}\n\n",
        '### <a id="x"></a>{}\n**Definition:** {}\n',
        "### {} {{#x}}\n{}\n#### Example\nSail away.\n",
        "| Term | Meaning |\n|--|--|\n| **{}** | {} |\n| | |\n\n",
    ],
)
@pytest.mark.parametrize(
    "page",
    [
        "{}",
        "---\ntitle: Boats\n---\n# Boats\n\nWords that we use.\n\n## Parts\n\nFrom the bow.\n\n{}",
        "# Boats\n- [Jib](#jib)\n- [Keel](#keel)\n\n**Note:** keep it sorted.\n\n"
        "<!-- - **a**: b -->\n## Parts\n{}\n"
        "## References\n- Sailing Monthly\n\n```\n- **code**: no\n```\n",
    ],
    ids=["alone", "sections", "asides"],
)
def test_every_layout_gives_the_same_glossary(read, page, entry):
    content = page.format("".join(entry.format(term.text, term.definition) for term in GLOSSARY))
    assert read(content) == read(content.replace("\n", "\r\n")) == GLOSSARY


def test_a_list_in_a_definition_is_a_part_of_it(read):
    terms = read("## Jib\nA sail:\n- small\n- light\n## Keel\nA fin.\n## Boom\nA spar.\n")
    assert [term.definition for term in terms] == ["A sail: small light", "A fin.", "A spar."]
    assert read("- **Jib**: A sail.\n  - small\n") == [Term("Jib", definition="A sail. small")]


def test_bare_items_are_terms_and_what_is_around_them_is_logged(read, caplog):
    page = (
        "# List\n- Please keep this list sorted.\n\n## Shows\nSome of them:\n- Star Trek: Voyager\n"
        "- <think>\n\n**Others**\n- C#\n  - F#\n- boom: a spar\n## Adding one\nSend a patch.\n"
    )
    assert [term.text for term in read(page)] == [
        "Star Trek: Voyager",
        "<think>",
        "C#",
        "F#",
        "boom",
    ]
    assert "Please keep" in caplog.text and "Send a patch" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "- **AF** (atrial fibrillation): a beat",
        "- **AF (atrial fibrillation)**: a beat",
        "- AF (atrial fibrillation) - a beat",
        "# Heart\n## atrial fibrillation (AF)\na beat",
        "Acronym | Stands for | Definition\n-|-|-\nAF | atrial fibrillation | a beat",
    ],
)
def test_a_full_form_arrives_in_its_field(read, content):
    assert read(content)[-1] == Term("AF", definition="a beat", full_form="atrial fibrillation")


def test_other_brackets_stay_where_they_are(read):
    assert read("- **poly(A) tail** (noun): an end") == [
        Term("poly(A) tail", definition="(noun): an end")
    ]


@pytest.mark.parametrize(
    "content",
    [
        "# Boats\n\nNothing but prose. **Always** wear a vest.\n",
        "jib\nkeel\n",
        "- jib\nkeel\n",
        "- jib\n- keel\n\n| Term |\n|-|\n| boom |\n",
        "## Jib\nA sail.\n- small\n## Keel\nA fin.\n",
        "# Boats\n## Hull\nThe body.\n## Sails\n### Jib\nA sail.\n",
        "- draft\n\n| Part | Use |\n|-|-|\n| jib | sailing |\n| keel | balance |\n",
    ],
)
def test_an_unclear_layout_is_refused_with_the_one_to_use(read, content):
    with pytest.raises(TermError, match=r"- \*\*term\*\*: definition"):
        read(content)


def test_a_column_can_be_picked(read):
    table = "| Part | Meaning |\n|-|-|\n| jib | a sail |\n"
    assert read(table, column="part") == read(table, column=1) == [Term("jib", definition="a sail")]


def test_a_bold_label_is_no_term(read):
    entries = "**Jib**: A sail.\n**Avoid**: foresail\n\n**Keel**: A fin.\n**Avoid**: blade\n"
    assert [term.text for term in read(entries)] == ["Jib", "Keel"]
    page = "**Updated:** May\n\n- **Jib**: The front sail.\n- **Keel**: The fin below.\n"
    assert read(page) == GLOSSARY
    assert read("- Jib\n- Keel\n\n**Owner:** Ann\n") == [Term("Jib"), Term("Keel")]


def test_prose_below_a_list_is_no_definition(read):
    assert read("- **Jib**\n- **Keel**\n\nMore will follow.\n") == [Term("Jib"), Term("Keel")]


def test_far_too_many_items_are_refused(read):
    with pytest.raises(TermError, match="at most 200,000 terms"):
        read("- jib\n" * 250_000)
