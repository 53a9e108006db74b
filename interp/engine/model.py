"""`Model`: the user's handle on a module, with capture, edit, watch, generate and predict."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from interp.engine.architecture.architecture import Architecture
from interp.engine.architecture.site_names import SiteNames, output_path, resolve_sites
from interp.engine.architecture.wrappers import describe_adapters, is_encoder_decoder, unwrapped
from interp.engine.capture.fixed_input import has_sample, sample_input
from interp.engine.capture.media import as_media_prompts
from interp.engine.capture.pooling import Pool, default_pooling, resolve_pool
from interp.engine.capture.recording import CaptureOptions
from interp.engine.capture.tensors import capture_tensors
from interp.engine.capture.text import capture_tokens
from interp.engine.checks.generation import sound_shortcuts
from interp.engine.checks.running import Check, check_names, failed_views, refuse_failed, run_check
from interp.engine.edits.applying import EditBlock, EditSource, flatten_edits
from interp.engine.edits.edit import Edit
from interp.engine.generation.decoding import Decoder, Generation, token_limits
from interp.engine.generation.monitors import Monitoring, as_monitor
from interp.engine.generation.sampling import Sampler
from interp.engine.generation.watch import Watch
from interp.engine.hooks.call_arguments import as_id_list
from interp.engine.hooks.compiling import running_eagerly
from interp.engine.hooks.prompt_ends import with_replies_marked
from interp.engine.hooks.user_hooks import replaced_forwards, user_hooks
from interp.engine.noise import noise_caution
from interp.engine.positions import At, checked_at
from interp.engine.prediction import Prediction, prompt_cautions, refuse_mistyped, score_sequences, summarise
from interp.engine.prompts.answers import Answers, resolve_answers
from interp.engine.prompts.prompt import Prompt, as_prompts, names_a_file
from interp.engine.prompts.tokenization import Tokenized
from interp.engine.residual import Decomposition, decompose
from interp.engine.runner import Runner
from interp.engine.runtime.activations import Activations
from interp.engine.runtime.float32 import preferring_float32
from interp.engine.runtime.memory import at_once, slices
from interp.engine.runtime.passes import find_device
from interp.engine.sites import OUTPUT, Site
from interp.engine.weights.views import Weights
from interp.errors import InterpError, warn

_NOISE_INPUTS, _NOISE_TOKENS = 8, 256


class Model(Runner):
    """`interp.load("gpt2")` returns one. It hooks `module` while a call or a block lasts, and never otherwise.

    One thread uses a model at a time. `architecture`, `hook_set` and `accepted` are the engine's own, and may change.
    """

    def capture(
        self,
        inputs: Any,
        sites: SiteNames,
        *,
        at: At | None = None,
        pool: Pool | None = None,
        grad: bool = False,
        to: str | torch.device | None = None,
        batch_size: int | None = None,
        chat: Mapping[str, Any] | None = None,
    ) -> Activations:
        """`model.capture(["Hello", "The cat"], ["resid_post.5", "z.9"], at=-1)` reads activations.

        The pass stops after the last site. Prompts are batched by length unless `batch_size` is given.
        With `grad=True` the tensors stay in the graph: call `.backward()` on anything computed from them,
        then read each one's `.grad`. The model's weights get no gradient.
        `pool` makes one vector of each prompt's positions. `to="cpu"` moves each tensor there as it is made.
        """
        found = resolve_sites(self.architecture, sites)
        at, mean = resolve_pool(
            self.pooling if isinstance(pool, str) and pool == "model" and at is None else pool,
            checked_at(at),
            list(found),
            grad,
        )
        options = CaptureOptions(self.device if to is None else find_device(to), at, mean, grad, batch_size)
        if not self.architecture.reads_tokens:
            return capture_tensors(self, inputs, found, options)
        return capture_tokens(self, self.tokenize(inputs, chat=chat), found, options)

    def edit(self, *edits: Edit | EditSource | Sequence[Edit], prompt: Any = None) -> AbstractContextManager[None]:
        """`with model.edit(interp.Ablate("z.9.6")):` changes every pass in the block, ours and the user's.

        For a decoding loop of your own, give its `prompt`, or one for each row: later tokens count as generated.
        """
        flat = list(flatten_edits(self, edits))
        if not (inside := [edit for edit in flat if self._in_decoder(edit.site)]):
            return EditBlock(self, flat, self._stated(prompt))
        own = EditBlock(self, [edit for edit in flat if not self._in_decoder(edit.site)], self._stated(prompt))
        return _together(own, self.decoder.edit(inside))

    @contextmanager
    def watch(self, sites: Any, *, prompt: Any = None) -> Iterator[Any]:
        """`with model.watch(["resid_post.8"]) as seen:` records the user's own `forward` and `generate`.

        Given a `Monitor` such as a probe, it shows that every pass instead, and yields it. `prompt` is as in `edit`.
        """
        if self._in_decoder(sites):
            with self.decoder.watch(sites) as seen:
                yield seen
            return
        monitor = as_monitor(self, sites)
        reader = (
            Watch(self, resolve_sites(self.architecture, sites))
            if monitor is None
            else Monitoring(self, monitor, ours=False)
        )
        with self.hook_set.attached(self.architecture, reader.hooks, self._stated(prompt)), running_eagerly():
            yield reader if monitor is None else monitor

    def generate(
        self,
        inputs: Any,
        *,
        max_new_tokens: int | Sequence[int] = 20,
        capture: SiteNames = (),
        monitor: Any = None,
        to: str | torch.device | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_ids: int | Sequence[int] | None = None,
        use_cache: bool = True,
        batch_size: int | None = None,
        chat: Mapping[str, Any] | None = None,
    ) -> Generation:
        """`model.generate(["I think"], capture=["resid_post.8"])` continues each prompt.

        Decoding is greedy unless a `temperature` is given. A row ends at one of `stop_ids`: by default the
        model's end-of-sequence tokens, and never if it is `[]`. A `monitor`, or a list of them, sees every pass.
        """
        stop_ids = self.stop_ids if stop_ids is None else stop_ids
        sampler = Sampler(temperature, top_k, top_p)
        monitors = []
        for given in monitor if isinstance(monitor, list | tuple) else [] if monitor is None else [monitor]:
            if (found := as_monitor(self, given)) is None:
                raise InterpError(f"A {type(given).__name__} is not a monitor. To record sites, give `capture`.")
            monitors.append(Monitoring(self, found, ours=True))
        prompts = with_replies_marked(self.tokenize(inputs, chat=chat), self.hook_set.stated_prompts)
        limits = token_limits(self, prompts, max_new_tokens)
        caches, pads = sound_shortcuts(self)
        decoder = Decoder(self, prompts, limits, sampler, as_id_list(stop_ids), use_cache and caches, pads, monitors)
        options = CaptureOptions(self.device if to is None else find_device(to), batch_size=batch_size)
        return decoder.run(resolve_sites(self.architecture, capture) if capture else {}, seed, options)

    def predict(self, inputs: Any) -> list[Prediction]:
        """The likeliest next tokens of each prompt, and the scores of its answer and contrast."""
        if names_a_file(inputs):
            raise InterpError(f"{inputs!r} would be continued as text. To read it, use interp.prompts({inputs!r}).")
        prompts = self.tokenize(inputs)
        answers = [self.answers(prompt, sequences=True) for prompt in prompts]
        found = []
        with preferring_float32():
            for rows in slices(len(prompts), len(prompts) if self.edits else at_once(self.vocabulary.logit_bytes)):
                logits = self.capture(prompts[rows], "logits", at=-1)["logits"].cpu()
                found += [self.prediction(*row) for row in zip(prompts[rows], answers[rows], logits, strict=True)]
            noise = [] if self.compute == "native" else self.noise_cautions(prompts)
        return [replace(one, cautions=[*noise, *one.cautions]) for one in found]

    def prediction(self, prompt: Tokenized, answers: Answers, logits: Tensor) -> Prediction:
        """Like `predict` for one prompt whose last logits are at hand."""
        refuse_mistyped(self, prompt, logits)
        cautions = prompt_cautions(prompt)
        for caution in cautions:
            warn(caution)
        whole = score_sequences(self, prompt, answers) if answers.are_sequences else None
        return replace(summarise(self, answers, logits, whole), cautions=cautions)

    def decompose(
        self,
        inputs: Any,
        site: str = "resid_post.-1",
        *,
        at: At | None = -1,
        folded: bool = False,
        capture: str | Sequence[str] = (),
    ) -> Decomposition:
        """Split a residual site into embeddings, heads, attention biases and MLPs, which add up to it.

        `folded` follows `weights`: vectors are centred under LayerNorm, and value biases leave the heads.
        `capture` names more sites to read in the same pass.
        """
        return decompose(
            self, self.weights, inputs, site, at, folded, [capture] if isinstance(capture, str) else list(capture)
        )

    def embeddings(self, tokens: Sequence[int] | None = None) -> Tensor:
        """`W_E`, as `[token, d_model]`: what these tokens, or all, add to the stream, with any scaling."""
        ids = list(range(self.vocabulary.size or 0) if tokens is None else tokens)
        rows = [Prompt(ids[some]) for some in slices(len(ids), min(self.vocabulary.context or 256, 256))]
        with self.unedited(), preferring_float32():
            acts = self.capture(rows, "embed")
        return torch.cat([own[: len(row.text)] for own, row in zip(acts["embed"], rows, strict=True)])

    def prompts(self, inputs: Any) -> list[Prompt]:
        """One `Prompt` for each input, of whatever kind this model reads."""
        if self.architecture.reads_tokens:
            return as_prompts(inputs, self.vocabulary.pad_id)
        return list(as_media_prompts(self.modality, inputs))

    def answers(self, prompt: Tokenized, *, sequences: bool = False) -> Answers:
        """A prompt's answer and contrast as ids: one token each, unless `sequences` are allowed and asked for."""
        if not self.architecture.causal:
            raise InterpError(f"{self.name} is not a causal language model, so it predicts no next token.")
        return resolve_answers(self.vocabulary, prompt, sequences)

    def resolve(self, sites: SiteNames) -> list[Site]:
        """The sites that these names, aliases and patterns stand for. One that this model lacks is refused."""
        return list(resolve_sites(self.architecture, sites))

    def layer(self, number: int) -> int:
        """A block's number from the front: `model.layer(-1)` is the last. One that this model lacks is refused."""
        return self.architecture.check_layer(number)

    def layers_with(self, kind: str) -> list[int]:
        """The layers that have this kind of site: `model.layers_with("z")` are those with attention heads."""
        return self.architecture.layers_with(kind)

    def head_count(self, site: Site) -> int:
        """How many heads a site has, or experts or neurons."""
        return self.architecture.head_count(site)

    def window(self, layer: int) -> int | None:
        """How many of the latest tokens a layer's attention sees; None if that is all that the model can be given."""
        window = self.architecture.window(self.layer(layer)) or self.architecture.chunk(self.layer(layer))
        context = getattr(self.architecture.config, "max_position_embeddings", None)
        return None if window is None or (context is not None and window >= context) else window

    def rescales_positions(self, length: int) -> bool:
        """Whether a prompt of this length is rotated otherwise than a short one, as under dynamic RoPE."""
        return self.architecture.rescales_positions(length)

    def module_path(self, site: str) -> str:
        """The path of the module whose output is this `resid_post` or `mlp_out`, for hooks outside interp."""
        return output_path(self.architecture, site)

    def unedited(self) -> AbstractContextManager[None]:
        """`with model.unedited():` runs the bare model inside a block that edits or watches it."""
        return self.hook_set.suspended()

    def check(self) -> list[Check]:
        """Whether each decomposition adds up on this model. Empty for a model of no known family."""
        with preferring_float32():  # rounding would hide a small fault
            conditions = self._conditions()
            return [self._verify(name, conditions) for name in check_names(self)]

    @property
    def weights(self) -> Weights:
        """Folded views of the weights. Each is refused unless the self-checks that it rests on have passed."""
        self.architecture.family  # noqa: B018  (refuses a model without one)
        if "weights" not in check_names(self):
            raise InterpError(f"This needs folded weights, which only causal language models have, not {self.name}.")
        failed = [check for check in self.check() if not check.passed]
        hooked = failed and user_hooks(self.architecture.module)
        hint = ". Hooks of your own are on the model; use `model.edit` instead" if hooked else ""
        return Weights(self.architecture, failed_views(self.architecture, failed, hint))

    @cached_property
    def decoder(self) -> "Model":
        """Of an encoder-decoder. Its `edit` and `watch` act on your own calls of the whole model."""
        if not is_encoder_decoder(unwrapped(self.module)):
            raise InterpError(f"{self.name} is not an encoder-decoder.")
        return _Decoder(self.module, tokenizer=self.tokenizer, bos=False, name=f"{self.name}'s decoder")

    @property
    def sites(self) -> list[str]:
        """Every named site, in the order of the forward pass. Module paths work as well."""
        return [str(site) for site in self.architecture.all_sites()]

    @property
    def causal(self) -> bool:
        """Whether it predicts each next token from the earlier ones."""
        return self.architecture.causal

    @property
    def classes(self) -> dict[int, str] | None:
        """What each logit of a classifier is called, where that is known. None if the model has no head."""
        if self.modality != "tensor" and self.architecture.trunk is self.architecture.module:
            return None
        return (
            dict(getattr(self.architecture.config, "id2label", None) or {}) if self.architecture.unembed is None else {}
        )

    @property
    def stop_ids(self) -> list[int]:
        """The model's end-of-sequence tokens."""
        return as_id_list(getattr(getattr(self.architecture.module, "generation_config", None), "eos_token_id", None))

    @cached_property
    def pooling(self) -> str:
        """What `pool="model"` does: `mean`, `first` or `last`."""
        return default_pooling(self)

    def noise_cautions(self, inputs: Sequence[Any]) -> list[str]:
        """How far rounding moves the output on the first of these inputs. Empty where passes are exact.

        It is also given as a warning, unless native arithmetic was asked for.
        """
        logits = self.architecture.reads_tokens and self.architecture.unembed is not None
        if not inputs and not has_sample(self):
            return []

        def outputs() -> Tensor:
            given = list(inputs[:_NOISE_INPUTS]) or sample_input(self, _NOISE_TOKENS)
            if self.architecture.reads_tokens:
                given = [prompt.ids[:_NOISE_TOKENS] for prompt in self.tokenize(given)]
            if logits:
                return self.capture(given, "logits", at=-1)["logits"]
            return self.capture(given[:1] if isinstance(given, list) else given, OUTPUT)[OUTPUT]

        caution = noise_caution(self, outputs, logits)
        if caution and self.compute != "native":
            warn(caution)
        return [caution] if caution else []

    def describe(self) -> dict[str, Any]:
        """The description of the model that results record."""
        family = self.architecture.known_family
        exact = (self.activation_dtype if self.in_float32 else self.precision) == torch.float32
        return {
            "name": self.name,
            "revision": self.revision,
            "family": None if family is None else family.name,
            "dtype": _dtype_name(self.dtype if self.in_float32 else self.precision),
            "compute": "float32" if self.compute != "native" and exact else "native",
            "device": str(self.device),
            "attention": getattr(self.architecture.config, "_attn_implementation", None),
            "bos": self.vocabulary.bos,
            "adds_bos": bool(self.vocabulary.lead) if self.modality == "text" and self.tokenizer is not None else None,
            **({} if self.module is self.architecture.module else {"wrapper": type(self.module).__name__}),
            **({"processed": True} if self.processed else {}),
            **({"date": date} if (date := self.vocabulary.chat_template.date) else {}),
            **describe_adapters(self.architecture.module),
        }

    def __repr__(self) -> str:
        layers = f", {self.n_layers} layers" if self.n_layers else ""
        return f"Model({self.name!r}{layers}, {_dtype_name(self.dtype)}, {self.device})"

    def _in_decoder(self, sites: Any) -> bool:
        """Whether these are names of the decoder's sites or modules, on a model that has an encoder too."""
        names = sites if isinstance(sites, list | tuple) else [sites]
        inside = [isinstance(name, str) and "decoder" in name.removeprefix("module:").split(".") for name in names]
        if not any(inside) or self.architecture.is_decoder or not is_encoder_decoder(unwrapped(self.module)):
            return False
        if not all(inside):
            raise InterpError(
                "The encoder's and the decoder's sites have other positions. Name them in separate calls."
            )
        return True

    def _stated(self, prompt: Any) -> list[Tokenized]:
        return [] if prompt is None else self.tokenize(prompt)

    def _check_architecture(self) -> None:
        """Refuse the sites whose self-check fails."""
        self._checks: dict[tuple[Any, ...], Check] = {}
        with preferring_float32():
            names = [name for name in check_names(self) if name != "weights"]
            conditions = self._conditions() if names else ()
            for name in names:
                refuse_failed(self._architecture, self._verify(name, conditions))

    def _conditions(self) -> tuple[Any, ...]:
        """The state of the model that a self-check's verdict depends on, besides its architecture."""
        module, kernel = self.architecture.module, getattr(self.architecture.config, "_attn_implementation", None)
        adapters = str(describe_adapters(module))
        return (
            frozenset(user_hooks(module)),
            replaced_forwards(module),
            self.dtype,
            self.activation_dtype,
            kernel,
            adapters,
        )

    def _verify(self, name: str, conditions: tuple[Any, ...]) -> Check:
        """A check that could not run is tried again next time."""
        check = self._checks.get((name, conditions)) or run_check(self, name)
        if check.error is not None:
            self._checks[name, conditions] = check
        return check


class _Decoder(Model):
    """The decoder of an encoder-decoder."""

    def _find_architecture(self) -> Architecture:
        return Architecture(self.module, decoder=True)


@contextmanager
def _together(first: AbstractContextManager[None], second: AbstractContextManager[None]) -> Iterator[None]:
    with first, second:
        yield


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
