"""Term files as people bring them: each is read rightly, or refused with the option that helps."""

import datetime
import json

import openpyxl
import pytest

from sidevocab import SideVocabError, Term, read_terms

DRUGS = ["apixaban", "warfarin", "heparin"]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode())
        return read_terms(tmp_path / name, **options)

    return read


def texts(terms):
    return [term.text for term in terms]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("a.txt", "•\t{}\n•\t{}\n•\t{}\n"),
        ("a.txt", "My drugs:\n1. {}\n2) {}\n(3) {}\n"),
        ("a.txt", "1.\t{}\n2.\t{}\n3.\t{}\n"),
        ("a.txt", "1、{}\n2、{}\n3、{}\n"),
        ("a.txt", "# drugs\n{}\n• {}\n\u200b\n{}\nTotal: 3\n"),
        ("a.txt", "{}\u200b\n\u202a{}\u202c\n\u00ad{}\u200d\n"),
        ("a.md", "# Glossary\n\nSome prose.\n\n- {}\n  - [x] `{}`\n+ [{}](b.md)\n\n---\n"),
        ("a.md", "Drugs\n=====\n- **{}**: a drug\n- *{}*\n- **{}** - a drug\n"),
        ("a.md", "# A\n| Term | Notes |\n|:--|--|\n| **{}** | a \\| b |\n| {} | |\n| {} | c |\n"),
        ("a.csv", "- {}\n- {}\n- {}\n"),
        ("a.csv", "term,count\n• {},3\n{},2\n{},1\nTotal,6\n"),
        ("a.csv", "ID,Preferred Term,count\nC1,{},3\nC2,{},2\nC3,{},1\nGrand Total,,6\n"),
        ("a.csv", "```csv\nterm,count\n{},3\n{},2\n{},1\n```\n"),
        ("a.tsv", "{};a drug\n{};a drug\n{};a drug\n"),
        ("a.csv", "# Exported in May\n# By us\n{},3\n{},2\n{},1\n"),
        ("a.csv", "Exported,May\nterm,count\n{},3\nterm,count\n{},2\n{},1\n"),
        ("a.csv", "term|definition\n{}|a, b\n{}|c\n{}|d\n"),
        ("a.csv", "{},a blood thinner\n{},old drug\n{},injection\n"),
        ("a.csv", "Drugs\nTerm\n{}\n{}\n{}\n"),
        ("a.csv", ",{},3\n,{},2\n,{},1\n"),
        ("a.tsv", "{}\t3\n{}\t2\n{}\t1\n合计\t6\n"),
        ("a.tsv", 'term\tdefinition\n{}\t"a drug\n{}\ta drug\n{}\ta vial of 5"\n'),
        ("a.tsv", 'term\tdefinition\n{}\t"a\ndrug"\n{}\t"a\tdrug"\n{}\tx\n'),
        ("a.json", '{{"keywords": ["{}", "{}", "{}"], "version": 2}}'),
        ("a.json", '{{"drugs": ["{}", "{}", "{}"]}}'),
        ("a.json", '{{"title": "x", "glossary": {{"{}": "a", "{}": "b", "{}": "c"}}}}'),
        ("a.json", '{{"term": ["{}", "{}", "{}"], "notes": ["a", "b", "c"]}}'),
        ("added_tokens.json", '{{"{2}": 902, "{0}": 900, "{1}": 901}}'),
        ("vocab.txt", "[PAD]\n[unused1]\n[UNK]\n{}\n##ban\n{}\n{}\n"),
        ("a.vocab", "<unk>\t0\n<0x41>\t0\n▁\t-1\n▁{}\t-2.5\ning\t-3\n▁{}\t-4\n▁{}\t-5\n"),
    ],
)
def test_layout_is_no_part_of_a_term(read, name, layout):
    assert texts(read(name, layout.format(*DRUGS))) == DRUGS


@pytest.mark.parametrize(
    "terms",
    [
        ["1. FC Köln", "#hashtag", "C#", "__init__", "-ase", "*args", "2.5D", "Total"],
        ["vitamin b", "COVID 19", "Boeing 747", "维生素 B12", "心肌梗死"],
        ["👩\u200d⚕️", "👨🏽\u200d💻", "❤️\u200d🔥", "می\u200cخواهم", "क्\u200dष", "അവന്\u200d"],
        ["ភាសា\u200bខ្មែរ", "\uf900", "\u095b", "Star Trek: Voyager"],
    ],
)
def test_what_only_resembles_layout_stays(read, terms):
    assert texts(read("vocab.txt", "\n".join(terms))) == terms


