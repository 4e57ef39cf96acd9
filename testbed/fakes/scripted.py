"""Run a real gateway and planner over a worker that says what it is told to."""

import asyncio
import contextlib
import functools
import hashlib
import random
import threading

import httpx

from evener.checkpoint.fingerprint import fingerprint
from evener.errors import NoRoomError
from evener.pipeline import wire
from evener.pipeline.images import FIRST_IMAGE_TOKEN, ImageLayout, ImagePart
from evener.pipeline.mmproj import AUTO, VisionOptions
from evener.pipeline.stage_spec import PROTOCOL_VERSION
from evener.pipeline.step import Copy, Logprobs, Sampled, StepLimits, StepReport
from evener.planning.inventory import Device, Host, Inventory
from evener.planning.plan import PlanOptions
from evener.rpc.address import Address
from evener.rpc.convert import to_message
from evener.rpc.server import Server
from evener.v1 import inventory_pb2, worker_pb2, worker_pb2_grpc
from gateway.scheduler.scheduler import Policy
from gateway.server import open_gateway
from gateway.settings import Settings
from planner_svc.service import planner_server
from testbed.fakes.dialects import END, VOCABULARY
from testbed.waiting import eventually
from worker_svc.vision.pixels import decode

HIDDEN = 64
_ANY_PORT = Address("127.0.0.1", 0)
_CPU = Device("cpu0", kind="cpu", threads=1, memory_gib=8, free_gib=8)


