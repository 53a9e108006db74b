import datetime
import gzip
import json
import random
import tracemalloc

import openpyxl
import pandas as pd
import pytest

import interp
from interp.inputs import USUAL_NAMES, json_files, limits, read_label, read_records

COLUMNS = {"text": USUAL_NAMES["text"], "label": ()}
TEXTS = ['  Zoë said, "hi"; twice\t', "NA", "null", "007", "two\nlines", "=1+1", "a\u2028b 🙂"]
RECORDS = [{"text": text, "label": i % 2, "note": f"n{i}"} for i, text in enumerate(TEXTS)]
FRAME = pd.DataFrame(RECORDS)
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def read(source, wanted=COLUMNS, **options):
    return list(read_records(source, wanted, **options))


def assert_same(rows):
    assert [
        {"text": row.values["text"], "label": read_label(row.values["label"], row.where), **row.others} for row in rows
    ] == RECORDS


def workbook(path, *sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def save_workbook(path):
    rows = [[record["text"], bool(record["label"]), record["note"]] for record in RECORDS]
    book = workbook(path, [["Notes"]], [["My data"], [], [" Text", "LABEL", "note"], *rows[:2], [], *rows[2:]])
    sheet = book.worksheets[1]
    sheet["A8"].value, sheet["A8"].number_format = 7, "000"
    sheet["A10"].data_type = "s"
    book.save(path)


WRITERS = {
    "a.csv": lambda path: FRAME.to_csv(path, index=False),
    "b.csv": lambda path: FRAME.to_csv(path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
    "c.csv": lambda path: FRAME.assign(label=FRAME.label.map({0: "no", 1: " TRUE"})).to_csv(path, index=False),
    "a.csv.gz": lambda path: FRAME.to_csv(path, index=False),
    "a.tsv": lambda path: FRAME.to_csv(path, sep="\t", index=False),
    "excel.txt": lambda path: FRAME.to_csv(path, sep="\t", index=False, encoding="utf-16", lineterminator="\r\n"),
    "a.jsonl": lambda path: path.write_bytes(JSONL.encode()),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(JSONL.encode("utf-16"))),
    "a.json": lambda path: path.write_text(json.dumps(RECORDS, indent=1)),
    "pandas.json": lambda path: FRAME.to_json(path),
    "columns.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "data": RECORDS})),
    "a.parquet": lambda path: FRAME.to_parquet(path),
    "a.xlsx": save_workbook,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows_wherever_the_reading_pauses(tmp_path, name, monkeypatch):
    WRITERS[name](tmp_path / name)
    assert_same(read(tmp_path / name))
    for size in range(40, 60):
        monkeypatch.setattr(json_files, "_PIECE", size)
        assert_same(read(tmp_path / name))


def test_a_single_row_that_holds_lists_is_not_taken_for_a_table(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    for text in ([4, 5], turns):
        (tmp_path / "a.json").write_text(json.dumps({"text": text}))
        assert [row.values for row in read(tmp_path / "a.json")] == [{"text": text}]
    (tmp_path / "a.json").write_text(json.dumps({"dialogue": turns}))
    with pytest.raises(interp.InterpError, match="no column 'text'"):
        read(tmp_path / "a.json")


def test_tables_in_memory_give_the_same_rows():
    import datasets
    import pyarrow

    dataset = datasets.Dataset.from_list(RECORDS)
    sources = [RECORDS, iter(RECORDS), FRAME, FRAME.to_dict("list"), pyarrow.Table.from_pylist(RECORDS), dataset]
    for source in sources:
        assert_same(read(source))
    assert [row.values for row in read(TEXTS)] == [{"text": text} for text in TEXTS]
    with pytest.raises(interp.InterpError, match=r"data\['train'\]"):
        read(datasets.DatasetDict(train=dataset))


def test_random_text_survives_csv_and_json(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "_PIECE", 64)
    draw = random.Random(0)
    texts = ["x" + "".join(draw.choices('ab ,;"\\\n\t{}[]é🙂\x0b\x85', k=draw.randrange(90))) for _ in range(200)]
    frame = pd.DataFrame({"text": texts})
    frame.to_csv(tmp_path / "a.csv", index=False, lineterminator="\r\n")
    frame.to_json(tmp_path / "a.json", orient="records")
    for name in ("a.csv", "a.json"):
        assert [row.values["text"] for row in read(tmp_path / name)] == texts


def test_plain_text_has_a_row_for_each_line_that_is_not_blank(tmp_path):
    (tmp_path / "a.txt").write_bytes(b' One, "two" \r\n \r\n\r\ntext, or not\r\n')
    rows = read(tmp_path / "a.txt")
    assert [(row.values["text"], row.where[-6:]) for row in rows] == [
        (' One, "two" ', "line 1"),
        ("text, or not", "line 4"),
    ]


@pytest.mark.parametrize("text", ["Zoë", "Grüße aus Köln", "She said “it\u2019s fine”, and paid €5 for the café"])
def test_windows_1252_is_noticed_far_down_a_file(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(b"plain\n" * 300_000 + text.encode("cp1252"))
    with pytest.warns(interp.InterpWarning, match="read as Windows-1252"):
        assert read(tmp_path / "a.txt")[-1].values == {"text": text}


@pytest.mark.parametrize("english", [0, 500])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Столица Франции", "cp1251"),
        ("Рим is Москва", "cp1251"),
        ("שלום", "cp1255"),
        ("Αθήνα", "cp1253"),
        ("Zażółć gęślą jaźń", "cp1250"),
        ("東京は日本の首都", "cp932"),
        ("法国的首都是", "gbk"),
    ],
)
def test_other_code_pages_are_refused_even_in_one_row_of_many(tmp_path, text, encoding, english):
    plain = "the cat sat on the mat\n" * english
    (tmp_path / "a.csv").write_bytes(f"text\n{plain}{text}\n{plain}".encode(encoding))
    with pytest.raises(interp.InterpError, match="Save it as UTF-8"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_long_file_is_sampled_between_characters(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes(("東京は日本の首都🙂です\n" * 9000).encode(encoding))
    assert {row.values["text"] for row in read(tmp_path / "a.txt")} == {"東京は日本の首都🙂です"}


@pytest.mark.parametrize(
    "content",
    [
        "utterance,act\nHow are you?,question\nIt rains.,statement\n",
        ",utterance,act\n0,How are you?,question\n1,It rains.,statement\n",
        "utterance;act\r\r\nHow are you?;question\r\r\nIt rains.;statement\r\r\n",
        "word\nbook\ntext\npage\n",
    ],
)
def test_a_row_that_holds_a_columns_name_is_no_header(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    workbook(tmp_path / "a.xlsx", [line.replace(";", ",").split(",") for line in content.splitlines()])
    for name in ("a.csv", "a.xlsx"):
        with pytest.raises(interp.InterpError, match=r"no column 'text'.*--column text=NAME"):
            read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "text\nbook\ntext\npage\n", ["book", "text", "page"]),
        ("a.csv", "text,note\nquestion,label\n", ["question"]),
        ("a.csv", "My words\ntext\nbook\n", ["book"]),
        ("a.csv", "Words\n\ntext\nbook\n", ["book"]),
        ("a.csv", "Prompt,\ntext,label\nbook,1\n", ["book"]),
        ("a.csv", "Words, March\ntext,label\nbook,1\n", ["book"]),
        ("a.csv", "text,label\nbook,1\n\ufeffText,Label\npage,0\n", ["book", "page"]),
        ("a.csv", "text,label\nbook,1\npage,1\nTotal,1\n", ["book", "page", "Total"]),
        ("a.tsv", "text\nWell, yes\n", ["Well, yes"]),
        ("a.txt", '{"a": 1} is JSON\n[2]\n', ['{"a": 1} is JSON', "[2]"]),
        ("a.txt", "PAR1 is a gene\n", ["PAR1 is a gene"]),
        ("a.json", '{"text":\n"a"}\n{"text": "b"}{"text": "c"}', ["a", "b", "c"]),
        ("a.json", '{"prompt": "Be brief", "data": [{"text": "a"}, {"text": "b"}]}', ["a", "b"]),
    ],
)
def test_no_row_is_lost_or_invented(tmp_path, name, content, texts):
    (tmp_path / name).write_bytes(content.encode())
    assert [row.values["text"] for row in read(tmp_path / name)] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[{"text":"a"} {"text":"b"},,,]', "not valid JSON"),
        ("a.json", '[{"text":"a"},]', "not valid JSON"),
        ("a.json", '[,{"text":"a"}]', "not valid JSON"),
        ("a.jsonl", '{"text":"a"},\n{"text":"b"}', "line 2: not valid JSON"),
        ("a.json", "[]", "has no rows"),
        ("a.json", '[{"text":"a"}', "cut short"),
        ("a.jsonl", '{"text":"Zoë"}', "Save it as UTF-8"),
        ("a.json", '{"text": ["a", "b"], "label": 1}', "'label' has no value for each row"),
        ("a.csv", "text,label\nbook,1\npage,1\nTotal,2\n\n", "line 4 is a row of totals"),
        ("a.csv", "text\na\0", "line 2 holds a NUL"),
        ("a.csv.gz", "text\na", "not a gzip file"),
    ],
)
def test_a_file_that_is_not_what_it_seems_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content.encode("cp1252"))
    with pytest.raises(interp.InterpError, match=message):
        read(tmp_path / name)


