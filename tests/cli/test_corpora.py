import csv
import json

import pytest

import interp
from interp.cli import main
from tests.models import SHORT, assert_near


@pytest.fixture
def run(capsys, gpt2, monkeypatch, tmp_path):
    monkeypatch.setattr("interp.cli.options.load_model", lambda *_, **__: gpt2)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.csv").write_text(f"Body;Label\r\n{SHORT};yes\r\n=SUM(A1);no\r\n", encoding="utf-16")

    def run(command):
        with pytest.raises(SystemExit) as ended:
            main(command.split())
        return ended.value.code, *capsys.readouterr()

    return run


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_capture_tells_the_size_makes_a_store_and_has_nothing_to_do_the_second_time(run, gpt2):
    command = "capture --data data.csv --column text=body --site resid_post.1 --at -1 --out acts --csv rows.csv"
    code, out, err = run(command)
    assert code == 0
    assert "2 rows in 1 shard:" in err
    assert "resid_post.1 [768] float32" in out
    assert_near(interp.open("acts")[0]["resid_post.1"], gpt2.capture(SHORT, "resid_post.1", at=-1)["resid_post.1"][0])
    assert table("rows.csv") == [{"text": SHORT, "label": "yes"}, {"text": "'=SUM(A1)", "label": "no"}]
    assert "(1 finished already): 0 bytes to write" in run(command)[2]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("capture --data data.csv --site z.0 --out acts", "--column text=NAME"),
        ("capture --data data.csv --column body --site z.0 --out acts", "NAME=THEIRS"),
        ("capture --data data.csv --column text=body --site z.0 --out .", "holds other files"),
        ("capture --data data.csv --column text=body --site z.0 --out acts --max-tokens 2", "data.csv, line 2"),
        ("capture --data data.csv --site z.0 --out acts --csv data.csv", "different files"),
        ("capture --data absent.csv --site z.0 --out acts", "Cannot read absent.csv"),
        ("trace --prompts data.csv --csv data.csv", "different files"),
        ("trace Hello --column text=body", "no --prompts"),
        ("trace Hello --workers 0", "at least 1"),
    ],
)
def test_a_mistake_exits_with_2_and_leaves_nothing(run, tmp_path, command, message):
    code, out, err = run(command)
    assert (code, out) == (2, "")
    assert message in err
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]


def test_results_are_exported_as_a_table_that_holds_no_formula(run, tmp_path):
    (tmp_path / "sums.txt").write_text("1 + 1 = 2, 2 + 2 = 4, 3 + 3\n")
    assert run("trace --prompts sums.txt --with lens --csv out.csv --json out.json")[0] == 0
    last = json.loads((tmp_path / "out.json").read_text())["results"][0]["lenses"][0]["layers"][-1]
    assert last["top_tokens"][0] == " ="
    row = table("out.csv")[-1]
    assert (row.pop("analyzer"), row["top_token"], float(row["top_prob"])) == ("lens", "' =", last["top_probs"][0])
    assert table(interp.open("out.json").save("again.csv"))[-1] == row
