import pytest
import torch
from interp_kernels import KernelError, dash_attention, dash_routing, dial, dial_bound
from interp_kernels._dash_attention import operators as dash_operators
from interp_kernels._dial import operators as dial_operators

Z = torch.zeros
ATTENTION = {"q": Z(2, 4, 9, 8), "k": Z(2, 2, 9, 8), "v": Z(2, 2, 9, 8), "summary_query": Z(2, 8)}
STEERING = {"hidden": Z(2, 3, 8), "directions": Z(8, 4), "gate": Z(8), "control": 1.0}
HOLES = torch.tensor([[True] * 9, [True, False] + [True] * 7])


@pytest.fixture
def no_native_code(monkeypatch):
    for module in (dash_operators, dial_operators):
        monkeypatch.setattr(module, "choose", lambda *_: pytest.fail("A path was chosen for a wrong call."))


@pytest.mark.usefixtures("no_native_code")
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"q": [1.0]}, "`q` must be a tensor, not a list"),
        ({"q": Z(4, 9, 8)}, r"must be \[batch, head, token, d\]"),
        ({"q": Z(1, 4, 9, 8)}, "the same batch"),
        ({"q": Z(2, 4, 9, 7)}, "the same d"),
        ({"q": Z(2, 3, 9, 8)}, "3 query heads cannot be shared out among 2"),
        ({"q": Z(2, 4, 10, 8)}, "10 queries but 9 keys"),
        ({"v": Z(2, 2, 8, 8)}, "one shape"),
        ({"v": Z(2, 2, 9, 8).half()}, "one dtype"),
        ({"k": Z(2, 2, 9, 8).long()}, "`k` is torch.int64"),
        ({"k": Z(2, 2, 9, 8).to_sparse()}, "dense tensor"),
        ({"k": Z(2, 2, 9, 8, device="meta")}, "`k` is on meta but `q` is on cpu"),
        ({name: tensor.to("meta") for name, tensor in ATTENTION.items()}, "no data"),
        ({"summary_query": Z(16)}, r"\[KV head, d\] = \[2, 8\]"),
        ({"valid": Z(2, 9).long()}, r"mask\.bool\(\)"),
        ({"valid": Z(2, 8).bool()}, "cache included"),
        ({"valid": HOLES.to("meta")}, "`valid` is on meta"),
        ({"valid": HOLES}, "Row 1 of `valid` has padding between real tokens"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"chunk_size": 16.0}, "whole number"),
        ({"gamma": -1.0}, "`gamma` must be finite and at least 0"),
        ({"gamma": float("nan")}, "`gamma` must be finite"),
        ({"gamma": Z(())}, "plain number"),
        ({"sigma": 0}, "`sigma` must be finite and above 0"),
        ({"alpha": 1.0}, "softmax"),
        ({"prior": "centred"}, "'centered' or 'raw'"),
        ({"grid": "left"}, "'tensor' or 'sequence'"),
        ({"cache": ()}, "must be a SummaryCache"),
        ({"backend": "cuda"}, "one of auto, reference, torch, cpp, triton"),
    ],
)
def test_a_wrong_attention_call_names_its_cause(wrong, message):
    with pytest.raises(KernelError, match=message):
        dash_attention(**ATTENTION | wrong)
    if "v" not in wrong:
        with pytest.raises(KernelError, match=message):
            dash_routing(**{name: value for name, value in (ATTENTION | wrong).items() if name != "v"})


@pytest.mark.usefixtures("no_native_code")
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"control": float("nan")}, "`control` is NaN"),
        ({"control": torch.tensor([0.0, float("nan")])}, "`control` is NaN"),
        ({"control": Z(3)}, "does not match the leading axes"),
        ({"control": Z(2, 3, 8)}, "does not match the leading axes"),
        ({"control": Z(2).bool()}, "real numbers"),
        ({"control": Z(2, device="meta")}, "`control` is on meta"),
        ({"control": "2"}, "a number or a tensor"),
        ({"hidden": Z(2, 3, 8).int()}, "`hidden` is torch.int32"),
        ({"directions": Z(4, 8)}, r"must be \[d, rank\]"),
        ({"gate": Z(4)}, r"`gate` must be \[d\] = \[8\]"),
        ({"gate": Z(8, device="meta")}, "`gate` is on meta"),
        ({"temperature": 0.0}, "`temperature` must be finite and above 0"),
        ({"temperature": torch.tensor(-1.0)}, "`temperature` must be finite and above 0"),
        ({"temperature": Z(2)}, "one number"),
        ({"phi": "layer"}, "'rms' or 'identity'"),
        ({"scale": -1.0}, "`scale` must be finite and above 0"),
    ],
)
def test_a_wrong_dial_call_names_its_cause(wrong, message):
    with pytest.raises(KernelError, match=message):
        dial(**STEERING | wrong)


def test_the_bound_needs_a_vector():
    with pytest.raises(KernelError, match=r"must be \[d\]"):
        dial_bound(Z(2, 2))


def test_a_forced_path_that_cannot_run_says_why():
    with pytest.raises(KernelError, match="does not take float64"):
        dial(**STEERING | {"hidden": Z(3, 8).double()}, backend="triton")
    with pytest.raises(KernelError, match="ranks up to 64"):
        dial(**STEERING | {"directions": Z(8, 65)}, backend="triton")
    with pytest.raises(KernelError, match="heads up to"):
        dash_attention(*[Z(1, 1, 2, 300)] * 3, Z(1, 300), backend="triton")


def test_empty_inputs_give_empty_outputs():
    assert dash_attention(**ATTENTION | {"q": Z(2, 4, 0, 8)}).shape == (2, 4, 0, 8)
    assert dial(**STEERING | {"hidden": Z(0, 8)}).shape == (0, 8)
