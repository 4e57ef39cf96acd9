"""Credentials, limits and errors on gRPC, between real servers and channels."""

import dataclasses

import grpc
import pytest

from evener.errors import CredentialError, UnavailableError
from evener.rpc.address import Address
from evener.rpc.auth import OPEN, Credentials
from evener.rpc.client import connect, remote_errors
from evener.rpc.server import Server
from evener.rpc.transport import MAX_MESSAGE_BYTES
from evener.v1 import worker_pb2, worker_pb2_grpc
from testbed.certificates import issue


class Echo(worker_pb2_grpc.WorkerServicer):
    async def Echo(self, request, context):
        return worker_pb2.EchoResponse()

    async def Feed(self, frames, context):
        async for _ in frames:
            pass


def listening(credentials=OPEN):
    def register(server):
        worker_pb2_grpc.add_WorkerServicer_to_server(Echo(), server)

    return Server(Address("127.0.0.1", 0), "evener.v1.Worker", register, credentials)


async def echo(server, credentials, data=b""):
    async with connect(server.address, credentials) as channel:
        stub = worker_pb2_grpc.WorkerStub(channel)
        with remote_errors("The peer"):
            return await stub.Echo(worker_pb2.EchoRequest(data=data), timeout=30)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return issue(tmp_path_factory.mktemp("ours"), "127.0.0.1")


async def test_only_the_same_token_is_accepted():
    async with listening(Credentials("sesame")) as server:
        await echo(server, Credentials("sesame"))
        for wrong in (OPEN, Credentials("sesam"), Credentials("sesame2")):
            with pytest.raises(CredentialError, match=r"The peer refused.*--cluster-token"):
                await echo(server, wrong)


async def test_mutual_tls_admits_only_certificates_of_its_authority(ours, tmp_path):
    stranger = dataclasses.replace(issue(tmp_path, "127.0.0.1"), ca=ours.ca)
    async with listening(ours) as server:
        await echo(server, ours)
        for wrong in (OPEN, Credentials(ca=ours.ca), stranger):
            with pytest.raises(UnavailableError):
                await echo(server, wrong)


async def test_tls_without_an_authority_asks_for_the_token_and_no_certificate(ours):
    async with listening(Credentials("sesame", ours.cert, ours.key)) as server:
        await echo(server, Credentials("sesame", ca=ours.ca))
        with pytest.raises(CredentialError):
            await echo(server, Credentials(ca=ours.ca))
        with pytest.raises(UnavailableError):
            await echo(server, Credentials("sesame"))


async def test_without_an_authority_a_caller_trusts_its_own_chain(ours, tmp_path):
    chain = tmp_path / "chain.pem"
    chain.write_bytes(ours.cert.read_bytes() + ours.ca.read_bytes())
    credentials = Credentials(cert=chain, key=ours.key)
    async with listening(credentials) as server:
        await echo(server, credentials)


async def test_a_caller_refuses_a_listener_of_another_authority_or_name(ours, tmp_path):
    other, misnamed = issue(tmp_path / "a", "127.0.0.1"), issue(tmp_path / "b", "elsewhere")
    for listener, trusted in ((other, ours.ca), (misnamed, misnamed.ca)):
        async with listening(Credentials(None, listener.cert, listener.key)) as server:
            with pytest.raises(UnavailableError):
                await echo(server, Credentials(ca=trusted))


async def test_malformed_and_oversized_messages_are_refused_and_the_server_goes_on():
    async with listening() as server, connect(server.address) as channel:
        unary = channel.unary_unary("/evener.v1.Worker/Echo")
        streamed = channel.stream_unary("/evener.v1.Worker/Feed")
        assert await unary(b"\xff").code() == grpc.StatusCode.INVALID_ARGUMENT
        assert await streamed(iter([b"\xff"])).code() == grpc.StatusCode.INVALID_ARGUMENT
        large = bytes(MAX_MESSAGE_BYTES + 1)
        assert await unary(large).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        await echo(server, OPEN)
