"""Images in each API. The scripted worker shows one as `(###)`, with a `#` for each column."""

import base64
import gc
import io
import struct
import sys
import zlib
from unittest import mock

import grpc
import pytest
from PIL import Image

from evener.errors import NoRoomError
from evener.pipeline.images import MAX_IMAGE_BYTES, PromptImage
from evener.v1 import gateway_pb2, gateway_pb2_grpc
from gateway.text.images import MAX_IMAGES
from tests.gateway.api.conftest import KEY, SEEING_HISTORY_BYTES
from tests.gateway.api.test_bodies import ASK, every_api, send

REPLY = {"role": "assistant", "content": "A cat."}


@pytest.fixture
def worker(seeing):
    return seeing


def picture(columns=3, colour="red", format="PNG"):
    file = io.BytesIO()
    Image.new("RGB", (columns, 2), colour).save(file, format)
    return file.getvalue()


def url_of(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def part(api, given):
    """An image as the API has it, from its file or its address."""
    url = given if isinstance(given, str) else url_of(given)
    if api == "messages":
        inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        source = {"type": "url", "url": url} if isinstance(given, str) else inline
        return {"type": "image", "source": source}
    if api == "responses":
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "image_url", "image_url": {"url": url}}


def text(api, words):
    return {"type": "input_text" if api == "responses" else "text", "text": words}


def shown(api, *images):
    return [{"role": "user", "content": [part(api, image) for image in images]}]


def returned(api, image):
    """A question, a call and its result, which is the image."""
    content = [text(api, "Taken."), part(api, image)]
    if api == "messages":
        call = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": content}
        return [ASK, REPLY | {"content": [call]}, ASK | {"content": [result]}]
    if api == "responses":
        call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
        return [ASK, call, {"type": "function_call_output", "call_id": "1", "output": content}]
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": content}
    return [ASK, REPLY | {"tool_calls": [call]}, result]


@every_api
def test_images_stand_where_they_were_sent_and_are_counted(http, worker, api):
    jpeg = picture(5, format="JPEG")
    content = [text(api, "a"), text(api, "b"), part(api, picture()), part(api, jpeg)]
    messages = [{"role": "user", "content": [*content, text(api, "c"), part(api, picture())]}]
    send(http, api, messages).raise_for_status()
    assert "a\nb(###)(#####)c(###)" in worker.prompt
    route = "count_tokens" if api == "messages" else "input_tokens"
    key = "input" if api == "responses" else "messages"
    counted = http.post(f"/v1/{api}/{route}", json={key: messages}).json()
    assert counted["input_tokens"] == len(worker.prompt_tokens)


@every_api
def test_a_tools_result_may_be_an_image(http, worker, api):
    send(http, api, returned(api, picture())).raise_for_status()
    assert "<result>Taken.(###)" in worker.prompt


