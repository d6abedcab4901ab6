"""Encodings, quotes, headers, and non-data rows."""

import bz2
import io

import pandas as pd
import pytest

from svmflow.errors import InputError
from svmflow.io import delimited


def make_table(words, separator=",", header=("word", "x", "y"), classes=("no", "yes")):
    rows = [(words[row % len(words)], f"{row * 0.37:.2f}", classes[row % 2]) for row in range(30)]
    return "".join(separator.join(row) + "\n" for row in [header, *rows])


def get_spellings(dataset):
    return set(dataset.features.categories[0].display_names)


@pytest.mark.parametrize(
    ("encoding", "name", "word"),
    [
        *[
            ("utf-8", "UTF-8", word)
            for word in ("≤50K", "€12", "é", "北京", "\x1b[31m", "a\x01", "z")
        ],
        *[
            ("cp1252", "Windows-1252", word)
            for word in ("£", "€", "12 €", "20 °C", "½", "Größe", "ação", "Zürich")
        ],
        ("utf-8-sig", "UTF-8", "é"),
        ("utf-16", "UTF-16", "é"),
    ],
)
@pytest.mark.parametrize("one_row_in", [3, 30])
def test_encoding_is_detected_and_reported(load, encoding, name, word, one_row_in):
    dataset = load(make_table(["ab"] * (one_row_in - 1) + [word]).encode(encoding))
    assert get_spellings(dataset) == {"ab", word}
    assert f"Read the text as {name}." in dataset.notes


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_encoding_is_detected_from_last_line(load, encoding):
    rows = "ab,1,no\ncd,1,yes\nab,2,yes\n" * 20_000
    assert "£" in get_spellings(load(f"word,x,y\n{rows}£,1,no\n".encode(encoding)))


def test_cp1251_features_and_classes_are_decoded(load):
    content = make_table(["Москва", "Казань", "Пермь"], ";", classes=("нет", "да")).encode("cp1251")
    dataset = load(content)
    assert get_spellings(dataset) == {"Москва", "Казань", "Пермь"}
    assert set(dataset.classes) == {"нет", "да"}


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        (["北京", "上海", "广州"], "gbk"),
        (["高", "中", "低"], "gbk"),
        (["A型", "B型", "O型"], "gbk"),
        (["東京", "大阪", "京都", "横浜"], "cp932"),
        (["서울", "부산", "대구"], "cp949"),
        (["Gdańsk", "Łódź", "Opole"], "cp1250"),
        (["İstanbul", "Şişli", "Bursa"], "cp1254"),
        (["AÇÃO", "NAÇÕES", "A"], "cp1252"),
        (["Тула", "Омск", "Сочи"], "cp1251"),
    ],
)
def test_regional_encoding_is_detected(load, words, encoding):
    assert get_spellings(load(make_table(words).encode(encoding))) == {*words}


def test_non_ascii_header_above_numbers_is_decoded(load):
    content = make_table(["12", "3450", "678"], ";", ("Température", "Humidité", "y")).encode(
        "cp1252"
    )
    assert [column.name for column in load(content).features.columns] == ["Température", "Humidité"]


def test_repeated_currency_sign_is_decoded(load):
    content = make_table([f"£{number}.50" for number in range(30)]).encode("cp1252")
    assert load(content).features.columns[0].symbol == "£"


@pytest.mark.parametrize("word", ["créé", "Genève"])
def test_training_resolves_ambiguous_encoding(load, parse_as_trained, word):
    """One such word is valid in several code pages."""
    content = make_table(["ab", word], header=(word, "x", "y"))
    features = load(content).features
    actual = parse_as_trained(features, content.encode("cp1252"))
    assert actual.categories[0].keys == features.categories[0].keys


def test_missing_column_error_names_encoding(load):
    with pytest.raises(InputError, match=r"(?s)read as Windows-1250.*--encoding"):
        load(make_table(["a", "b"], header=("k", "x", "płeć")).encode("cp1250"), "wiek")


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ("utf-8", "line 3: this is not text in the encoding utf-8"),
        ("utf-16", "utf-16"),
        ("latin-99", 'no text encoding "latin-99"'),
        ("base64", 'no text encoding "base64"'),
    ],
)
def test_wrong_encoding_is_rejected(load, encoding, message):
    with pytest.raises(InputError, match=message):
        load(make_table(["a", "é"]).encode("cp1252"), encoding=encoding)


