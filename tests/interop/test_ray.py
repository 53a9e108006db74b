"""With a real Ray on loopback, started by these tests."""

import os
import signal
import socket
import subprocess
import sys
import uuid
from dataclasses import dataclass

import psutil
import pytest
import torch

import interp
from interp.analyzers.attribution import Attribution
from interp.analyzers.base.registry import find_analyzer
from interp.analyzers.lens import Lens
from interp.analyzers.patching import ActivationPatching, PathPatching
from interp.errors import warn
from interp.interop.ray_pool import Pool
from interp.interop.ray_worker import PackedModel, Worker, releases
from tests.findings import assert_same_findings
from tests.models import VOCAB, tiny_model
from tests.store.corpus import CORPUS, SITES, SMALL, contents

PAIRS = [
    interp.Prompt(ids, answer=i + 1, contrast=i + 20, corrupt=[(ids[0] + 1) % VOCAB, *ids[1:]])
    for i, ids in enumerate(row["text"][:9] for row in CORPUS[:7])
]
CLUSTER = """
import sys
from interp.interop.ray_session import import_ray, local_ray
with local_ray(cpus=2):
    print(import_ray().get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module", autouse=True)
def own_token():
    """Or Ray would write one in the home folder."""
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("RAY_AUTH_TOKEN", uuid.uuid4().hex)
        yield


def dying_once(flag):
    """An edit that changes nothing, and kills the first worker to reach its second batch."""
    main, calls = os.getpid(), []

    def function(value):
        calls.append(None)
        if os.getpid() != main and len(calls) == 2:
            try:
                flag.touch(exist_ok=False)
            except FileExistsError:
                return value
            os.kill(os.getpid(), signal.SIGKILL)
        return value

    return function, calls


def test_two_local_workers_make_the_same_store_though_one_is_killed(tmp_path):
    model, (function, calls) = tiny_model("llama"), dying_once(tmp_path / "died")
    environment, children = dict(os.environ), set(psutil.Process().children(recursive=True))
    with model.edit(interp.Apply("resid_post.0", function), interp.Ablate("z.1.2")):
        alone = interp.capture(model, CORPUS, SITES, out=tmp_path / "alone", **SMALL)
        with pytest.warns(interp.InterpWarning, match="worker died"):
            spread = interp.capture(
                model, CORPUS, SITES, out=tmp_path / "spread", workers=2, announce=lambda _: calls.clear(), **SMALL
            )
    assert (tmp_path / "died").exists()
    assert not calls  # the workers did it all
    assert contents(spread.path) == contents(alone.path)
    assert os.environ.items() >= environment.items()
    assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ
    assert not psutil.wait_procs(set(psutil.Process().children(recursive=True)) - children, timeout=10)[1]


def assert_same(ours, theirs):
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == (pytest.approx(theirs, rel=1e-8, abs=1e-10) if isinstance(theirs, float) else theirs)


@pytest.fixture(scope="class")
def cluster():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as process:
        yield psutil.Process(process.pid), process.stdout.readline().strip()


@pytest.fixture(scope="class")
def model():
    return interp.load(tiny_model("gpt2").module.double())


@pytest.fixture(scope="class")
def pool(model, cluster):
    with Pool(model, 2, cluster[1]) as pool:
        yield pool


class TestOnACluster:
    def test_a_ray_of_ours_listens_on_loopback_alone_and_has_no_dashboard(self, cluster):
        processes = [cluster[0], *cluster[0].children(recursive=True)]
        hosts = {c.laddr.ip for process in processes for c in process.net_connections() if c.status == "LISTEN"}
        assert hosts
        assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        assert not any(word.endswith("dashboard.py") for process in processes for word in process.cmdline()[:3])

    @pytest.mark.parametrize(
        "analyzer",
        [
            find_analyzer("acc")(),
            Lens(),
            Attribution(),
            ActivationPatching(),
            ActivationPatching(replacement="mean", metric="kl"),
            PathPatching(receivers=["q.2.1"]),
        ],
        ids=lambda analyzer: analyzer.name,
    )
    @pytest.mark.filterwarnings("ignore:.*gap between clean and corrupt:interp.InterpWarning")
    def test_results_and_their_intervals_equal_those_of_one_process(self, model, pool, analyzer):
        assert_same(analyzer.run(model, PAIRS, spread=pool).to_dict(), analyzer.run(model, PAIRS).to_dict())

    @pytest.mark.filterwarnings("ignore:.*gap between clean and corrupt:interp.InterpWarning")
    def test_a_checkpoint_keeps_what_the_workers_finished(self, model, pool, tmp_path):
        sweep = ActivationPatching(checkpoint=tmp_path / "saved")
        spread = sweep.run(model, PAIRS, spread=pool)
        stamp = (tmp_path / "saved").stat().st_mtime_ns
        assert sweep.run(model, PAIRS)["values"] == spread["values"]
        assert (tmp_path / "saved").stat().st_mtime_ns == stamp

    def test_a_workers_warnings_and_refusals_reach_the_caller(self, model, pool):
        with pytest.warns(interp.InterpWarning, match="careful"):
            assert list(pool(lambda text: warn(text), ["careful"])) == [None]
        with pytest.raises(interp.InterpError, match="Token id 500"):
            list(pool(lambda ids: model.capture(ids, "z.0")["z.0"], [[1], [500], [2], [3], [4]]))
        with torch.no_grad():
            assert list(pool(lambda i: (i, torch.is_grad_enabled()), range(9))) == [(i, False) for i in range(9)]


@dataclass(frozen=True)
class Lengths:
    def run(self, model, prompts):
        return interp.Result.of(self, model, prompts, lengths=[len(prompt.text) for prompt in prompts])


def test_an_analyzer_that_cannot_be_spread_says_so_and_runs_here():
    with pytest.warns(interp.InterpWarning, match="Lengths cannot be spread"):
        assert interp.trace(tiny_model("gpt2"), [[1, 2], [3]], Lengths(), workers=2)["lengths"] == [2, 1]


def test_what_is_wrong_with_the_workers_is_said_at_once(monkeypatch):
    model = tiny_model("gpt2")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        for options, message in [
            ({"ray": f"127.0.0.1:{unanswered.getsockname()[1]}"}, "Nothing answers"),
            ({"ray": "no port"}, "HOST:PORT"),
            ({"workers": 0}, "at least 1"),
        ]:
            with pytest.raises(interp.InterpError, match=message):
                interp.trace(model, PAIRS, "lens", **options)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(interp.InterpError, match="pip install ray"):
        interp.trace(model, PAIRS, "lens", workers=2)
    assert len(interp.trace(model, PAIRS, "lens")["lenses"]) == len(PAIRS)


def test_a_worker_reads_unchanged_weights_itself_and_is_sent_changed_ones(tmp_path):
    tiny_model("llama").module.save_pretrained(tmp_path)
    model = interp.load(tmp_path, dtype="bfloat16")
    weights = sum(weight.nbytes for weight in model.module.parameters() if weight.ndim > 1)
    light, whole = (PackedModel.of(model, whole) for whole in (False, True))
    assert len(light.model) < len(whole.model) - weights
    assert light.unpack().predict(PAIRS) == model.predict(PAIRS)
    model.module.lm_head.weight.data[3, 4] *= 2
    assert PackedModel.of(model, whole=False).unpack() is None
    assert_same_findings(interp.trace(model, PAIRS, "lens", workers=1), interp.trace(model, PAIRS, "lens"), 1e-4)


def test_a_worker_on_the_drivers_card_loads_nothing(monkeypatch):
    monkeypatch.setattr("interp.interop.ray_worker.card", lambda: "first")
    packed, threads = PackedModel.of(tiny_model("gpt2"), whole=True), torch.get_num_threads()
    assert [Worker().load(packed, threads, releases(), taken).shares_card for taken in ("first", "second", None)] == [
        True,
        False,
        False,
    ]
