"""Broadcasts an edit's tensor over one pass's activation, and refuses any that would not line up."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool
from torch import Tensor

from interp.engine.positions import At
from interp.engine.runtime.activations import Activations
from interp.engine.runtime.feed import Feed, padded
from interp.engine.runtime.transfers import pick, upload
from interp.engine.sites import MAPS, Site
from interp.errors import InterpError

_ALIGN = "Patch positions that mean the same in both, with `at=-1` or a named span."


def broadcast_to_site(
    operand: Tensor,
    value: Tensor,
    site: Site,
    feed: Feed,
    chosen: Bool[Tensor, "batch column"],
    at: At | None,
) -> Tensor:
    """`operand` with the shape of `value`. Its axes beyond one token's are the prompt, then the position."""
    given, lengths = list(operand.shape), feed.all_lengths
    leading = operand.ndim - (value.ndim - 2)
    if leading == 2 and site.kind in MAPS and site.has_head_axis:
        operand = operand.transpose(1, 2)
    token = list(value.shape[2:])
    if site.kind in MAPS and operand.ndim:
        token[-1] = max(lengths) if not feed.max_new_tokens else operand.shape[-1]
    tail = list(operand.shape[max(leading, 0) :])
    per_channel = site.path is not None and len(token) == 3 and tail == [token[0], 1, 1]
    if leading > 2 or (tail != token[len(token) - len(tail) :] and not per_channel):
        raise InterpError(
            f"A tensor of shape {given} does not fit '{site}'. Give {token} for all tokens alike, "
            f"{['prompt', *token]} for one per prompt, or what `capture` returns for this site."
        )
    if leading > 0:
        if len(operand) not in (1, len(lengths)):
            raise InterpError(
                f"The tensor for '{site}' has shape {given}. Its first axis counts prompts, "
                f"but this call has {len(lengths)}."
            )
        rows = (feed.rows if len(operand) > 1 else torch.zeros_like(feed.rows))[:, None]
        slots = () if leading == 1 else (_slots(operand.shape[1], site, feed, chosen, at),)
        operand = pick(operand, rows, *slots)
    if site.kind in MAPS and operand.ndim:
        operand = _by_key_column(operand, value, site, feed, chosen)
    return upload(operand, value.device, value.dtype).expand_as(value)


def _slots(count: int, site: Site, feed: Feed, chosen: Tensor, at: At | None) -> Tensor:
    """For each column, its index along the operand's position axis: the entries of `at`, or positions."""
    if at is not None and count == max(map(len, feed.locate(at, whole_call=True))):
        return (feed.positions[:, :, None] == padded(feed.locate(at))[:, None, :]).int().argmax(-1)
    longest = max(feed.all_lengths)
    reached = int(feed.positions.masked_fill(~chosen, 0).max()) + 1
    with_silence = feed.lengths is not None and count == feed.positions.shape[1]
    if count < longest or (count > longest and not feed.max_new_tokens and not with_silence):
        raise InterpError(
            f"The tensor for '{site}' has {count} positions, but the longest prompt has {longest} tokens, so "
            f"they would not line up. {_ALIGN}"
        )
    if count < reached:
        raise InterpError(
            f"The tensor for '{site}' has {count} positions, and none for generated tokens or for the silence "
            "after a clip. Add tokens='prompt' to the edit."
        )
    return feed.positions.clamp(0, count - 1)


def _by_key_column(operand: Tensor, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
    """An operand's keys count real tokens; the pass's include padding."""
    if int(feed.positions.masked_fill(~chosen, 0).max()) >= operand.shape[-1]:
        raise InterpError(f"The tensor for '{site}' has {operand.shape[-1]} keys, too few for this token.")
    keys = upload(feed.key_positions.clamp(0, operand.shape[-1] - 1), operand.device)
    keys = keys.view(len(keys), *[1] * (value.ndim - 2), -1).expand_as(value)
    return operand.expand(*value.shape[:-1], -1).gather(-1, keys)


def refuse_misaligned(donor: Activations, site: Site, feed: Feed, at: At | None) -> None:
    """A capture may be patched in at every position only if each pair of prompts is equally long."""
    if donor.at is not None:
        if at is None:
            raise InterpError(f"This capture holds only the positions {donor.at!r}; give the edit an `at` too.")
        if donor.mask is not None and len(donor.mask) in (1, len(feed.all_lengths)):
            held = donor.mask.reshape(len(donor.mask), -1).sum(1)[feed.rows % len(donor.mask)].tolist()
            for row, have, wanted in zip(feed.rows.tolist(), held, feed.locate(at), strict=True):
                if have != len(wanted):
                    raise InterpError(
                        f"For prompt {row} the capture holds {have} tokens ({donor.at!r}), but the edit "
                        f"names {len(wanted)} ({at!r})."
                    )
        return
    theirs = [len(ids) for ids in donor.token_ids]
    held = [] if theirs or donor.mask is None or feed.lengths is None else donor.mask.sum(1).tolist()
    if len(held) in (1, len(feed.all_lengths)) and held not in (feed.all_lengths, list(set(feed.all_lengths))):
        raise InterpError(f"'{site}' cannot be patched position by position: the inputs differ in length. {_ALIGN}")
    for row, length in enumerate(feed.all_lengths if len(theirs) in (1, len(feed.all_lengths)) else ()):
        source = row % len(theirs)
        if theirs[source] != length:
            ours = "" if feed.prompts is None else f"\n  this run: {donor.spell(feed.prompts[row].ids)}"
            raise InterpError(
                f"'{site}' cannot be patched position by position: prompt {row} has {length} tokens here "
                f"and {theirs[source]} in the capture. Capture only positions that mean the same in both, "
                f"with `at=-1` or a named span.\n  captured: {donor.tokens[source]}{ours}"
            )


def refuse_headless(operand: Tensor, value: Tensor, site: Site, feed: Feed, heads: Sequence[int] | None) -> None:
    """A capture of one head fits a whole layer by chance when it has as many prompts or positions as that has heads."""
    if heads is None or operand.ndim not in (2, 3) or operand.shape[-2] != value.shape[2]:
        return
    if value.shape[2] == (len(feed.all_lengths) if operand.ndim == 2 else max(feed.all_lengths)) > 1:
        raise InterpError(
            f"The tensor for '{site}' has shape {list(operand.shape)}, where {value.shape[2]} could count heads or "
            f"{'prompts' if operand.ndim == 2 else 'positions'}. Name the head in the site instead of in `heads`, "
            f"as in '{site}.{heads[0]}', and give that head's values."
        )


def refuse_padding(operand: Tensor, laid: Tensor, site: Site, chosen: Tensor) -> None:
    """Refuse a tensor that was captured on shorter prompts, which its rows of zeros reveal."""
    if operand.ndim != laid.ndim or site.kind in MAPS:
        return
    blank = ~laid.flatten(2).any(-1).cpu() if laid.ndim > 2 else torch.zeros_like(chosen)
    ends_blank = (~operand[:, -1].reshape(len(operand), -1).any(-1)).any()
    full = operand[:, -1].any()  # a capture's longest prompt has no padding
    if ends_blank and full and (blank & chosen).any():
        raise InterpError(
            f"The tensor for '{site}' is padding (zeros) at a real token, so it was captured on a shorter "
            f"prompt. {_ALIGN} To zero a token, use Ablate."
        )
