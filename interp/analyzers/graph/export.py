"""A graph as the JSON that the viewer of circuit-tracer and Neuronpedia reads (its schema 1)."""

from typing import Any

from interp.analyzers.graph.findings import UNITS, GraphPart, PromptGraph
from interp.analyzers.graph.influence import NODE_SHARE
from interp.report import join_tokens, quoted


def viewer_json(graph: PromptGraph, slug: str, scan: str) -> dict[str, Any]:
    """Neurons appear as the features of their layers. The groups become its supernodes."""
    first_logit = next(node for node in graph.nodes if node.kind == "logit")
    nodes = [_node(node, graph.layers, node is first_logit) for node in graph.nodes]
    ids = [node["node_id"] for node in nodes]
    linked = {end for edge in graph.edges for end in (edge.upstream, edge.downstream)}
    shown = {i for i, node in enumerate(graph.nodes) if i in linked or node.kind in ("token", "logit")}
    grouped = [[ids[i] for i in group.nodes if i in shown] for group in graph.groups]
    return {
        "metadata": {
            "slug": slug,
            "scan": scan,
            "transcoder_list": [],
            "prompt_tokens": graph.token_texts,
            "prompt": join_tokens(graph.token_texts),
            "node_threshold": NODE_SHARE if graph.scores else 1.0,
            "schema_version": 1,
        },
        "qParams": {
            "pinnedIds": [one for members in grouped for one in members],
            "supernodes": [
                [group.promotes[0], *members]
                for group, members in zip(graph.groups, grouped, strict=True)
                if group.promotes and members[1:]
            ],
            "linkType": "both",
            "clickedId": "",
            "sg_pos": "",
        },
        "nodes": [nodes[index] for index in sorted(shown)],
        "links": [{"source": ids[e.upstream], "target": ids[e.downstream], "weight": e.weight} for e in graph.edges],
    }


def _node(node: GraphPart, layers: int, is_target: bool) -> dict[str, Any]:
    layer, at, index = node.layer or 0, node.position, node.index or 0
    if node.kind in UNITS:
        paired = (layer + index) * (layer + index + 1) // 2 + index  # Cantor's pairing, by which it finds a feature
        own = str(layer), "cross layer transcoder", paired, f"{layer}_{index}_{at}", f"{layer}_{index}-0"
    elif node.kind == "error":  # it knows only an MLP's
        other = "" if node.site == "mlp_out" else f"_{node.site}"
        own = str(layer), "mlp reconstruction error", -1, f"0_{layer}_{at}{other}_error", f"{layer}_{at}{other}_error-0"
    elif node.kind == "token":
        own = "E", "embedding", at, f"E_{index}_{at}", f"E_{index}-{at}"
    else:
        own = str(layers + 1), "logit", index, f"{layers + 1}_{index}_{at}", f"L_{index}-{at}"
    label = f"Output {quoted(node.token or '')} (p={node.probability or 0:.3f})" if node.kind == "logit" else ""
    return dict(zip(("layer", "feature_type", "feature", "node_id", "jsNodeId"), own, strict=True)) | {
        "ctx_idx": at,
        "token_prob": node.probability or 0.0,
        "is_target_logit": is_target,
        "run_idx": 0,
        "reverse_ctx_idx": 0,
        "clerp": label,
        "influence": None if node.kind == "logit" else node.influence,
        "activation": node.activation if node.kind in UNITS else None,
    }
