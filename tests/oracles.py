"""What must hold on any causal language model, by transformers' own outputs and by plain passes.

Each function raises `AssertionError` for a wrong number, and `InterpError` where interp refuses.
"""

import copy
import itertools

import torch

import interp
from interp.analyzers.edges import AblateEdges, EdgeGraph
from tests.findings import numbers
from tests.models import assert_near

ROWS = [[5, 9, 2, 44, 17, 3, 8, 61, 7, 30, 12, 90, 4], [61, 7, 30, 11, 6], [12, 12, 90, 4, 55, 21, 33]]
PAIRS = [interp.Prompt(row, 5, 6, [row[0], row[1] + 1, *row[2:-2], 70, row[-1]]) for row in ROWS]
TOLERANCE = 2e-3


@torch.no_grad()
def own_pass(module, ids, **options):
    return module(input_ids=torch.tensor([ids]), **options)


def near(ours, theirs):
    assert_near(torch.as_tensor(ours).float(), torch.as_tensor(theirs).float(), TOLERANCE)


def residual(model, wide):
    """`wide` is the same module in float32. A padded batch equals ordinary hooks on each prompt alone."""
    acts, seen = model.capture(ROWS, ["resid_post.*", "logits"]), []
    blocks = [wide.get_submodule(model.module_path(f"resid_post.{layer}")) for layer in range(model.n_layers)]
    keep = lambda _, args, output: seen.append((output if torch.is_tensor(output) else output[0]).clone())  # noqa: E731
    handles = [block.register_forward_hook(keep) for block in blocks]
    try:
        for row, ids in enumerate(ROWS):
            seen.clear()
            near(acts["logits"][row, : len(ids)], own_pass(wide, ids).logits[0])
            for layer, output in enumerate(seen):
                output = output.movedim(0, 2) if output.ndim == 4 and len(output) > 1 else output
                output = output if len(output) == 1 else output.transpose(0, 1)  # XLNet puts positions first
                near(acts[f"resid_post.{layer}"][row, : len(ids)], output[0])
    finally:
        for handle in handles:
            handle.remove()


def generation(model, wide):
    """A batch with its cache equals whole passes over each prompt."""
    out = model.generate(ROWS, max_new_tokens=4, capture="logits", stop_ids=[])
    for row, (ids, new) in enumerate(zip(ROWS, out.token_ids, strict=True)):
        logits = own_pass(wide, ids + new).logits[0]
        near(out.activations["logits"][row], logits[len(ids) :])
        assert (logits[len(ids) - 1 : -1].amax(-1) - logits[range(len(ids) - 1, len(logits) - 1), new]).max() < 1e-3


def lens(model, wide):
    """Each row equals the model's own output when that layer's residual stands in for the last."""
    rows = interp.trace(model, PAIRS[0], "lens")["lenses"][0]["layers"]
    last, found = wide.get_submodule(model.module_path("resid_post.-1")), []
    for stream in model.capture(ROWS[:1], "resid_post.*").values():

        def stand_in(_, args, output, stream=stream):
            stream = stream.movedim(2, 0).clone() if stream.ndim == 4 else stream.clone()
            return stream if torch.is_tensor(output) else (stream, *output[1:])

        with last.register_forward_hook(stand_in):
            logits = own_pass(wide, ROWS[0]).logits[0, -1]
        found.append(logits[5] - logits[6])
    near([row["logit_diff"] for row in rows[1:]], torch.stack(found))


def attribution(model, wide):
    logits = torch.stack([own_pass(wide, ids).logits[0, -1] for ids in ROWS])
    values = torch.tensor(interp.trace(model, PAIRS, "attribution")["values"])
    near(torch.cat([values.sum(1), logits[0]]), torch.cat([logits[:, 5] - logits[:, 6], logits[0]]))


def _fast_equals_plain(model, analyzer, **settings):
    fast, plain = (interp.trace(model, PAIRS[:2], analyzer, plain=plain, **settings) for plain in (False, True))
    near(numbers(fast["per_prompt"]), numbers(plain["per_prompt"]))
    return fast


def patching(model, wide):
    result = _fast_equals_plain(model, "activation-patching", site="attn_out")
    logits = torch.stack([own_pass(wide, pair.corrupt).logits[0, -1] for pair in PAIRS[:2]])
    near([result["corrupt"], logits.abs().max()], [(logits[:, 5] - logits[:, 6]).mean(), logits.abs().max()])
    if model.layers_with("mlp_out"):
        _fast_equals_plain(model, "activation-patching", site="mlp_out", at=-2)


