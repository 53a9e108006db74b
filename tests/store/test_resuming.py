import errno
import itertools
import os
import random
import re
import shutil
import signal
import sys
import time
import traceback
from contextlib import nullcontext

import pytest
import torch

import interp
from tests.models import random_vector, tiny_model
from tests.store.corpus import CORPUS, SITES, SMALL, contents

WRITING = tuple(os.path.join("interp", "store", f"{name}.py") for name in ("writer", "files", "manifest"))
forks = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported torch")


@pytest.fixture(scope="module")
def model():
    return tiny_model("gpt2")


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    return capture(model, tmp_path_factory.mktemp("whole")).path


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "acts")


def capture(model, out, data=CORPUS, sites=SITES, **options):
    return interp.capture(model, data, sites, out=out, **SMALL | options)


def in_child(work):
    """The id of a process that does this and exits."""
    if child := os.fork():
        return child
    try:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def lines_run(work, kill_at=None):
    """Counts the lines that `work` runs in the code that writes, and sends this process SIGKILL at one."""
    count = itertools.count()

    def step(frame, event, _):
        if event == "line" and next(count) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return step

    usual = sys.gettrace()
    sys.settrace(lambda frame, *_: step if frame.f_code.co_filename.endswith(WRITING) else None)
    try:
        work()
    finally:
        sys.settrace(usual)
    return next(count)


def stamps(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("shard-*")}


@forks
def test_killed_at_twenty_moments_and_resumed_the_store_equals_an_uninterrupted_one(model, whole, tmp_path):
    total = lines_run(lambda: capture(model, tmp_path / "counted"))
    shards_left = set()
    for moment in random.Random(0).sample(range(total), 20):
        out = tmp_path / str(moment)
        killed = in_child(lambda out=out, moment=moment: lines_run(lambda: capture(model, out), moment))
        assert exit_code(killed) == -signal.SIGKILL
        before = stamps(out)
        shards_left.add(len(before))
        capture(model, out)
        assert contents(out) == contents(whole)
        assert len(before.items() - stamps(out).items()) <= 1  # one may have been whole, but not yet in the journal
    assert len(shards_left) > 4


@pytest.mark.parametrize("syncs", [1, 6, 7])
def test_a_full_disk_is_named_and_costs_no_finished_shard(model, whole, tmp_path, monkeypatch, syncs):
    count = itertools.count()

    def fsync(_):
        if next(count) >= syncs:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", fsync)
        with pytest.raises(interp.InterpError, match=r"No space left.*finished shard is kept"):
            capture(model, tmp_path)
    with pytest.raises(interp.InterpError, match=f"not complete: it has {len(before := stamps(tmp_path))} of its"):
        interp.Store(tmp_path)
    with (tmp_path / "finished.jsonl").open("a") as journal:
        journal.write('\n{"name": "shard-0')
    capture(model, tmp_path)
    assert contents(tmp_path) == contents(whole)
    assert before.items() <= stamps(tmp_path).items()


def test_a_store_that_would_not_fit_is_refused_and_the_estimate_is_near(model, whole, tmp_path, monkeypatch):
    size, usage = sum(map(len, contents(whole).values())), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=size - 1))
    with pytest.raises(interp.InterpError, match=r"needs about .* but its disk has"):
        capture(model, tmp_path / "acts")
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2 * size))
    capture(model, tmp_path / "acts", announce=(said := []).append)
    assert float(re.search(r"([0-9.]+) kB to write", said[0])[1]) * 1000 == pytest.approx(size, rel=0.1)


@pytest.mark.parametrize("name", ["shard-00002.safetensors", "index.parquet"])
@pytest.mark.parametrize("damage", ["cut short", "altered", "missing"])
def test_a_damaged_file_is_refused_and_alone_is_made_again(model, whole, copy, name, damage):
    data = (copy / name).read_bytes()
    (copy / name).write_bytes(data[:-9] + (b"" if damage == "cut short" else bytes([data[-9] ^ 1]) + data[-8:]))
    if damage == "missing":
        (copy / name).unlink()

    def read_all():
        store = interp.Store(copy)
        return store.rows, store.read("z.0")

    with pytest.raises(interp.InterpError, match=f"{name} .*{damage}.*Run the capture"):
        read_all()
    before = {file: stamp for file, stamp in stamps(copy).items() if file != name}
    with pytest.warns(interp.InterpWarning, match="is made again"):
        capture(model, copy)
    assert contents(copy) == contents(whole)
    assert before.items() <= stamps(copy).items()


