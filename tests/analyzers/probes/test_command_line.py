import json

import pandas as pd
import pytest

import interp
from interp.cli import main
from tests.analyzers.probes.cases import chat_model, planted


def run(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code


def test_a_probe_is_fitted_from_a_csv_file_and_traced_by_its_folder(tmp_path, capsys):
    model, data, out = tmp_path / "model", tmp_path / "rows.csv", tmp_path / "probe"
    chat_model().module.save_pretrained(model)
    chat_model().tokenizer.save_pretrained(model)
    pd.DataFrame(planted()).replace({"label": {0: "other", 1: "cat"}}).to_csv(data, index=False)
    fitting = ["fit", "probe", "-m", model, "--data", data, "--out", out, "--set", "kind=linear", "--set", "layers=0,1"]
    assert run(*fitting) == 2
    assert "positive=NAME" in capsys.readouterr().err
    assert not run(*fitting, "--set", "positive=cat")
    assert "TF-IDF of the text" in capsys.readouterr().out
    assert not run("trace", "ba de cat", "-m", model, "--with", out, "--json", "-")
    (result,) = json.loads(capsys.readouterr().out)["results"]
    expected = interp.fit(chat_model(), planted(), "probe", kind="linear", layers=(0, 1))
    assert result["trajectories"][0] == pytest.approx(
        interp.trace(chat_model(), "ba de cat", expected)["trajectories"][0]
    )
