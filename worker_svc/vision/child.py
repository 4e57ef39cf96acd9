"""The encoder's process answers its worker's calls in turn, until the worker has gone."""

import contextlib
import functools
import sys
from multiprocessing.connection import Connection

from evener import ggml
from evener.errors import EvenerError, InputError
from evener.logs import configure_logs
from worker_svc.hardware.cards import open_card
from worker_svc.vision.pixels import decode
from worker_svc.vision.process import EncoderSpec


def main(connection: Connection) -> None:
    """Open the encoder that the first message names, and then answer (method, image) calls.

    The first answer is None once the encoder is open. An EvenerError is sent in place of an answer.
    """
    try:
        encoder = _open_encoder(connection.recv())
    except EvenerError as error:
        connection.send(error)
        return
    connection.send(None)

    pixels_of = functools.lru_cache(1)(decode)  # an image is mostly encoded just after its layout
    while True:
        method, data = connection.recv()
        try:
            connection.send(getattr(encoder, method)(pixels_of(data)))
        except EvenerError as error:
            connection.send(error)


def _open_encoder(spec: EncoderSpec) -> object:
    if not (ggml.LIBRARY_FOLDER / "libmtmd.so").exists():
        raise InputError(
            "llama-cpp-python was built without libmtmd. Install it again, without pip's cache "
            "and without -DLLAVA_BUILD=OFF."
        )
    from worker_svc.vision.mtmd import Encoder  # loads that library

    card = open_card(spec.card).handle if spec.card else None
    return Encoder(spec.mmproj, spec.max_tokens, spec.threads, card)


if __name__ == "__main__":
    configure_logs("encoder", "warning")
    with contextlib.suppress(EOFError, ConnectionError):
        main(Connection(int(sys.argv[1])))
