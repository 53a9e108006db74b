import pytest
import torch

import interp
from tests.models import ROWS, assert_near


class Collector:
    sites = ("resid_post.1", "z.2")

    def __init__(self, stop_row=None, stop_position=None):
        self.seen, self.stop = {}, (stop_row, stop_position)

    def observe(self, values, feed, token_ids):
        assert set(values) == set(self.sites)
        for batch, column in feed.real.nonzero().tolist():
            key = int(feed.rows[batch]), int(feed.positions[batch, column])
            self.seen[key] = int(token_ids[batch, column]), values["resid_post.1"][batch, column]
        return None if self.stop[0] is None else (feed.rows == self.stop[0]) & (feed.positions[:, -1] >= self.stop[1])

    def row(self, row):
        ids, values = zip(*(entry for key, entry in sorted(self.seen.items()) if key[0] == row), strict=True)
        return list(ids), torch.stack(values)


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_monitor_sees_every_token_and_can_end_a_row(tiny, use_cache):
    free = tiny.generate(ROWS, max_new_tokens=5)
    monitor = Collector(stop_row=1, stop_position=len(ROWS[1]) + 1)
    out = tiny.generate(ROWS, max_new_tokens=5, monitor=monitor, use_cache=use_cache)
    assert out.token_ids == [free.token_ids[0], free.token_ids[1][:2], free.token_ids[2]]
    assert out.halted == [False, True, False]
    for row, prompt in enumerate(ROWS):
        ids, values = monitor.row(row)
        assert ids == prompt + out.token_ids[row]
        assert_near(values, tiny.capture(ids, "resid_post.1")["resid_post.1"][0])


def test_a_row_can_end_at_its_prompt(tiny):
    out = tiny.generate(ROWS[0], monitor=Collector(0, 0), capture=["z.0", "pattern.0"])
    assert (out.token_ids, out.text, out.halted) == ([[]], [""], [True])
    assert out.activations["z.0"].shape == (1, 0, 4, 8)


def test_a_watched_monitor_follows_only_the_users_calls(tiny):
    class Source:
        def monitor(self, model):
            return Collector()

    with tiny.watch(Source()) as monitor:
        whole = tiny.module.generate(torch.tensor(ROWS[:1]), max_new_tokens=3, pad_token_id=0)[0].tolist()
        tiny.capture(ROWS, "logits")
    assert {row for row, _ in monitor.seen} == {0}
    assert monitor.row(0)[0] == whole[:-1]
    with pytest.raises(interp.InterpError, match="not a monitor"):
        tiny.generate(ROWS, monitor="resid_post.1")
