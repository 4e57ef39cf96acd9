"""Both ends of a call agree on these limits, keepalive settings, metadata keys and status codes."""

import grpc

from evener import errors

REQUEST_ID_KEY = "x-request-id"
MAX_MESSAGE_BYTES = 32 * 2**20
# A frozen peer is noticed within the sum of these two. A busy peer is not taken for a frozen one,
# because gRPC's own threads answer the pings.
KEEPALIVE_MS = 2_000
KEEPALIVE_TIMEOUT_MS = 7_000

COMMON_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", KEEPALIVE_TIMEOUT_MS),
    ("grpc.http2.max_pings_without_data", 0),
]

# Subclasses come before their bases: an error takes the first code that matches.
STATUS_CODES: dict[type[errors.EvenerError], grpc.StatusCode] = {
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.InputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.CredentialError: grpc.StatusCode.UNAUTHENTICATED,
    errors.DeniedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.NoRoomError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.BusyError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.DeviceError: grpc.StatusCode.ABORTED,
    errors.EvenerError: grpc.StatusCode.UNAVAILABLE,
}
