import pytest
import torch

import interp
from tests.models import ROWS, assert_near
from tests.plain_hooks import plain_sites


@pytest.mark.parametrize("site", ["resid_post.1", "z.2", "logits"])
def test_pooling_leaves_out_the_padding(tiny, site):
    rows = [plain_sites(tiny.module, ids)[site][0] for ids in ROWS]
    for options, pooled in (
        ({"pool": "mean"}, lambda row: row.mean(0)),
        ({"pool": "mean", "at": [1, -1], "batch_size": 2, "to": "cpu"}, lambda row: (row[1] + row[-1]) / 2),
        ({"pool": "first"}, lambda row: row[0]),
        ({"pool": "last"}, lambda row: row[-1]),
        ({"pool": "model"}, lambda row: row[-1]),
    ):
        assert_near(tiny.capture(ROWS, site, **options)[site], torch.stack([*map(pooled, rows)]))


@pytest.mark.parametrize(
    ("site", "options", "message"),
    [
        ("z.0", {"pool": "max"}, "`pool` is"),
        ("z.0", {"pool": "last", "at": 0}, "takes no `at`"),
        ("pattern.0", {"pool": "mean"}, "key axis"),
        ("z.0", {"pool": "mean", "grad": True}, "no gradient"),
        ("z.0", {"to": "gpu"}, "not available"),
    ],
)
def test_what_cannot_be_pooled_is_refused(tiny, site, options, message):
    with pytest.raises(interp.InterpError, match=message):
        tiny.capture(ROWS, site, **options)
