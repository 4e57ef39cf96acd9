"""Join up the parts that serve one model. Every API is an adapter over this file's `Engine`."""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

import structlog

from evener.errors import InputError, UnavailableError
from evener.logs import current_request_id, new_request_id
from evener.planning.plan import PlanRequest, Ranking
from gateway.cluster.deployment import Deployment
from gateway.cluster.images import EncodingError
from gateway.cluster.moves import movable
from gateway.cluster.planning import rank
from gateway.cluster.supervisor import STOPPED_EARLY, Supervisor
from gateway.engine.callers import LARGE_CLAIM_BYTES, MemoryBudget, current_caller
from gateway.engine.chat_images import with_images_read
from gateway.engine.core import EngineCore
from gateway.engine.generation import Generation, OpenGenerations, Prepared
from gateway.engine.input_processor import GenerateRequest, InputProcessor
from gateway.engine.prompt_log import PromptLog
from gateway.monitoring.metrics import Metrics
from gateway.monitoring.status import Status
from gateway.settings import Settings, servable_shape
from gateway.text.chat import Chat
from gateway.text.prefix_cache import PrefixCache
from gateway.text.prompt import Prompt

Result = TypeVar("Result")

MAX_HISTORY_BYTES = 2**28  # for the messages of recent chats, which their next turns reuse

log = structlog.get_logger()


