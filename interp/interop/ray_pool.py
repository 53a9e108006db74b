"""`map` over copies of a model, each in a Ray worker. Ray is imported when there is first work to do."""

import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Self

import torch

from interp.engine import Model
from interp.errors import InterpError, counted, first_line, warn
from interp.interop.ray_session import import_ray, joined_ray, local_ray
from interp.interop.ray_worker import (
    PackedModel,
    RemoteCall,
    RemoteResult,
    Worker,
    card,
    model_parts,
    pack,
    releases,
    unpack,
)

_ATTEMPTS = 3
_PATIENCE_SECONDS = 120

_SHARE_VARIABLE = "INTERP_SHARE_GPU"

Job = tuple[int, bytes]
"""An item's number, and the item."""


def check_workers(workers: int | None, address: str | None) -> bool:
    """Whether work is to be spread. Refuses what can be seen to be wrong without a model."""
    if workers is not None and (type(workers) is not int or workers < 1):
        raise InterpError(f"`workers` is a whole number, at least 1, not {workers!r}.")
    if not isinstance(address, str | None):
        raise InterpError(f"`ray` is a cluster's address, not {address!r}. For this machine, give only `workers`.")
    return (workers, address) != (None, None) and bool(import_ray())


def spreading(model: Model, workers: int | None, address: str | None) -> AbstractContextManager[Any]:
    """A `Pool`, or plain `map` if no workers were asked for."""
    return Pool(model, workers, address) if check_workers(workers, address) else nullcontext(map)