def generate_over_grpc(worker, message):
    request = gateway_pb2.GenerateRequest(chat={"messages": [message]})
    with grpc.insecure_channel(worker.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = gateway_pb2_grpc.GatewayStub(channel)
        list(stub.Generate(request, metadata=[("authorization", f"Bearer {KEY}")]))


def test_grpc_takes_images_among_text(worker):
    generate_over_grpc(worker, ASK | {"parts": [{"image": picture()}, {"text": "b"}]})
    assert "Hi(###)b" in worker.prompt


def test_the_next_turn_reuses_an_image_and_another_image_is_not_taken_for_it(http):
    def usage(messages):
        reply = send(http, "chat/completions", messages, cache_salt="reuse").json()["usage"]
        return reply["prompt_tokens"], reply["prompt_tokens_details"]["cached_tokens"]

    first, _ = usage(shown("chat", picture(100)))
    assert usage([*shown("chat", picture(100)), REPLY, ASK])[1] >= first - 1
    assert usage(shown("chat", picture(100, "blue")))[1] < first - 100


def with_size(png, width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@every_api
@pytest.mark.parametrize(
    ("image", "reason"),
    [
        ("https://images.invalid/a.png", "fetches no URL"),
        ("file:///a.png", "opens no path"),
        ("data:image/png;base64,A", "not base64"),
        (b"GIF", "An image"),
        (picture(64)[:-30], "damaged"),
        (with_size(picture(), 8000, 8000), "8000 x 8000 pixels"),
    ],
    ids=["url", "path", "base64", "format", "cut", "pixels"],
)
def test_a_bad_image_is_refused_while_it_is_new_and_then_becomes_a_note(
    http, worker, api, image, reason
):
    for messages in (shown(api, picture(), image), returned(api, image)):
        refusal = send(http, api, messages)
        assert refusal.status_code == 400 and reason in refusal.text
        send(http, api, [*messages, ASK]).raise_for_status()
        assert reason in worker.prompt.partition("[image: left out")[2]


def test_too_many_images_and_too_large_a_file_are_refused(http):
    send(http, "responses", shown("responses", *[picture()] * MAX_IMAGES)).raise_for_status()
    for images, limit in (
        ([picture()] * (MAX_IMAGES + 1), str(MAX_IMAGES)),
        ([picture() + bytes(MAX_IMAGE_BYTES)], "20 MiB"),
    ):
        refusal = send(http, "responses", shown("responses", *images))
        assert refusal.status_code == 413 and limit in refusal.text


def test_base64_may_be_wrapped_unpadded_or_safe_for_urls(http, worker):
    data = picture(7) + b"\xff" * 7
    wrapped = base64.encodebytes(data).decode()
    for encoded in (wrapped, base64.urlsafe_b64encode(data).decode().rstrip("=")):
        send(http, "responses", shown("responses", f"data:;base64,{encoded}")).raise_for_status()
        assert "(#######)" in worker.prompt


def test_the_rendered_prompt_and_the_properties_show_images(http):
    body = {"messages": shown("chat", picture())}
    assert "<__media__>" in http.post("/apply-template", json=body).json()["prompt"]
    assert http.get("/props").json()["modalities"]["vision"]


@every_api
def test_a_conversation_goes_on_past_images_whose_encoder_cannot_start(
    http, worker, api, monkeypatch
):
    start = mock.Mock(side_effect=NoRoomError("It was built without libmtmd."))
    monkeypatch.setattr(worker, "start_encoder", start)
    messages = [*shown(api, picture(11)), REPLY, *returned(api, picture(12))]
    refusal = send(http, api, messages)
    assert refusal.status_code == 503 and "libmtmd" in refusal.text
    start.reset_mock()
    send(http, api, [*messages, ASK]).raise_for_status()
    assert worker.prompt.count("[image: left out. The vision encoder cannot start.]") == 2
    assert start.call_count == 1


def test_an_image_that_is_sent_again_is_read_by_the_mmproj_that_replaced_its_own(
    http, worker, monkeypatch
):
    messages = shown("chat", picture(13))
    too_long = send(http, "chat/completions", [*messages, ASK | {"content": "x " * 5000}])
    assert too_long.status_code == 400  # so the image is read, and not yet encoded
    monkeypatch.setattr(worker, "mmproj", b"another")
    send(http, "chat/completions", messages).raise_for_status()
    assert f"({'#' * 13})" in worker.prompt


NOT_ENCODED = "[image: left out. The vision encoder failed on it.]"


@pytest.fixture
def failed_widths(worker, monkeypatch):
    """Make the encoder fail on blue images, and list their widths as it does."""
    widths = []

    def encode(pixels):
        if pixels[0, 0, 2]:
            widths.append(pixels.shape[1])
            raise NoRoomError("The vision encoder's values became NaN.")

    monkeypatch.setattr(worker, "encode_pixels", encode)
    return widths


@every_api
def test_an_image_that_fails_to_encode_is_refused_while_it_is_new_and_then_becomes_a_note(
    http, worker, api, failed_widths
):
    messages = shown(api, picture(14, "blue"))
    for _ in range(2):
        refusal = send(http, api, messages, cache_salt=api)
        assert refusal.status_code == 503 and "NaN" in refusal.text
    for _ in range(2):
        messages += [REPLY, ASK]
        send(http, api, messages, cache_salt=api).raise_for_status()
        assert NOT_ENCODED in worker.prompt
    assert failed_widths == [14, 14]


@pytest.mark.parametrize("cache_prompt", [True, False])
def test_a_stream_goes_on_past_earlier_images_that_fail_to_encode_for_the_first_time(
    client, worker, failed_widths, cache_prompt
):
    earlier = shown("chat", picture(15, "blue"), picture(4), picture(16, "blue"))
    *chunks, last = client.chat.completions.create(
        model="any",
        messages=[*earlier, REPLY, *shown("chat", picture(5))],
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"cache_prompt": cache_prompt},
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hi."
    assert f"{NOT_ENCODED}\n(####)\n{NOT_ENCODED}" in worker.prompt and "(#####)" in worker.prompt
    assert last.usage.prompt_tokens == len(worker.prompt_tokens)
    assert failed_widths == [15, 16]


def test_an_image_that_failed_to_encode_is_shown_again_once_it_is_sent_anew_and_encodes(
    http, worker, failed_widths, monkeypatch
):
    first = shown("chat", picture(17, "blue"))
    assert send(http, "chat/completions", first).status_code == 503
    monkeypatch.setattr(worker, "encode_pixels", lambda pixels: None)
    send(http, "chat/completions", first).raise_for_status()
    send(http, "chat/completions", [*first, REPLY, ASK]).raise_for_status()
    assert f"({'#' * 17})" in worker.prompt


def test_an_earlier_image_is_not_blamed_for_an_encoder_that_stopped_after_reading_it(
    http, worker, monkeypatch
):
    messages = [*shown("chat", picture(18)), REPLY, ASK]
    send(http, "chat/completions", [*messages, ASK | {"content": "x " * 5000}])  # only reads it
    with monkeypatch.context() as patch:
        patch.setattr(worker, "start_encoder", mock.Mock(side_effect=NoRoomError("No memory.")))
        send(http, "chat/completions", messages).raise_for_status()
        assert "The vision encoder cannot start." in worker.prompt
    send(http, "chat/completions", messages).raise_for_status()
    assert f"({'#' * 18})" in worker.prompt


@pytest.mark.parametrize("api", ["chat/completions", "grpc"])
def test_the_tokens_of_kept_images_stay_within_the_historys_budget(http, worker, api):
    file = io.BytesIO()
    Image.new("1", (16_000, 80)).save(file, "PNG")  # some 250 bytes, for 64 kB of tokens
    for number in range(16):
        if api == "grpc":
            message = {
                "role": "user",
                "content": str(number),
                "parts": [{"image": file.getvalue()}],
            }
            with pytest.raises(grpc.RpcError, match="too long"):
                generate_over_grpc(worker, message)
        else:
            messages = [ASK | {"content": str(number)}, *shown(api, file.getvalue())]
            assert "too long" in send(http, api, messages).text
    gc.collect()
    kept = [each.tokens for each in gc.get_objects() if type(each) is PromptImage]
    assert 4 * 16_000 < sum(map(sys.getsizeof, kept)) <= SEEING_HISTORY_BYTES