def allowed_tokens(mask):
    """Return the ids whose bits are set in a grammar's mask, the lowest bit of a byte first."""
    return [token for token in range(8 * len(mask)) if mask[token // 8] >> token % 8 & 1]


class Babbler:
    """A model that means nothing, and leans to the tokens that close things so as to end."""

    def __init__(self, tokenizer, seed, end_tag="\n</parameter>"):
        """Make a random model that often starts the text `end_tag`, and mostly finishes it."""
        self._random = random.Random(seed)
        self._closers = {*tokenizer.get_added_tokens_decoder(), *tokenizer.encode('"]}').ids}
        self._end_tag = tokenizer.encode(end_tag).ids

    def next(self, output, mask):
        """Return a random token that the grammar's `mask` allows after the tokens `output`.

        It favours the end tag, special tokens and closing brackets, so that the reply ends soon.
        """
        allowed = allowed_tokens(mask)
        matched = max(  # how many of the end tag's tokens the output ends with
            length
            for length in range(len(self._end_tag))
            if not length or list(output[-length:]) == self._end_tag[:length]
        )
        if self._end_tag[matched] in allowed and self._random.random() < (0.97 if matched else 0.2):
            return self._end_tag[matched]
        closers = sorted(self._closers.intersection(allowed))
        return self._random.choice(closers if closers and self._random.random() < 0.3 else allowed)


class ScriptedWorker(worker_pb2_grpc.WorkerServicer):
    """Replies with `script` and then ends. Where a mask forbids that, it babbles instead."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.script = []
        self.cues = {}  # a prompt that holds one of these texts gets its reply, not the script
        self.prompt_tokens, self.sampling = [], None  # of the last request
        self.start_encoder = lambda: None  # which may raise
        self.encode_pixels = lambda pixels: None  # which may raise
        self.mmproj = b""  # it stands for the encoder's weights
        self.may_go = threading.Event()
        self.may_go.set()
        self._cued = {}  # by slot
        self._babbler, self._held, self._events = Babbler(tokenizer, 0), {}, asyncio.Queue()

    def say(self, text):
        """Make `text` the reply to every later request that matches none of `cues`."""
        self.script = self.tokenizer.encode(text).ids

    @property
    def prompt(self):
        """Return the last request's prompt as text, with a `#` for each token of an image."""
        (shown,) = self.tokenizer.encode("#").ids
        tokens = [shown if token >= FIRST_IMAGE_TOKEN else token for token in self.prompt_tokens]
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    async def Join(self, request, context):
        checkpoint = to_message(fingerprint(request.model, fetch=False), worker_pb2.Fingerprint)
        return worker_pb2.JoinResponse(protocol=PROTOCOL_VERSION, checkpoint=checkpoint)

    async def Describe(self, request, context):
        inventory = Inventory(hosts=(Host(name="here", ram_gib=8, cores=1, devices=(_CPU,)),))
        return worker_pb2.DescribeResponse(inventory=to_message(inventory, inventory_pb2.Inventory))

    async def RunStage(self, spec, context):
        """Report the stage as loaded at once, and then stream the reports that `Feed` queues."""
        self._limits = StepLimits(
            spec.slots, spec.context, spec.chunk, VOCABULARY, embedding_width=HIDDEN
        )
        yield worker_pb2.StageEvent(loaded=worker_pb2.StageLoaded())
        while True:
            yield await self._events.get()

    async def LayOutImage(self, request, context):
        """Lay an image out as a token for each column of its pixels, between parentheses."""
        self.start_encoder()
        pixels = decode(request.data)
        parts = ImagePart("(", 1, pixels.shape[1]), ImagePart(")")
        layout = ImageLayout(hashlib.sha256(self.mmproj + pixels.tobytes()).digest(), parts)
        return to_message(layout, worker_pb2.ImageLayout)

    async def EncodeImage(self, request, context):
        """Yield embeddings of zeros for the image, or refuse it if its digest has changed."""
        if (await self.LayOutImage(request, context)).digest != request.digest:
            raise NoRoomError("The mmproj has changed.")
        pixels = decode(request.data)
        self.encode_pixels(pixels)
        values = pixels.shape[1] * HIDDEN
        yield worker_pb2.EmbeddingsPiece(data=bytes(4 * values))

    async def Feed(self, frames, context):
        """Take steps from the gateway, track each slot's tokens, and queue a report of each step.

        A step waits while `may_go` is clear.
        """
        assembler = wire.Assembler(self._limits)
        async for frame in frames:
            step, _ = assembler.add(frame)
            if not self.may_go.is_set():
                await asyncio.to_thread(self.may_go.wait)
            for copy in (command for command in step.commands if isinstance(command, Copy)):
                self._held[copy.target] = self._held[copy.source][: copy.tokens]
            for row in step.rows:
                self._held.setdefault(row.slot, [])[row.position :] = row.tokens
            sampled = tuple(self._sample(row) for row in step.rows if row.sampling)
            report = StepReport(step.id, step.lane, step.tokens, 0, 1, 0, sampled)
            reports = worker_pb2.StepReports(reports=[wire.report_message(report)])
            self._events.put_nowait(worker_pb2.StageEvent(reports=reports))
        return worker_pb2.FeedResponse()

    def _sample(self, row):
        """Return the script's next token for this row's slot, with made-up logprobs if asked.

        A reply's first token also records the prompt. Under a grammar's mask the token is random,
        if the mask forbids the script's token or the reply has already left the script.
        """
        held = self._held[row.slot]
        output = held[row.output_start :]
        if not output:
            self.prompt_tokens, self.sampling = list(held), row.sampling
            cued = next((reply for cue, reply in self.cues.items() if cue in self.prompt), None)
            self._cued[row.slot] = cued and self.tokenizer.encode(cued).ids
        script = self._cued.get(row.slot) or self.script
        token = script[len(output)] if len(output) < len(script) else END
        is_off_script = output != script[: len(output)]
        if row.mask and (is_off_script or token not in allowed_tokens(row.mask)):
            token = self._babbler.next(output, row.mask)
        if (count := row.sampling.top_logprobs) is None:
            return Sampled(token)
        top = tuple(((token + rank) % 256, -0.5 - rank) for rank in range(count))
        return Sampled(token, Logprobs(-0.5, top))


@contextlib.asynccontextmanager
async def scripted_gateway(model, tokenizer, context=4096, listen=_ANY_PORT, **settings):
    """Run a real gateway and planner over a `ScriptedWorker`, and yield the worker once ready.

    The gateway's addresses are set on the worker as `url` and `grpc`. `listen` is the REST address,
    and `settings` are further fields of the gateway's `Settings`.
    """
    worker, options = ScriptedWorker(tokenizer), PlanOptions(slots=2, context=context, chunk=1024)
    register = functools.partial(worker_pb2_grpc.add_WorkerServicer_to_server, worker)
    async with (
        planner_server(_ANY_PORT) as planner,
        Server(_ANY_PORT, "evener.v1.Worker", register) as server,
    ):
        settings.setdefault("vision", VisionOptions(AUTO))
        given = model, planner.address, (server.address,), "none", options, Policy()
        async with open_gateway(Settings(*given, **settings), listen, _ANY_PORT) as gateway:
            worker.url, worker.grpc = f"http://{gateway.rest}", str(gateway.grpc)
            with httpx.Client(base_url=worker.url) as http:
                await asyncio.to_thread(eventually, lambda: http.get("/ready").is_success)
            yield worker