class Pool:
    """`with Pool(model, 2) as spread:` gives `spread(function, items)`, which yields what `map` would.

    In a worker, the function's references to the model are to that worker's copy. Results come in order, so
    only a few are ever waiting. The item of a worker that dies goes to another, and the worker is replaced.
    """

    def __init__(self, model: Model, workers: int | None, address: str | None = None) -> None:
        if len(devices := {weight.device for weight in model.module.parameters()}) > 1:
            raise InterpError(f"Each worker holds the model on one device, but this one is on {len(devices)}.")
        if model.device.type != "cpu" and model.device != torch.device("cuda", 0):
            raise InterpError(f"Workers take a model from the CPU or from cuda:0, not from {model.device}.")
        self._model, self._workers, self._address = model, workers, address
        self._gpus = int(model.device.type == "cuda")
        self._taken = card() if self._gpus and os.environ.get(_SHARE_VARIABLE) != "1" else None
        """The card that holds this process's own copy."""
        self._ray: Any = None
        self._packed: dict[bool, Any] = {}
        self._parked: list[Any] = []
        self._stack = ExitStack()
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, Job | None]] = {}
        """For each awaited answer, its worker and its job; no job while it loads the model."""
        self._failed_starts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            for worker in [*self._idle, *self._parked, *(worker for worker, _ in self._busy.values())]:
                self._ray.kill(worker)
            self._idle, self._parked, self._busy = [], [], {}

    @property
    def width(self) -> int:
        """The number of workers."""
        self._start()
        assert self._workers is not None
        return self._workers

    def __call__(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        ahead, parts = 2 * self.width, model_parts(self._model)
        task = self._ray.put(pack(RemoteCall.here(function, self._model), parts))
        while any(job for _, job in self._busy.values()):  # of an earlier call that was not read to its end
            self._next_answer()
        fresh = ((number, pack(item, parts)) for number, item in enumerate(items))
        waiting: deque[Job] = deque()
        done: dict[int, RemoteResult] = {}
        deaths: Counter[int] = Counter()
        taken = given = 0
        while True:
            while taken - given < ahead and (job := next(fresh, None)):
                waiting.append(job)
                taken += 1
            while waiting and self._idle:
                worker, job = self._idle.pop(), waiting.popleft()
                self._busy[worker.run.remote(task, job[1])] = (worker, job)
            if given == taken:
                return
            if given in done:
                yield unpack(_delivered(done.pop(given)), parts)
                given += 1
                continue
            job, outcome = self._next_answer()
            if job and isinstance(outcome, RemoteResult):
                done[job[0]] = outcome
            elif job:
                deaths[job[0]] += 1
                if deaths[job[0]] == _ATTEMPTS:
                    raise _lost("on the same piece of work", outcome)
                warn("A Ray worker died. Its work is being done again, and the result is not affected.")
                waiting.appendleft(job)

    def _next_answer(self) -> tuple[Job | None, Any]:
        """The job that ends next, with its `RemoteResult` or else the error of its worker's death."""
        ray, since = self._ray, time.monotonic()
        while not (ready := ray.wait(list(self._busy), timeout=1.0)[0]):
            if time.monotonic() - since > _PATIENCE_SECONDS and not any(job for _, job in self._busy.values()):
                warn("No Ray worker has started yet. The cluster may have no room for one; still waiting.")
                since = float("inf")
        worker, job = self._busy.pop(ready[0])
        try:
            outcome = ray.get(ready[0])
        except ray.exceptions.RayTaskError:  # a fault in the function, which a second try would repeat
            ray.kill(worker)
            raise
        except ray.exceptions.RayError as error:
            ray.kill(worker)
            self._failed_starts += job is None
            if self._failed_starts >= _ATTEMPTS * self.width:
                raise _lost("while loading the model", error) from error
            self._add_worker()
            return job, error
        if outcome.needs_weights:
            self._load(worker, whole=True)
        elif outcome.shares_card:  # while it lives, Ray gives that card to no other
            self._parked.append(worker)
            self._require_cards(1, int(ray.cluster_resources().get("GPU", 0)))
            self._add_worker()
        else:
            self._idle.append(worker)
        if job is None:
            _delivered(outcome)
        return job, outcome

    def _start(self) -> None:
        if self._ray is not None:
            return
        self._ray = ray = import_ray()
        if ray.is_initialized():
            if self._address not in (None, "auto", current := ray.get_runtime_context().gcs_address):
                raise InterpError(f"This process is connected to the Ray at {current}. Leave out `ray` to use that.")
            self._share_cluster()
        elif self._address is not None:
            self._stack.enter_context(joined_ray(self._address))
            self._share_cluster()
        else:
            workers = self._workers or 1
            if self._gpus:
                self._require_cards(workers, torch.cuda.device_count())
            self._cpus, self._threads = 1, max(1, torch.get_num_threads() // workers)
            self._stack.enter_context(local_ray(slots := workers + bool(self._taken), slots * self._gpus))
        for _ in range(self.width):
            self._add_worker()

    def _share_cluster(self) -> None:
        """By default a worker for each GPU or, on CPUs, each node. Workers on CPUs share out all of them."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        cpus = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
        default = int(sum(node.get("GPU", 0) for node in nodes)) if self._gpus else len(cpus)
        self._workers = workers = self._workers or max(default, 1)
        sizes = (size for size in range(max(cpus, default=0), 0, -1) if sum(n // size for n in cpus) >= workers)
        self._cpus = self._threads = 1 if self._gpus else next(sizes, 1)

    def _add_worker(self) -> None:
        worker = self._ray.remote(Worker).options(num_cpus=self._cpus, num_gpus=self._gpus).remote()
        self._load(worker, whole=False)

    def _load(self, worker: Any, whole: bool) -> None:
        if whole not in self._packed:
            self._packed[whole] = self._ray.put(PackedModel.of(self._model, whole))
        self._busy[worker.load.remote(self._packed[whole], self._threads, releases(), self._taken)] = (worker, None)

    def _require_cards(self, workers: int, cards: int) -> None:
        if workers > cards - bool(self._taken):
            sharing = f" One holds this process's model; {_SHARE_VARIABLE}=1 lets a worker share it." * bool(
                self._taken
            )
            raise InterpError(f"{counted(workers, 'worker', 'needs/need')} a GPU each, and there are {cards}.{sharing}")


def _delivered(outcome: RemoteResult) -> bytes:
    if outcome.refusal is not None:
        raise InterpError(outcome.refusal)
    for caution in outcome.cautions:
        warn(caution)
    return outcome.value


def _lost(when: str, error: BaseException) -> InterpError:
    return InterpError(
        f"Ray workers keep dying {when}: {first_line(error)} Each holds a copy of the model, so if memory is "
        "short, use fewer. On a cluster, interp must be installed on every node."
    )