class Engine:
    """An engine takes requests and returns generations. It serves only while `run` is awaited."""

    def __init__(self, settings: Settings, memory: MemoryBudget | None = None) -> None:
        """Check the model and read its tokenizer. No worker is called until `run`.

        `memory` is a budget for open requests to share with other engines, if there is one.
        """
        self.settings = settings
        self.shape, skipped = servable_shape(
            settings.model,
            settings.quantize,
            settings.options,
            settings.rope_scaling,
            settings.draft,
            settings.vision,
        )
        for part in skipped:
            why = "runs only with --spec" if part == "draft layer" else "Evener does not run"
            log.warning(f"skipping the model's {part}, which {why}")
        self.metrics = Metrics()
        self.names = settings.aliases or (self.shape.name,)
        self.inputs = InputProcessor(settings.model, self.shape, settings.defaults)
        path = settings.log_prompts
        self._prompt_log = PromptLog(path, self.inputs.raw_text) if path else None
        self._core = EngineCore(settings.policy)
        self._changed = asyncio.Event()
        self._supervisor = Supervisor(
            settings, self.shape, self._core, self.metrics, on_change=self._changed.set
        )
        self._open = OpenGenerations()
        self.memory = memory or MemoryBudget()
        self.history = PrefixCache[Any](MAX_HISTORY_BYTES)  # each API's messages, in its own form
        self._large_thread = ThreadPoolExecutor(1)
        self._small_threads = ThreadPoolExecutor(2)
        self._is_draining = False

    async def run(self) -> NoReturn:
        """Load the model on the workers, and serve until cancelled.

        Until the engine has first served, an error that a retry would not cure is raised.
        """
        await self._supervisor.run()

    async def generate(self, asked: GenerateRequest) -> Generation:
        """Check and queue a request. The caller must cancel the generation if it stops reading."""
        arrived_s = time.perf_counter()
        self._check_accepting()
        request_id = current_request_id() or new_request_id()
        prepare = functools.partial(self._prepare, asked, request_id, arrived_s)
        return Generation(
            await prepare(()), prepare, self._core, self.metrics, self._open, self._prompt_log
        )

    async def generate_each(self, several: Sequence[GenerateRequest]) -> list[Generation]:
        """Queue all of these requests, or raise and queue none."""
        self._check_accepting()
        if len(several) > self._core.max_requests:
            raise InputError(
                f"That is {len(several)} replies, and the slots and --max-queue together hold "
                f"{self._core.max_requests}. Ask for fewer at a time."
            )
        generations = []
        with contextlib.ExitStack() as on_failure:
            for asked in several:
                generations.append(await self.generate(asked))
                on_failure.callback(generations[-1].cancel)
            on_failure.pop_all()
        return generations

    async def with_inputs(self, work: Callable[[InputProcessor], Result]) -> Result:
        """Call `work` with the input processor on a thread, and return its result.

        Meanwhile the call counts against `--max-queue`, like a request that is being prepared.
        """
        self._check_accepting()
        with self._core.reserve():
            return await self._off_the_loop(lambda: work(self.inputs))

    async def chat_prompt(self, chat: Chat) -> Prompt:
        """Return a chat's prompt, without running it or reusing any other request's work."""
        self._check_accepting()
        with self._core.reserve():
            chat = await self._with_images_read(chat, salt=None)
            return await self._off_the_loop(lambda: self.inputs.chat_prompt(chat, self.context))

    async def rank(self, request: PlanRequest) -> Ranking:
        """Ask the planner for the best plans, and change nothing that is running."""
        request = self.serving.cluster_plan.with_chosen_sizes(request)
        return await rank(self.settings.planner, request, self.settings.cluster)

    async def apply(self, request: PlanRequest) -> Ranking:
        """Move to the best plan for `request`, and return the ranking that is then in force."""
        deployment = self.serving
        request = deployment.cluster_plan.with_chosen_sizes(request)
        ranking = await self.rank(movable(request, deployment.plan_request(), self.context))
        await self._supervisor.move(deployment, ranking)
        return self.serving.ranking

    async def drain(self) -> None:
        """Refuse new requests, and give the open ones `drain_s` to finish and be read."""
        log.info("draining")
        self._is_draining = True
        self._changed.set()
        await self._open.cut_after(self.settings.drain_s, UnavailableError(STOPPED_EARLY))
        await self._core.close_disk_cache()

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def context(self) -> int:
        """Return the most tokens that one request may have, or 0 until the model has loaded."""
        return self._supervisor.context

    @property
    def serving(self) -> Deployment:
        """Return the deployment that serves requests, or raise the reason why none does."""
        if self._is_draining or not self._supervisor.serving:
            raise UnavailableError(self._why_not_ready)
        return self._supervisor.serving

    def status(self) -> Status:
        reason = self._why_not_ready
        return dataclasses.replace(
            self._core.status(),
            ready=not reason,
            reason=reason,
            lost_workers=self._supervisor.lost_workers,
        )

    async def watch_readiness(self) -> AsyncIterator[bool]:
        """Yield whether the gateway is ready, whenever that may have changed.

        There may be only one reader, since each wake-up is consumed.
        """
        while True:
            await self._changed.wait()
            self._changed.clear()
            yield not self._why_not_ready

    @property
    def _why_not_ready(self) -> str:
        """Return why requests cannot be served now, or "" if they can."""
        if self._is_draining:
            return "The gateway is stopping, and only finishes the requests that it has."
        return self._supervisor.why_not_serving

    async def _prepare(
        self,
        asked: GenerateRequest,
        request_id: str,
        arrived_s: float,
        failures: Sequence[EncodingError],
    ) -> Prepared:
        """Read a request's images and tokenise it. Return it with the processor of its reply.

        `failures` are the images that failed to encode in its earlier tries. The request's place in
        the queue is not held past the return, so add it to the core before any other `await`.
        """
        with self._core.reserve():
            if isinstance(asked.prompt, Chat):
                chat = await self._with_images_read(asked.prompt, asked.reuse_salt, failures)
                asked = dataclasses.replace(asked, prompt=chat)
            prepared = await self._off_the_loop(
                lambda: self.inputs.prepare(asked, request_id, self.context, arrived_s)
            )
        self._check_accepting()
        return prepared

    async def _with_images_read(
        self, chat: Chat, salt: str | None, failures: Sequence[EncodingError] = ()
    ) -> Chat:
        """Return the chat with its images decoded, and a note for each earlier one that fails.

        Work is shared with requests of the same cache `salt`, or with none if that is None.
        `failures` are the images that failed to encode in this request's earlier tries.
        """
        encoder = self._supervisor.images
        return await with_images_read(chat, encoder, salt, self.inputs.encode_markup, failures)

    async def _off_the_loop(self, work: Callable[[], Result]) -> Result:
        """Run `work` on a thread, so that the event loop goes on streaming.

        Large requests share one thread, since tokenising one may take a gigabyte for a while. The
        others have threads of their own, so that they never wait for those.
        """
        is_large = current_caller().memory.nbytes > LARGE_CLAIM_BYTES
        threads = self._large_thread if is_large else self._small_threads
        return await asyncio.wrap_future(threads.submit(contextvars.copy_context().run, work))

    def _check_accepting(self) -> None:
        if self._is_draining or not self._supervisor.accepts_requests:
            raise UnavailableError(self._why_not_ready)