def test_accents_are_composed_and_stray_joiners_dropped(read):
    listed = "Sjo\u0308gren\n\u1112\u1161\u11ab\nAuf\u200clage\nکتاب\u200c\na\u2009b"
    assert texts(read("a.txt", listed)) == ["Sjögren", "한", "Auflage", "کتاب", "a b"]


def test_what_stands_beside_a_term_is_kept_in_its_field(read):
    assert read("a.txt", "区块链 8\n阿司匹林 30 nz\n高雄\n布洛芬 nz\nDeep Mind 2 eng\n") == [
        Term("区块链", frequency=8),
        Term("阿司匹林", frequency=30),
        Term("高雄"),
        Term("布洛芬"),
        Term("Deep Mind", frequency=2),
    ]
    assert read("a.dict", "gpu 8\n") == [Term("gpu", frequency=8)]
    assert read("added_tokens.json", '{"AF": 900}') == [Term("AF")]
    assert read("a.md", "- **AF:** a beat") == [Term("AF", definition="a beat")]
    assert read("a.tsv", "AF\tatrial fibrillation\n")[0].definition == "atrial fibrillation"


@pytest.mark.parametrize(
    ("name", "content", "column", "expected"),
    [
        ("a.csv", "Code,Description\nI48,flutter\n", "description", ["flutter"]),
        ("a.csv", "Chemical,Meaning\nethanol,a solvent\n", "Chemical", ["ethanol"]),
        ("a.csv", "ID,Drug,Definition\n7,heparin,x\n", "Drug", ["heparin"]),
        ("a.csv", "ID,Label\nC1,heparin\n", "Label", ["heparin"]),
        ("a.csv", "Name,Abbreviation\nflutter,AFL\n", "Abbreviation", ["AFL"]),
        ("a.csv", "Drug,Indication\nheparin,surgery\n", "Drug", ["heparin"]),
        ("a.csv", "DRUG;CLASS\nHeparin;Blood\n", "drug", ["Heparin"]),
        ("a.csv", "heparin,blood thinner\nwarfarin,old drug\n", 1, ["heparin", "warfarin"]),
        ("a.csv", "drug,sales\nheparin,12\n", "drug", ["heparin"]),
        ("a.csv", "drug,class\nheparin,blood\n", "drug", ["heparin"]),
        ("a.csv", "药品,类别\n布洛芬,镇痛\n", "药品", ["布洛芬"]),
        ("a.csv", "SKU,Product\nA-1,Red pen\nA-2,Ink\n", "Product", ["Red pen", "Ink"]),
        ("a.csv", "I48,flutter\nI50.1,edema\nR52,pain\n", 2, ["flutter", "edema", "pain"]),
        ("a.txt", "1.1 flutter\n1.2 pain\n", 1, ["1.1 flutter", "1.2 pain"]),
        ("a.txt", "i. flutter\nii. pain\n", 1, ["i. flutter", "ii. pain"]),
        ("a.txt", "flutter,\nedema,\npain\n", 1, ["flutter,", "edema,", "pain"]),
        ("a.txt", "flutter, edema, pain\n", 1, ["flutter, edema, pain"]),
        ("a.txt", '["flutter", "pain"]', 1, ['["flutter", "pain"]']),
        ("a.txt", "[\n1\n]", 1, ["[", "1", "]"]),
        ("a.csv", "1,heparin\n2,warfarin\n", 2, ["heparin", "warfarin"]),
        ("a.tsv", "gloss\tbrief note\nlemma\ta form\n", "1", ["gloss", "lemma"]),
        ("a.tsv", "token\tsmallest unit\nlemma\ta form\n", 1, ["token", "lemma"]),
        ("a.txt", "AF: a beat\nMI: a death\n", 1, ["AF: a beat", "MI: a death"]),
        ("a.txt", "波音 747\n客机\n机场\n", 1, ["波音 747", "客机", "机场"]),
        ("a.json", '{"drugs": ["heparin"], "signs": ["pain"]}', "signs", ["pain"]),
        ("a.jsonl", '{"id": 1, "label": "heparin"}', "label", ["heparin"]),
    ],
)
def test_an_ambiguous_file_is_refused_until_the_column_is_picked(
    read, name, content, column, expected
):
    with pytest.raises(SideVocabError, match="--terms-column"):
        read(name, content)
    assert texts(read(name, content, column=column)) == expected