def test_a_column_is_mapped_by_name_and_the_one_that_it_displaces_is_kept():
    (row,) = read([{"text": "old", "My Sentence": "new", "y": 1}], columns={"text": "my sentence", "label": "y"})
    assert (row.values, row.others) == ({"text": "new", "label": 1}, {"text_2": "old"})


@pytest.mark.parametrize(
    ("record", "rename", "message"),
    [
        ({"body": "a"}, None, "no column 'text'. It has: 'body'.*--column text=NAME"),
        ({"prompt": "a", "question": "b"}, None, "both 'prompt' and 'question'"),
        ({"text": "a"}, {"label": "y"}, "no column 'y'"),
        ({"body": "a"}, {"body": "text"}, "other way round, it is text=body"),
    ],
)
def test_unclear_columns_are_refused(record, rename, message):
    for source in ([record], pd.DataFrame([record])):
        with pytest.raises(interp.InterpError, match=message):
            read(source, columns=rename)


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ([[["text"], ["fine"], [datetime.date(2024, 1, 2)]]], "row 3: 'text' was turned into a date"),
        ([[["text"], ["=A1"]]], "row 2: 'text' is a formula"),
        ([[["text", "label"], ["a", "#N/A"]]], "row 2: 'label' is the spreadsheet error"),
        ([[["text"], ["a"]], [["text"], ["b"]]], "both have a column 'text'"),
        ([[["body"], ["a"]]], "no column 'text'"),
    ],
)
def test_what_a_spreadsheet_has_made_unclear_is_refused(tmp_path, sheets, message):
    workbook(tmp_path / "a.xlsx", *sheets)
    with pytest.raises(interp.InterpError, match=f"a.xlsx.*{message}"):
        read(tmp_path / "a.xlsx")


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet", "a.xlsx", "a.json"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(interp.InterpError, match=f"{name}.*(cut short|can be read)"):
        read(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "' + "a" * 900_000, "line 1: one row is longer"),
        ("a.txt", "ok\n" + "a" * 900_000, "line 2: one row is longer"),
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 70 + "]" * 70 + "}", "line 1: lists and objects are nested"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "line 1: lists and objects are nested"),
        ("a.csv", "text" + "," * 30_000 + "\n", "line 1: 30,001 columns"),
        ("a.csv", "text\n" + "a," * 30_000, "line 2: 30,001 columns"),
        ("a.csv", "text\n" + '"a\nb",' * 100_000, "line 2: one row is longer"),
    ],
    ids=range(7),
)
def test_limits_are_named(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 200_000)
    (tmp_path / name).write_text(content)
    with pytest.raises(interp.InterpError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "head", "row", "tail"), [("a.csv", "text\n", "{}\n", ""), ("a.json", "[", '{{"text": "{}"}},', '"a"]')]
)
def test_a_file_is_never_held_whole(tmp_path, name, head, row, tail):
    (tmp_path / name).write_text(head + row.format("a" * 5000) * 8000 + tail)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_records(tmp_path / name, COLUMNS)) == 8000 + bool(tail)
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / name).stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_labels_are_read_however_they_are_spelt():
    for spellings, label in [
        (["TRUE", "yes ", "1", "1.0", "1,0", 1.0, True, pd.Series([True]).iloc[0]], 1),
        (["False", "NO", "0", 0, False], 0),
        (["-1", -1.0], -1),
    ]:
        assert {(type(found := read_label(value, "")), found) for value in spellings} == {(int, label)}
    assert [read_label(value, "") for value in (" cat", "NA", "007")] == ["cat", "NA", "007"]
    for value in (None, " ", 0.5, "0.5", float("nan"), float("inf"), [1], "#N/A"):
        with pytest.raises(interp.InterpError, match=r"^here: .*label"):
            read_label(value, "here")


