"""Estimates, from a model's sizes, of the memory that its passes and captures take."""

from interp.engine.architecture.architecture import Architecture, setting
from interp.engine.sites import LINEAR, MAPS, PER_HEAD, PER_KV_HEAD, ROUTING, Site


class Footprint:
    """Bytes for one prompt. A size that the configuration does not give counts as zero."""

    def __init__(self, architecture: Architecture, itemsize: int) -> None:
        """`itemsize` is that of an activation."""
        self.architecture, self.itemsize = architecture, itemsize
        self._sizes: dict[str, int] = {}

    def site(self, site: Site, keys: int) -> int:
        """One token's activation at a site. That of a module named by its path is not known."""
        if site.kind in PER_HEAD:
            heads = self._kv_heads if site.kind in PER_KV_HEAD else self._size("num_attention_heads")
            each = 4 * keys if site.kind in MAPS else self.itemsize * self._d_head
            return each * (heads if site.head is None else 1)
        if site.kind in ROUTING:
            experts = self.architecture.head_count(site) if site.has_head_axis else 1
            return self.itemsize * experts * self._size("hidden_size") if site.kind == "expert_out" else 0
        widths = dict.fromkeys(("mlp_pre", LINEAR, "mlp_post"), self._neurons if site.head is None else 1)
        widths |= {"logits": self._size("vocab_size"), "module": 0}
        return self.itemsize * widths.get(site.kind, self._size("hidden_size"))

    def layer(self, tokens: int, patterns: bool = False) -> int:
        """What one layer holds while it runs, and keeps if there is to be a backward pass."""
        explicit = patterns or getattr(self.architecture.config, "_attn_implementation", None) == "eager"
        attention = 3 * 4 * self._size("num_attention_heads") * tokens * explicit
        return tokens * (self.itemsize * (12 * self._size("hidden_size") + 6 * self._neurons) + attention)

    def cache(self, tokens: int) -> int:
        """Keys and values. A layer with a sliding window keeps no more than that."""
        config, layers = self.architecture.config, self._size("num_hidden_layers")
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
        window = min(self._size("sliding_window") or tokens, tokens)
        held = sum({"sliding_attention": window, "linear_attention": 0, "conv": 0}.get(kind, tokens) for kind in kinds)
        return 2 * held * self._kv_heads * self._d_head * self.itemsize

    @property
    def _kv_heads(self) -> int:
        return self._size("num_key_value_heads") or self._size("num_attention_heads")

    @property
    def _d_head(self) -> int:
        return self._size("head_dim") or self._size("hidden_size") // max(self._size("num_attention_heads"), 1)

    @property
    def _neurons(self) -> int:
        return self._size("intermediate_size") or self._size("n_inner") or 4 * self._size("hidden_size")

    def _size(self, field: str) -> int:
        if field not in self._sizes:  # a configuration's attributes are slow to read
            size = setting(self.architecture.config, field)
            self._sizes[field] = size if isinstance(size, int) else 0
        return self._sizes[field]