@pytest.mark.parametrize("column", ["absent", 0, 3])
@pytest.mark.parametrize("content", ["term,count\nAF,1\n", "AF,1\n"])
def test_a_column_that_is_not_there_is_refused(read, content, column):
    with pytest.raises(SideVocabError, match="There is no column"):
        read("a.csv", content, column=column)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'term,definition\nAF,x\nMI,"\nPE,"\n', "Line 3 opens a quote"),
        ("a.csv", ",".join(f"drug{number}" for number in range(5000)), "a line of its own"),
        ("a.json", json.dumps({"0": "heparin", "1": "warfarin"}), "terms or not"),
        ("vocab.json", json.dumps({"Ġthe": 0, "ing": 1}), "terms or not"),
        ("a.json", json.dumps({"terms": ["AF"], "acronyms": ["MI"]}), "terms or not"),
        ("a.tsv", 'term\tdefinition\nAF\tx\nMI\t"\nPE\t"\n', "Line 3: It has a ditto mark"),
        ("a.csv", "term,definition\nAF,x\n1,2-dichloroethane\n", "Line 3: .* Quote the term"),
        ("a.csv", "TP53\n2020-09-02 00:00:00\n", "Line 2: Excel made a date"),
        ("a.csv", "1,a drug\n2,a sign\n", "row numbers"),
    ],
    ids=[
        "quotes",
        "one line",
        "numbered",
        "pieces",
        "two lists",
        "dittos",
        "comma",
        "date",
        "codes",
    ],
)
def test_what_has_no_right_reading_is_refused(read, name, content, message):
    with pytest.raises(SideVocabError, match=message):
        read(name, content)


def test_the_column_and_what_was_skipped_are_logged(read, caplog):
    read("a.csv", "My list\nID,Term,Count\n1,AF,2\nTotal,,2\n")
    for part in ("'My list'", "the columns 'ID'", "the rows 'Total"):
        assert part in caplog.text


def test_a_workbook_is_read_as_its_csv_would_be(tmp_path, caplog):
    workbook, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in (["Title"], [], [None, "Term", "Count"], [None, "007", 3], [None, 747, None]):
        workbook.active.append(row)
    sheet = workbook.active
    workbook.create_sheet("About", 0).append(["Exported in May"])
    workbook.save(path)
    assert read_terms(path) == [Term("007", frequency=3), Term("747")]
    assert "skipped the sheets 'About'" in caplog.text

    with pytest.raises(SideVocabError, match="Any of the sheets"):
        read_terms(path, column=2)

    sheet.append([None, datetime.datetime(2020, 9, 2)])
    workbook.save(path)
    with pytest.raises(SideVocabError, match="Line 6: Excel made a date"):
        read_terms(path)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("term,brand\napixaban,Eliquis\n", ["Eliquis"]),
        ("My drugs\nPreferred Term,Brand\napixaban,Eliquis\n", ["Eliquis"]),
        ("ID,术语\n7,布洛芬\n", ["布洛芬"]),
        ("ID,Drug\n7,heparin\n", ["heparin"]),
        ("code,代码\nword,词\n", ["代码", "词"]),
    ],
)
def test_a_column_that_is_picked_by_number_leaves_out_a_sure_header(read, content, expected):
    assert texts(read("a.csv", content, column=2)) == expected


def test_a_name_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~drugs.txt").write_text("heparin")
    assert texts(read_terms("~drugs.txt")) == ["heparin"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "E. coli\nS. aureus\n1.5 T scanner\n", ["E. coli", "S. aureus", "1.5 T scanner"]),
        ("a.txt", "[TRADE]\n{name}\n", ["[TRADE]", "{name}"]),
        ("a.csv", "TP53,9\nCD4,7\nIL6,2\n", ["TP53", "CD4", "IL6"]),
        ("a.txt", "<|im_start|>\n<|im_end|>\np->next\n", ["<|im_start|>", "<|im_end|>", "p->next"]),
        ("a.csv", "weight\nheight\n", ["weight", "height"]),
        ("a.csv", "Excel\nWord\nAccess\n", ["Excel", "Word", "Access"]),
        ("a.json", '{"vocabulary": {"definition": "words"}, "AF": "x"}', ["vocabulary", "AF"]),
        ("a.txt", "Anemia, Iron, Mild\nGout\n", ["Anemia, Iron, Mild", "Gout"]),
    ],
)
def test_terms_that_only_resemble_notation_are_read(read, name, content, expected):
    assert texts(read(name, content)) == expected


@pytest.mark.parametrize("name", ["a.tex", "a.yaml", "a.rst", "a.obo", "a.ini", "a.xls"])
def test_an_unknown_suffix_is_refused_with_the_layout_to_use(read, name):
    with pytest.raises(SideVocabError, match="term,definition"):
        read(name, "apixaban\n")


@pytest.mark.parametrize(
    "lines",
    [
        ["+ strand", "- strand", "RNA"],
        ["+ strand", "- strand"],
        ["RNA", "DNA", "- strand"],
        ["- heparin", "- warfarin", "apixaban", "- aspirin"],
        ["heparin;12", "warfarin;7"],
        ["sofa => couch", "lorry => truck"],
        [r"\acro{AF}{atrial fibrillation}", r"\acro{MI}{myocardial infarction}"],
    ],
)
def test_lines_that_may_be_more_than_terms_are_refused_or_taken_whole(read, lines):
    with pytest.raises(SideVocabError, match="--terms-column 1"):
        read("a.txt", "\n".join(lines))
    assert texts(read("a.txt", "\n".join(lines), column=1)) == lines


