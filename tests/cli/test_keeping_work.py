"""Commands check their outputs first, write each result when it is done, and resume."""

import errno
import json
import os
import shutil
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch

import interp
from interp.analyzers.base import registry
from interp.analyzers.conformance import sample_data, sample_model
from interp.cli import main
from interp.store import files

SAVED = Path(__file__).parents[1] / "saved/format-1"
PROBE = "fit probe --data rows.jsonl --set widths=[4] --set permutations=1"
pytestmark = pytest.mark.filterwarnings("ignore::interp.errors.InterpWarning")


@dataclass(frozen=True)
class Lengths:
    """A plug-in that takes `spread`, and knows nothing of resuming."""

    table: Any = None
    scale: int = 1
    name: ClassVar[str] = "lengths"
    seen: ClassVar[list] = []
    at_last_prompt: ClassVar[list] = []

    def run(self, model, prompts, spread=map):
        def length(prompt):
            while prompt is prompts[-1] and self.at_last_prompt:
                self.at_last_prompt.pop()()
            self.seen.append(prompt.text)
            return self.scale * len(prompt.text)

        return interp.Result.of(self, model, prompts, lengths=list(spread(length, prompts)))


class Exporting(interp.Artifact):
    def exports(self):
        return {"table.txt": b"exported"}


@dataclass(frozen=True)
class Exporter:
    artifact_type: ClassVar[type] = Exporting

    def fit(self, model, data):
        return Exporting.of(self, model)


@pytest.fixture
def model():
    return sample_model()


@pytest.fixture
def loads():
    return []


@pytest.fixture
def run(capsys, model, loads, monkeypatch, tmp_path):
    monkeypatch.setattr("interp.cli.options.load_model", lambda *_, **__: loads.append(model) or model)
    monkeypatch.setitem(registry._BUILT_IN, "lengths", f"{__name__}:Lengths")
    monkeypatch.setitem(registry._BUILT_IN, "exporter", f"{__name__}:Exporter")
    monkeypatch.setattr(Lengths, "seen", [])
    monkeypatch.setattr(Lengths, "at_last_prompt", [])
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("a\nbb\nccc\n")
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in sample_data()))

    def run(command, stopped_by=None):
        if stopped_by:
            Lengths.at_last_prompt.append(lambda: signal.raise_signal(stopped_by))
        Lengths.seen.clear()
        with pytest.raises(SystemExit) as ended:
            main(command.split())
        return ended.value.code, *capsys.readouterr()

    return run


def everything_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def failing_for(monkeypatch, *parts):
    replace = files.replace_file

    def replace_or_fail(target, write):
        if set(parts) & set(target.parts):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(target, write)

    monkeypatch.setattr(files, "replace_file", replace_or_fail)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_keeps_the_finished_result_and_the_same_command_resumes(run, model, interp_cache, number):
    command = "trace --prompts prompts.txt --with lens --with lengths --json out.json"
    Lengths.at_last_prompt.append(lambda: Path("early.json").write_bytes(Path("out.json").read_bytes()))
    usual = signal.signal(number, signal.default_int_handler)  # the tests may run under nohup
    try:
        Lengths.at_last_prompt.insert(0, lambda: signal.raise_signal(number))
        code, out, err = run(command)
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, usual)
    assert (code, interp.open("early.json").analyzer, interp.open("out.json").analyzer) == (128 + number, *["lens"] * 2)
    assert "lens" in out
    assert f"Interrupted. The work so far is kept in {interp_cache}" in err
    assert {path.stat().st_mode & 0o077 for path in interp_cache.rglob("*")} == {0}

    code, _, err = run(command)
    lens, lengths = interp.open("out.json")
    assert (code, Lengths.seen, lengths["lengths"], err.count("Resuming")) == (0, ["ccc"], [1, 2, 3], 2)
    assert lens.to_dict() == interp.trace(model, ["a", "bb", "ccc"], "lens").to_dict()
    assert not everything_in(interp_cache)


def test_work_is_on_disk_before_any_signal_could_be_handled(run, interp_cache, monkeypatch):
    monkeypatch.setattr("interp.store.saved_work._LEAST_SECONDS", 0)
    monkeypatch.setattr("interp.store.saved_work._SHARE_AT_RISK", 0)
    held = []
    Lengths.at_last_prompt.append(lambda: held.extend(everything_in(interp_cache)))
    assert (run("trace --prompts prompts.txt --with lengths")[0], len(held)) == (0, 2)


def test_a_short_command_writes_nothing_to_the_cache(run, interp_cache, monkeypatch):
    monkeypatch.setattr("interp.store.saved_work._LEAST_SECONDS", 1000)
    assert run("trace --prompts prompts.txt --with lengths --with lens")[0] == 0
    assert not interp_cache.exists()