@pytest.mark.parametrize("block_bytes", [2**23, 40])
@pytest.mark.parametrize(
    ("content", "line"),
    [
        (make_table(["ok"] * 5 + ['"big one'] + ["ok"] * 14 + ['pipe 12"'] + ["ok"] * 9, "\t"), 7),
        (make_table(["ok", '"big', '"small'] + ["ok"] * 27), 3),
        (make_table(["Paris", '"', '"']), 3),
        ("x,town,y\n" + '1,Paris,no\n2,",yes\n3,",no\n' * 9, 3),
        ("x,y,town\n" + '1,no,Paris\n2,yes,"\n3,no,"\n' * 9, 3),
        ("kind,y\n" + "a,no\nb,yes\n" * 9 + '"a,no\nb,yes\nb",no\n', 20),
        ("x,a,b,y\n" + "1,u,v,no\n2,u,w,yes\n" * 9 + '3,u,"v,no\n4,u",w,yes\n', 20),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_quotes_that_merge_rows_are_rejected(load, monkeypatch, content, line, block_bytes):
    monkeypatch.setattr(delimited, "_CHUNK_BYTES", block_bytes)
    with pytest.raises(InputError, match=f"line {line}: "):
        load(content)


@pytest.mark.parametrize("columns", [["y", "text"], ["text", "y"], ["x", "y", "text"]])
@pytest.mark.parametrize("quoting", [0, 1])
def test_multiline_value_is_accepted(load, columns, quoting):
    texts = ["Dear Ann,\nwell, thanks", "a, b, c\n\nd, e, f\n", "\n12 Main St, Leeds"] * 10
    frame = pd.DataFrame({"x": [1.5, 2, 7] * 10, "y": ["no", "yes"] * 15, "text": texts})
    assert len(load(frame[columns].to_csv(index=False, quoting=quoting)).targets) == 30


@pytest.mark.parametrize(
    ("header", "names"), [(("p7", "p7"), ["p7", "p7.1"]), (("b", "B"), ["b", "B"])]
)
def test_duplicate_names_are_separate_features(load, parse_as_trained, header, names):
    content = make_table(["3", "4", "5"], header=(*header, "y"))
    features = load(content).features
    assert [column.name for column in features.columns] == names
    for later in content, pd.read_csv(io.StringIO(content))[names[::-1]]:
        assert (parse_as_trained(features, later).values == features.values).all()
    with pytest.raises(InputError, match=f'no column "{names[1]}"'):
        parse_as_trained(features, f"{names[0]}\n3")
    assert [column.name for column in load(content, drop=names[1:]).features.columns] == names[:1]


def test_duplicate_name_at_prediction_is_rejected(load, parse_as_trained):
    with pytest.raises(InputError, match='"x" is repeated'):
        parse_as_trained(load(make_table(["a"])).features, "x,x\n1,2")


def test_extra_header_rows_are_reported(load):
    header, rows = make_table(["1", "2", "3"]).split("\n", 1)
    ids = ",".join(f'"{{""ImportId"":""QID{number}""}}"' for number in range(3))
    with pytest.raises(InputError, match=r"line 2 .* extra header row, as far as line 3"):
        load(f"{header}\nHow often?,Your score,Renew?\n{ids}\n{rows}")


@pytest.mark.parametrize(
    ("closing", "skipped"),
    [
        ("Total,160.95,", 1),
        ("Grand total:,160.95,15\nAverage,5.37,", 2),
        ("Total,3.5,yes", 0),
        ("Average,1.5,", 0),
    ],
)
def test_closing_totals_are_skipped_by_line(load, closing, skipped):
    notes = load(make_table(["a", "b", "c"]) + closing).notes
    actual = [note for note in notes if "totals" in note]
    assert actual == [f"Skipped {skipped} row(s) of totals, first on line 32."][:skipped]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (make_table(["A11", "A12"], " "), "split by spaces"),
        (make_table(["A11", "A12"], "   ", header=("A13", "1", "no")), "split by spaces"),
        ('[{"x": 1, "y": 0}]\n', "JSON"),
        (bz2.compress(make_table(["a"]).encode()), "bzip2"),
    ],
    ids=lambda value: value[:15] if isinstance(value, str) else "bytes",
)
def test_unsupported_format_is_named(load, content, name):
    with pytest.raises(InputError, match=f"{name}.*does not read"):
        load(content)