def patterns(model, wide):
    """Those that transformers returns from its eager kernel."""
    acts, eager = model.capture(ROWS, "pattern.*"), copy.deepcopy(wide)
    for config in (part.config for part in eager.modules() if hasattr(part, "config")):
        config._attn_implementation_internal = "eager"
    for row, ids in enumerate(ROWS):
        theirs = [one for one in own_pass(eager, ids, output_attentions=True).attentions or () if one is not None]
        theirs = [one for one in theirs if one.ndim == 4 and one.shape[-2:] == (len(ids), len(ids))]
        if len(theirs) != len(acts):
            raise interp.InterpError("transformers does not return this model's patterns to compare with.")
        for ours, pattern in zip(acts.values(), theirs, strict=True):
            ours = ours[row, :, : len(ids), : len(ids)]
            with_sink = (pattern.sum(-1) < 1 - 1e-4).any()  # some models return theirs before a sink takes its share
            near(ours if with_sink else ours / ours.sum(-1, keepdim=True), pattern[0])


def path_patching(model, wide):
    _fast_equals_plain(model, "path-patching")
    _fast_equals_plain(model, "activation-patching")
    last = model.layers_with("z")[-1]
    if last in model.layers_with("v"):
        _fast_equals_plain(model, "path-patching", receivers=[f"q.{last}.0", f"v.{last}.0"], through_mlps=False)


def eap(model, wide):
    """The scores are the gradient of a mask over the edges, and each exact effect is that of its edge's ablation."""
    pair, graph = PAIRS[2], EdgeGraph.of(model)
    result = interp.trace(model, pair, "eap", steps=1, verify=4)

    def ablated(edges, **options):
        with model.edit(AblateEdges(edges, pair.corrupt)):
            logits = model.capture(pair, "logits", at=-1, **options)["logits"][0]
        return logits[5] - logits[6], logits.detach()

    mask = torch.zeros(graph.exists.shape, requires_grad=True)
    full, _ = ablated(mask, grad=True)
    full.backward()
    scores = torch.tensor([[score or 0.0 for score in row] for row in result["scores"]]).nan_to_num()
    near(scores, mask.grad * graph.exists)
    checked = result["largest"][:4] + result["control"]
    near([edge["exact"]["value"] for edge in checked], [ablated([edge["edge"]])[0] - full.item() for edge in checked])
    near(ablated(graph.exists & graph.sources[:, None])[1], own_pass(wide, pair.corrupt).logits[0, -1])


def acc(model, wide):
    """Removing a firing's signals in the model gives the attention weight that the circuit records."""
    parts, checked = model.decompose(ROWS[:1]), 0
    heads = [i for i, part in enumerate(parts.components) if part.kind == "head" and part.layer] or [0]
    for direction in parts.vectors[0, heads[::-1]]:  # each makes one head's output worth explaining
        result = interp.trace(model, interp.Prompt(ROWS[0]), "acc", threshold=0.09, vector=direction)
        circuit = result["circuits"][0]
        for firing, side in itertools.product(circuit["firings"][:2], ("dest", "src")):
            node, into = circuit["nodes"][firing["node"]], (firing["node"], side)
            edges = [i for i, edge in enumerate(circuit["edges"]) if (edge["downstream"], edge["side"]) == into]
            if firing[side]["after"] is None or firing[side]["rivals_only"] or not edges:
                continue
            with model.edit(interp.SignalEdit(result, edges)):
                row = model.capture(ROWS[:1], site := f"pattern.{node['layer']}.{node['head']}")[site][0, node["dest"]]
            near([row[node["src"]], 1], [firing[side]["after"], 1])
            checked += 1
        if checked:
            return
    raise interp.InterpError("No head fires on this prompt, so there is nothing to compare.")


def attribution_graph(model, wide):
    """Its parts add up to the model's own logit difference."""
    graph, logits = (
        interp.trace(model, PAIRS[2], "graph", verify=3).found.graphs[0],
        own_pass(wide, ROWS[2]).logits[0, -1],
    )
    near([sum(graph.tokens) + graph.rest, logits.abs().max()], [logits[5] - logits[6], logits.abs().max()])
    assert graph.links


ORACLES = (residual, generation, lens, attribution, patching, patterns, path_patching, eap, acc, attribution_graph)