def _edit_helper(model):
    Path("helper.py").write_text("VALUE = 22\n")


def _change_a_weight(model):
    with torch.no_grad():
        model.module.transformer.h[1].mlp.c_proj.weight[3, 5] += 1e-3


CHANGES = {
    "prompts": lambda model: Path("prompts.txt").write_text("a\nbb\nddd\n"),
    "a file in a setting": lambda model: Path("table.csv").write_text("2"),
    "a weight": _change_a_weight,
    "dtype": lambda model: model.module.double(),
    "code": _edit_helper,
}


@pytest.mark.parametrize("change", CHANGES)
def test_work_is_not_resumed_once_anything_that_it_reads_has_changed(run, model, monkeypatch, change):
    Path("table.csv").write_text("1")
    Path("helper.py").write_text("VALUE = 1\n")
    os.utime("helper.py", (0, 0))
    monkeypatch.setitem(sys.modules, "helper", helper := type(sys)("helper"))
    helper.__file__ = os.path.abspath("helper.py")
    command = "trace --prompts prompts.txt --with lengths --set table=table.csv"
    run(command, stopped_by=signal.SIGTERM)
    CHANGES[change](model)
    code, _, err = run(command)
    assert (code, len(Lengths.seen)) == (0, 3)
    assert "afresh" in err
    assert "Resuming" not in err


@pytest.mark.parametrize(
    ("other", "computed"),
    [
        ("--set scale=2", 3),
        ("--bos", 3),
        ("--verbatim", 3),
        ("--json out.json", 1),
        ("--with lens --set lens.last=1", 1),
    ],
)
def test_only_options_that_bear_on_a_result_make_it_other_work(run, other, computed):
    command = "trace --prompts prompts.txt --with lengths"
    run(command, stopped_by=signal.SIGTERM)
    assert (run(f"{command} {other}")[0], len(Lengths.seen)) == (0, computed)


def test_abandoned_work_is_removed_after_two_weeks(run, interp_cache):
    run("trace --prompts prompts.txt --with lengths", stopped_by=signal.SIGTERM)
    (folder,) = interp_cache.glob("work/*")
    os.utime(folder, (0, time.time() - 15 * 86400))
    run("trace a --with lengths")
    assert not folder.exists()


def test_a_cache_that_cannot_be_written_does_not_stop_the_command(run, monkeypatch):
    monkeypatch.setenv("INTERP_CACHE", "prompts.txt")
    monkeypatch.setattr("interp.store.saved_work._LEAST_SECONDS", 0)
    monkeypatch.setattr("interp.store.saved_work._SHARE_AT_RISK", 0)
    code, _, err = run("trace --prompts prompts.txt --with lengths")
    assert (code, err.count("Work cannot be saved")) == (0, 1)