@pytest.mark.parametrize("at", range(4))
def test_a_line_like_a_header_drops_no_term(read, at):
    lines = [*DRUGS[:at], "name, description", *DRUGS[at:]]
    assert texts(read("a.txt", "\n".join(lines))) == lines
    assert texts(read("a.csv", "\n".join(["term", *lines]))) == lines
    if at:
        with pytest.raises(SideVocabError, match="header or a term"):
            read("a.csv", "\n".join(lines))


@pytest.mark.parametrize(
    "header", ["drug,use", "drug,daily dose", "INN,what it is for", "Drug", "药品,用途"]
)
def test_an_unknown_header_is_never_a_term(read, header):
    rows = [
        f"{drug},clots of kind {at}" if "," in header else drug for at, drug in enumerate(DRUGS)
    ]
    with pytest.raises(SideVocabError, match="header or a term"):
        read("a.csv", "\n".join([header, *rows]))


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (",", ["1.200", "7"], None),
        ("\t", ["1.200", "7"], None),
        (";", ["1,200", "7"], None),
        (",", ['"1,200"', "7"], [1200, 7]),
        (",", ["1.200", "0.5"], [1.2, 0.5]),
        (";", ["1.200", "2.000.000"], [1200, 2_000_000]),
        (";", ["1,200", "0,5"], [1.2, 0.5]),
    ],
)
def test_a_separator_is_read_only_if_its_column_shows_what_it_is(read, delimiter, cells, expected):
    rows = zip(["term", "AF", "MI"], ["count", *cells], strict=True)
    content = "\n".join(map(delimiter.join, rows))
    if expected:
        assert [term.frequency for term in read("a.csv", content)] == expected
    else:
        with pytest.raises(SideVocabError, match=r"Line 2: .* 1\.2 or 1200"):
            read("a.csv", content)


def test_every_sheet_with_the_column_is_read(tmp_path):
    workbook = openpyxl.Workbook()
    for drug in DRUGS:
        sheet = workbook.create_sheet(drug)
        sheet.append(["Term", "Weight"])
        sheet.append([drug, 1.125])
    workbook.save(tmp_path / "a.xlsx")
    assert read_terms(tmp_path / "a.xlsx") == [Term(drug, frequency=1.125) for drug in DRUGS]


@pytest.mark.parametrize("written", ["{}", "{}.0", '"{}"'])
def test_the_numbers_of_added_tokens_are_ids_however_they_are_written(read, written):
    content = f'{{"<b>": {written.format(1000)}, "<a>": {written.format(900)}}}'
    assert read("added_tokens.json", content) == [
        Term(tag, anywhere=True) for tag in ("<a>", "<b>")
    ]


@pytest.mark.parametrize("token_id", ["null", '"n/a"', "900.5", "-1"])
def test_an_added_token_without_an_id_is_refused(read, token_id):
    with pytest.raises(SideVocabError, match="The id of '<b>'"):
        read("added_tokens.json", f'{{"<a>": 900, "<b>": {token_id}}}')


@pytest.mark.parametrize(
    "content",
    [
        ",12\n,7\n",
        ",A blood thinner\n,An old drug\n",
        "count\n12\n7\n",
        "Definition\nA blood thinner\nAn old drug\n",
        "definition,count\nA blood thinner,12\n",
    ],
)
def test_a_table_without_its_terms_is_refused(read, content):
    with pytest.raises(SideVocabError, match="--terms-column"):
        read("a.csv", content)


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.md", ["- **AF**: a beat", "- **MI**: a death"]),
        ("a.md", ["## AF", "a beat", "## MI", "a death"]),
        ("a.csv", ["term,definition", "AF,a beat", "MI,a death"]),
    ],
)
def test_a_terminals_colour_codes_are_dropped(read, name, lines):
    terms = read(name, "".join(f"\x1b[1;32m{line}\x1b[0m\n" for line in lines))
    assert terms == [Term("AF", definition="a beat"), Term("MI", definition="a death")]


def test_a_meaning_keeps_no_control_character(read):
    meaning = r"\u001b[2Ja \u001b[1;31mfast\u001b[0m\u0000beat\u0007\u009b \ud83d"
    content = f'[{{"term": "AF", "definition": "{meaning}", "full form": "{meaning}"}}]'
    expected = Term("AF", definition="a fast beat", full_form="a fast beat")
    assert read("a.json", content) == [expected]