PICTURES = {"image": USUAL_NAMES["image"], "label": ()}


@pytest.fixture
def folder(tmp_path):
    for name in ("dog/2.PNG", "cat/1.jpg", "cat/._1.jpg", "__MACOSX/1.jpg", "README.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def test_a_folder_is_labelled_by_its_subfolders(folder):
    assert [row.values for row in read(folder, PICTURES)] == [
        {"image": str(folder / "cat/1.jpg"), "label": "cat"},
        {"image": str(folder / "dog/2.PNG"), "label": "dog"},
    ]
    with pytest.raises(interp.InterpError, match="no audio files"):
        read(folder, {"audio": ()})
    with pytest.raises(interp.InterpError, match="is a folder"):
        read(folder)


def test_pictures_in_a_format_that_is_not_read_are_not_left_out(folder):
    (folder / "cat/3.HEIC").touch()
    with pytest.raises(interp.InterpError, match=r"such as cat/3.HEIC.*Convert them"):
        read(folder, PICTURES)


def test_a_folders_metadata_says_which_files_and_what_they_are(folder):
    (folder / "metadata.csv").write_text("file_name,age\ndog\\2.PNG,3\ncat/1.jpg,4\n")
    assert [(row.values["label"], row.others) for row in read(folder, PICTURES)] == [
        ("dog", {"age": "3"}),
        ("cat", {"age": "4"}),
    ]
    (folder / "metadata.csv").write_text("file_name,label\ndog/2.PNG,wolf\n")
    with pytest.warns(interp.InterpWarning, match="1 file that metadata.csv does not list, such as .*1.jpg"):
        assert [row.values["label"] for row in read(folder, PICTURES)] == ["wolf"]
    (folder / "metadata.csv").write_text("file_name\ndog/3.PNG\n")
    with pytest.raises(interp.InterpError, match="line 2: there is no file"):
        read(folder, PICTURES)
