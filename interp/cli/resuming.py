"""Which saved work belongs to a command, and what the user is told about it."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from interp.cli.output import say
from interp.cli.paths import Paths, check_apart, contents, labelled, setting_paths
from interp.cli.signals import uninterrupted
from interp.errors import InterpError

if TYPE_CHECKING:
    from interp.engine import Model
    from interp.store.saved_work import SavedWork

_NO_EFFECT = ("json", "html", "csv", "figure", "out", "keep_texts", "analyzers", "settings")
"""Options that do not bear on an analyzer's result, or whose share is in its `Job`."""


@dataclass(frozen=True)
class Invocation:
    """What the user typed. It is made on a command's first line, before any plug-in is imported."""

    verb: str
    options: dict[str, Any]
    started: int = field(default_factory=time.time_ns)


@dataclass(frozen=True)
class Job:
    """One analyzer of a command."""

    name: str
    analyzer: Any
    settings: Mapping[str, str]
    """Each `--set` that may bear on it, as typed."""
    folders: list[str] = field(default_factory=list)
    """The artifacts that it uses."""

    @property
    def inputs(self) -> Paths:
        """Without the checkpoints that it writes, and resumes from, by itself."""
        written = {path for _, path in self.checkpoints}
        named = [*setting_paths(self.settings), *labelled(f"a setting of {self.name}", self.analyzer, words=False)]
        return [(option, path) for option, path in (*labelled("--with", self.folders), *named) if path not in written]

    @property
    def protected(self) -> Paths:
        """The inputs that no output may replace. `--set kind=linear` does not name the folder `linear/`."""
        from interp.analyzers.base.settings import takes_a_path

        words = {
            f"--set {key}"
            for key, text in self.settings.items()
            if text == Path(text).name and not takes_a_path(self.analyzer, key.rpartition(".")[2].replace("-", "_"))
        }
        return [(option, path) for option, path in self.inputs if option not in words or not path.is_dir()]

    @property
    def checkpoints(self) -> Paths:
        keys = getattr(self.analyzer, "written_settings", ())
        return [named for key in keys for named in labelled(f"--set {key}", getattr(self.analyzer, key))]


class Command:
    """Inside `with command:`, the steps of `with command.running(job, model):` are kept until the outer block ends
    well. `inputs` are the files that all jobs read. Making one refuses outputs that would replace what is read."""

    def __init__(self, asked: Invocation, jobs: Sequence[Job], inputs: Paths, outputs: Paths) -> None:
        check_apart(outputs, [*inputs, *(named for job in jobs for named in job.protected)])
        files = [(option, path) for option, path in outputs if option != "--out"]
        check_apart(files, [named for job in jobs for named in job.checkpoints])
        self._options = {key: value for key, value in asked.options.items() if key not in _NO_EFFECT}
        for key in ("span", "checkpoints", "curve"):  # saved work is found by the options, and format 1 had not these
            if not self._options.get(key):
                self._options.pop(key, None)
        self._verb, self._started = asked.verb, asked.started
        self._inputs, self._outputs = inputs, {path.expanduser().resolve() for _, path in outputs}
        self._known: dict[str, Any] = {}
        self._works: list[SavedWork] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with uninterrupted():
            for work in self._works:
                if error is None:
                    work.remove()
                elif work.on_disk or not isinstance(error, InterpError):  # a prompt refusal leaves nothing behind
                    work.flush()
            ending = "Interrupted. " if isinstance(error, KeyboardInterrupt | SystemExit) else ""
            if kept := [work for work in self._works if work.on_disk]:
                place = kept[0].folder if len(kept) == 1 else kept[0].folder.parent
                say(f"{ending}The work so far is kept in {place}. Run the same command again to resume.")
            elif ending:
                say("Interrupted before any step of the work was saved.")

    @contextmanager
    def running(self, job: Job, model: "Model | None", prompts: Any = None, new_model: bool = False) -> Iterator[None]:
        from interp.analyzers.base.resuming import identity_of, resuming
        from interp.store import to_plain
        from interp.store.saved_work import SavedWork
        from interp.version import versions

        if new_model or not self._known:
            self._known = {
                "the version of interp, torch or transformers": versions(),
                **{str(path): contents(path, self._outputs) for _, path in self._inputs},
                "the model": None if model is None else identity_of(model),
                "the list of prompts": to_plain(prompts, brief=True),
            }
        own = {str(path): contents(path, self._outputs) for _, path in job.inputs}
        paths = [str(path) for option, path in self._inputs if option.startswith("--")]
        command = [self._verb, to_plain(self._options), job.name, dict(job.settings), job.folders, paths]
        kind = type(job.analyzer)
        inputs = self._known | own | {"the analyzer": [kind.__module__, to_plain(job.analyzer, brief=True)]}
        self._works.append(work := SavedWork(command, inputs, kind.__module__.partition(".")[0], self._started))
        if work.outdated:
            say(f"Starting {job.name} afresh: {work.outdated} has changed since its unfinished run.")
        elif work.on_disk:
            say(f"Resuming {job.name} from the work kept in {work.folder}. To start afresh, delete that folder.")
        with resuming(work):
            yield