def test_a_probe_that_has_trained_is_not_trained_again(run, model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            "interp.analyzers.probes.probe.analyzer._pictures", lambda *_: signal.raise_signal(signal.SIGTERM)
        )
        assert run(f"{PROBE} --out probe")[0] == 143
    expected = interp.fit(model, "rows.jsonl", "probe", widths=(4,), permutations=1)
    monkeypatch.delattr("interp.analyzers.probes.probe.training.random_network")
    code, _, err = run(f"{PROBE} --out probe")
    assert (code, interp.open("probe").describe()) == (0, expected.describe())
    assert "Resuming probe" in err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit dc-sae --data rows.jsonl --out project", "cfg.json is not part of an artifact"),
        ("fit dial --data rows.jsonl --out project", "export is not a folder"),
        ("fit exporter --data rows.jsonl --out project", "does not declare"),
        (f"{PROBE} --out stranger", "artifact.json is not part of an artifact"),
        (f"{PROBE} --out gss", "holds an artifact of 'gss'"),
        (f"{PROBE} --out newer", "from a newer interp"),
        (f"{PROBE} --out new --json probe/artifact.json", "part of the artifact"),
        (f"{PROBE} --out new --html new/artifact.json", "different files"),
        (f"{PROBE} --out new/deeper --json new", "cannot be inside it"),
        (f"{PROBE} --out new --set label=grade.py:right --json grade.py", "--set label and --json"),
        ("fit dial --data rows.jsonl --out new --html new/export/steer.py", "different files"),
        ("fit gss --data rows.jsonl --out new --set background=prompts.txt --html prompts.txt", "--set background"),
        ("fit probe-transfer --data rows.jsonl --set source=gpt2 --set probe=transfer --out transfer", "--set probe"),
        ("trace a --with faithfulness --set circuit=eap.json --json eap.json", "--set circuit and --json"),
        ("trace a --with faithfulness --set circuit=eap.json --csv link.csv", "--set circuit and --csv"),
        ("trace a --with path-patching --set checkpoint=sweep --json sweep", "--set checkpoint and --json"),
        ("trace a --with lens --json gss/export/steer.json", "part of the artifact"),
        ("trace a --with lens --json newer.json", "from a newer interp"),
        ("trace a --with lens --csv store/index.parquet", "the store's own files"),
        ("trace a --with lens --model project --json project/cfg.json", "the folder that --model reads"),
        (f"trace a --with lens --json {'x' * 300}", "too long"),
        ("generate a --with ./probe --json probe/artifact.json", "part of the artifact"),
        ("generate --prompts prompts.txt --csv prompts.txt", "different files"),
        ("capture --data rows.jsonl --site embed --out new --csv new/manifest.json", "the store's own files"),
        ("capture --data project --site embed --out new --csv project/cfg.json", "the folder that --data reads"),
    ],
)
def test_an_output_that_would_replace_something_else_is_refused_before_the_work(run, loads, command, message):
    for name, saved in {"gss": "gss", "probe": "probe", "transfer": "probe-transfer", "store": "store"}.items():
        shutil.copytree(SAVED / saved, name)
    shutil.copy(SAVED / "eap.json", ".")
    Path("link.csv").symlink_to("eap.json")
    for name, text in {
        "project/cfg.json": "{}",
        "project/export": "",
        "stranger/artifact.json": '{"format": 1, "name": "a build"}',
        "newer/artifact.json": '{"format": 2, "analyzer": "probe"}',
        "newer.json": '{"format": 2, "results": []}',
        "grade.py": "right = bool",
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    before = everything_in(".")
    code, out, err = run(command)
    assert message in err
    assert (code, out, loads, everything_in(".")) == (2, "", [], before)


def test_save_refuses_what_the_command_refuses(tmp_path):
    probe, lens = interp.open(SAVED / "probe"), interp.open(SAVED / "lens.json")
    steer = interp.open(SAVED / "gss").save(tmp_path / "gss")
    (tmp_path / "artifact.json").write_text("mine")
    (tmp_path / "newer.json").write_text('{"format": 2}')
    before = everything_in(tmp_path)
    for saved, path in [(probe, steer), (probe, tmp_path), (lens, steer / "artifact.json"), (lens, "newer.json")]:
        with pytest.raises(interp.InterpError, match=r"Save in another folder|Give another name"):
            saved.save(tmp_path / path)
    assert everything_in(tmp_path) == before


def test_a_command_replaces_its_own_earlier_outputs(run):
    for command in ("fit exporter --data rows.jsonl --out new --html new/page.html --json new/fit.json",) * 2:
        assert run(command)[0] == 0
    assert Path("new/table.txt").read_text() == "exported"


def test_a_word_in_a_setting_is_not_taken_for_the_folder_of_that_name(run):
    Path("mean").mkdir()
    assert run(f"{PROBE} --set pool=mean --out mean")[0] == 0


def kept_in(message):
    return interp.open(message.partition("The result is kept in ")[2].partition(", which")[0])


@pytest.mark.parametrize("failing", ["out.json", "out.csv"])
def test_a_failed_write_costs_no_other_output_and_the_message_names_the_result(run, monkeypatch, failing):
    failing_for(monkeypatch, failing)
    code, out, err = run("trace --prompts prompts.txt --with lengths --json out.json --csv out.csv --html out.html")
    assert (code, kept_in(err)["lengths"]) == (2, [1, 2, 3])
    assert {path.name for path in Path().glob("out.*")} == {"out.json", "out.csv", "out.html"} - {failing}
    assert f"Cannot write {failing}: No space left" in err
    assert "lengths" in out


def test_an_artifact_that_cannot_be_saved_is_kept_elsewhere(run, monkeypatch):
    failing_for(monkeypatch, "probe")
    code, _, err = run(f"{PROBE} --out probe --html probe.html --json fit.json")
    assert (code, kept_in(err).metrics) == (2, json.loads(Path("fit.json").read_text())["metrics"])
    assert Path("probe.html").exists()


def test_the_page_of_a_fit_shows_examples_and_its_folder_holds_them_only_if_asked(run):
    assert run(f"{PROBE} --out bare --html page.html")[0] == run(f"{PROBE} --out full --keep-texts")[0] == 0
    assert "Test examples" in Path("page.html").read_text(encoding="utf-8")
    assert "Test examples" in interp.open("full").to_html()
    assert "--keep-texts" in interp.open("bare").to_html()
    assert not any(b" Ann" in content for content in everything_in("bare").values())