@forks
def test_a_second_writer_is_refused_and_the_first_goes_on(model, whole, tmp_path):
    def wait_for(name):
        deadline = time.monotonic() + 60
        while not (tmp_path / name).exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def pause(_):
        (tmp_path / "started").touch()
        wait_for("refused")

    first = in_child(lambda: capture(model, tmp_path / "acts", announce=pause))
    wait_for("started")
    try:
        with pytest.raises(interp.InterpError, match="Another capture is writing"):
            capture(model, tmp_path / "acts")
    finally:
        (tmp_path / "refused").touch()
    assert exit_code(first) == 0
    assert contents(tmp_path / "acts") == contents(whole)


def nudged():
    """Too slight a change for the fingerprint, which lets rounding pass."""
    model = tiny_model("gpt2")
    model.module.transformer.h[1].mlp.c_proj.bias.data += 0.008 * random_vector(32)
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"model": tiny_model("gpt2", seed=1)}, "another model"),
        (lambda: {"model": nudged()}, "other weights"),
        (lambda: {"model": interp.load(tiny_model("gpt2").module.double())}, "dtype set to float32, not float64"),
        (lambda: {"data": CORPUS[:-1]}, "other data: 40 rows, not 39"),
        (lambda: {"data": CORPUS[::-1]}, "other data"),
        (lambda: {"data": [*CORPUS[:-1], CORPUS[-1] | {"label": 7}]}, "other data"),
        (lambda: {"sites": "z.0"}, "other settings: sites="),
        (lambda: {"at": -1}, "other settings: at=None, not -1"),
        (lambda: {"store_dtype": "float16"}, "other settings: dtype"),
        (lambda: {"edit": interp.Ablate("z.0.1")}, "other edits active: none"),
    ],
)
def test_another_capture_is_not_mixed_into_a_store(model, whole, copy, change, message):
    arguments = {"model": model, "out": copy} | change()
    with (
        model.edit(arguments.pop("edit")) if "edit" in arguments else nullcontext(),
        pytest.raises(interp.InterpError, match=f"{message}.*left as it is"),
    ):
        capture(**arguments)
    assert contents(copy) == contents(whole)


def test_a_capture_can_go_on_in_smaller_batches(model, whole, copy):
    (copy / "shard-00001.safetensors").unlink()
    with pytest.warns(interp.InterpWarning, match="is made again"):
        store = capture(model, copy, batch_size=1)
    torch.testing.assert_close(store.read("z.0"), interp.open(whole).read("z.0"))


def test_an_editing_function_is_known_by_what_it_does(model, tmp_path):
    with model.edit(interp.Apply("resid_post.0", lambda x: x * 2)):
        assert capture(model, tmp_path).edits[0]["type"] == "Apply"
    with (
        model.edit(interp.Apply("resid_post.0", lambda x: x * 3)),
        pytest.raises(interp.InterpError, match="editing functions"),
    ):
        capture(model, tmp_path)


def test_a_model_is_known_by_its_weights_and_not_by_its_name(copy, whole):
    renamed = tiny_model("gpt2")
    renamed.name = "a copy"
    before = stamps(copy)
    capture(renamed, copy)
    assert (contents(copy), stamps(copy)) == (contents(whole), before)


def test_other_files_are_never_written_over(model, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    for out, message in ((tmp_path, "holds other files"), (tmp_path / "manifest.json", "is a file")):
        with pytest.raises(interp.InterpError, match=message):
            capture(model, out)
    assert os.listdir(tmp_path) == ["manifest.json"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2.*Upgrade"),
        (lambda text: text[:-40], "damaged or cut short"),
        (lambda text: text.replace('"rows": 40', '"rows": 41'), "do not agree"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(model, copy, change, message):
    (copy / "manifest.json").write_text(change((copy / "manifest.json").read_text()))
    for use in (interp.Store, lambda out: capture(model, out)):
        with pytest.raises(interp.InterpError, match=message):
            use(copy)


def test_a_function_that_differs_only_after_the_first_row_is_refused(tmp_path):
    model = tiny_model("llama")

    def capture_with(factor):
        def scale(value):  # the first row has three positions
            return torch.cat([value[:, :3], factor * value[:, 3:]], 1)

        with model.edit(interp.Apply("resid_post.0", scale)):
            return interp.capture(model, [{"text": [1, 2, 3]}, {"text": [4, 5, 6, 7]}], "resid_post.1", out=tmp_path)

    assert len(capture_with(2)) == len(capture_with(2)) == 2
    with pytest.raises(interp.InterpError, match="other editing functions"):
        capture_with(3)
