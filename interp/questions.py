"""The built-in analyzers by the question that they answer, the common ones first. It imports nothing, for `--help`."""

QUESTIONS = {
    "Why did the model say that?": (
        "graph",
        "acc",
        "attribution",
        "lens",
        "patchscopes",
        "tuned-lens",
        "jacobian-lens",
    ),
    "Which parts matter?": (
        "activation-patching",
        "attribution-patching",
        "path-patching",
        "attention-knockout",
        "eap",
    ),
    "What does this part do?": ("heads", "neurons", "sae-features", "signals", "dc-sae"),
    "Is my circuit right?": ("faithfulness", "scrubbing", "signal-edits", "second-opinion", "circuit-families"),
    "Can a property be read from it?": ("probe", "outcome", "first-token", "attention-profile", "probe-transfer"),
    "What decides a reply?": ("commitment",),
    "Can I steer it?": ("contrast", "generate", "dial", "gss", "dc-sae-steering", "carry"),
    "How do two models differ?": ("diff", "alignment", "joint-alignment", "hierarchy", "shadow", "cast"),
    "What has it memorised, and where?": ("memorisation", "localisation"),
    "Can its attention be made sparse?": ("dash-attention",),
}
