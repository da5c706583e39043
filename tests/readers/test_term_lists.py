import json
import re

import numpy
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidevocab import SideVocabError, Term, read_terms
from sidevocab.readers import term_lists
from sidevocab.readers.tables import as_csv
from sidevocab.readers.term_lists import clean_terms

AWKWARD = ["NA", "null", "007", "C#", "1,2-dichloroethane", "term", "Sjögren's", "心肌梗死"]
GLOSSARY = [
    Term("AF", definition="A fast, uneven beat", similar={"flutter": 2, "arrhythmia": 1}),
    Term("1,2-dichloroethane", full_form="ethylene dichloride", frequency=1200),
    Term("[TRADE]", control=True),
]
TABLE = """term,definition,similar,full form,frequency,control
AF,"A fast, uneven beat",flutter:2|arrhythmia,,,
"1,2-dichloroethane",,,ethylene dichloride,1200,no
[TRADE],,,,,yes
"""
FROM_EXCEL = (
    "\ufeffsep=;\r\nCardiology, 2nd edition;;;;;\r\n;;;;;\r\n"
    " Control ;TERM;Full_Form;Description;Synonyms;Count;Notes\r\n"
    ';  AF ;;"A fast,\r\nuneven beat";"flutter: 2; arrhythmia";;see 3\r\n;;;;;\r\n'
    "FALSE;1,2-dichloroethane;ethylene dichloride;;;1 200;\r\nTRUE;[TRADE];;;;;\r\n\r\n"
)
RECORDS = [
    {"term": "AF", "definition": "A fast, uneven beat", "similar": {"flutter": 2, "arrhythmia": 1}},
    {"Term": "1,2-dichloroethane", "full_form": "ethylene dichloride", "frequency": 1200},
    {"text": "[TRADE]", "control": True, "definition": None},
]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_terms(tmp_path / name, **options)

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", TABLE),
        ("a.txt", TABLE),
        ("A.CSV", FROM_EXCEL),
        ("a.json", json.dumps(RECORDS)),
        ("a.json", json.dumps({"terms": RECORDS})),
        ("a.jsonl", "\r\n\r\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_a_glossary_is_the_same_in_every_format(read, name, content):
    assert read(name, content) == GLOSSARY


@pytest.mark.parametrize(
    ("name", "start", "line"),
    [
        ("a.txt", "", "{}\n"),
        ("a.txt", "\ufeff\r\n", " {} \r\n\r\n"),
        ("a.txt", "", '"{}"\r\n'),
        ("a.txt", "", "{} \t 12\n"),
        ("a.csv", "", '"{}"\r\n'),
        ("a.csv", "Term\n", "{}\n"),
        ("a.csv", "My list\n\nTERMS\n", '"{}"\n'),
        ("a.csv", "", "{};Its meaning, in brief\n"),
        ("a.csv", "", '"{}",3,"Its meaning"\n'),
        ("a.csv", "ID,Preferred Term\n", 'C01,"{}"\n'),
        (
            "a.csv",
            "Glossary,\nUpdated,May\nTerms,Definitions (in plain English),2024\n",
            '"{}",x,\n',
        ),
        ("a.csv", "Word,Category,Notes\n", '"{}" ,x,y\n'),
        ("a.csv", "", '"{}",a beat; uneven\n'),
        ("a.csv", "sep=|\n", "{}|a beat, uneven\n"),
        ("a.csv", "term,definition\n", '"{}"\n'),
        ("a.tsv", "", '{}\t"a 5" clot, or larger\n'),
        ("a.txt", "Term\n", "\ufeff{}\n"),
        ("a.tsv", "Title\nword\tcount\n", "{}\t3\n"),
        ("a.jsonl", "", '"{}"\n'),
    ],
)
def test_awkward_terms_stay_as_written(read, name, start, line):
    terms = read(name, start + "".join(map(line.format, AWKWARD)))
    assert [term.text for term in terms] == AWKWARD


def test_columns_without_a_header_are_known_by_their_contents(read):
    assert read("a.txt", "版权\t13\n证券\n房产 \t 5\n") == [
        Term("版权", frequency=13),
        Term("证券"),
        Term("房产", frequency=5),
    ]
    assert read("a.csv", "word,a unit of language\nAF,a beat\n")[0].definition.startswith("a unit")


def test_python_values_give_the_same_terms():
    assert clean_terms(RECORDS) == clean_terms(GLOSSARY) == GLOSSARY
    assert clean_terms({"AF": "a beat", "MI": 3, "PE": ["clot"], "TB": {"control": "y"}}) == [
        Term("AF", definition="a beat"),
        Term("MI", frequency=3),
        Term("PE", similar=["clot"]),
        Term("TB", control=True),
    ]
    assert clean_terms({"name": ["title"], "AF": {"flutter": 2}})[1].similar == (("flutter", 2),)
    assert clean_terms({"term": ["a\u00a0 b"], "count": ["NA"]}) == [Term("a b")]
    assert clean_terms({"version": 1, "entries": RECORDS}) == GLOSSARY
    arrays = {"term": "AF", "similar": numpy.array(["a", "b"]), "count": numpy.int64(3)}
    assert clean_terms([arrays]) == [Term("AF", similar=["a", "b"], frequency=3)]
    frame = pandas.DataFrame({"term": ["AF", "MI"], "frequency": [None, 3]})
    assert clean_terms(frame) == [Term("AF"), Term("MI", frequency=3)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "Sjögren".encode("cp1252"), "--encoding"),
        ("a.csv", "apixaban".encode("utf-16-le"), "--encoding"),
        ("a.txt", " \n", "empty"),
        ("a.csv", "term,definition\n", "empty"),
        ("a.xlsx", "PK", "CSV UTF-8"),
        ("a.ods", "PK", "CSV UTF-8"),
        ("a.json", '["a",\n]', "Line 2 isn't JSON"),
        ("a.json", "[7]", "Term 1"),
        ("a.csv", "term,count\nAF,many\n", "Line 2: The frequency 'many'"),
        ("a.csv", "term,control\nAF,maybe\n", "yes or no"),
        ("a.csv", "term,definition\n,a beat\n", "Line 2: There is no term"),
        ("a.csv", "term,definition\nAF,fast, uneven\n", "Line 2 has more cells"),
        ("a.csv", 'term,definition\nAF,"a beat\nMI,a death\n', "Line 2 opens a quote"),
        ("a.csv", "apixaban\nsalt, table\nwarfarin\n", "quote any comma"),
        ("a.csv", "1,apixaban\n2,warfarin\n", "header or a term"),
        ("a.csv", "Category,Drug,Meaning\nblood,apixaban,x\n", "--terms-column"),
        ("a.csv", "term;count\nAF;1.200\n", "1.2 or 1200"),
        ("a.csv", "Glossary\nAF,1\nMI,2\nPE,3\n", "header or a term"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(read, name, content, message):
    with pytest.raises(SideVocabError, match=message):
        read(name, content)


def test_another_encoding_can_be_named(read):
    for encoding in ("utf-16", "gb18030"):
        assert read("a.csv", FROM_EXCEL[1:].encode(encoding), encoding=encoding) == GLOSSARY
    with pytest.raises(SideVocabError, match="no encoding"):
        read("a.txt", "AF", encoding="klingon")


def test_an_endless_list_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(term_lists, "MAX_TERMS", 5)
    with pytest.raises(SideVocabError, match="at most 5 terms"):
        clean_terms(iter(lambda: "again", None))


@given(
    st.lists(
        st.text("=+-@'\",; a07e.心", min_size=1).map(str.split).map(" ".join).filter(bool),
        min_size=1,
    ),
    st.sampled_from(",\t"),
)
def test_a_written_list_holds_no_formula_and_comes_back_unchanged(tmp_path_factory, texts, gap):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    table = as_csv([("term", "count"), *((text, 1) for text in texts)], gap)
    path.write_bytes(table.encode())
    assert not re.search(r'(?m)^"?([=+@-]|\d+\t)', table)
    assert [term.text for term in read_terms(path)] == texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "term,definition\nCAN,a bus\ncan,a tin\nCAN,a country\nCAN,a bus\nCAN,\n"),
        ("a.md", "- **CAN**: a bus\n- **can**: a tin\n- **CAN**: a country\n"),
        ("a.json", '{"CAN": "a bus", "can": "a tin", "CAN": "a country"}'),
        ("a.json", '{"CAN": {"definitions": ["a bus", "a country"]}, "can": "a tin"}'),
    ],
)
def test_the_senses_of_a_term_are_joined_and_case_keeps_terms_apart(read, name, content):
    expected = [Term("CAN", definition="a bus; or a country"), Term("can", definition="a tin")]
    assert read(name, content) == expected


@given(
    st.lists(
        st.tuples(
            *map(st.sampled_from, (["A", "a"], ["", "x", "y"], ["", "p" * 150, "q" * 99, "r"]))
        )
    )
)
def test_no_sense_is_lost(listings):
    terms = clean_terms([Term(text, definition=a, full_form=b) for text, a, b in listings])
    assert clean_terms(terms) == terms
    for text, *senses in listings:
        found = [f"{term.definition} {term.full_form}" for term in terms if term.text == text]
        assert all(sense in meanings for sense in senses for meanings in found)
