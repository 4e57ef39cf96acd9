"""The served model's files change under a running gateway."""

import shutil
from pathlib import Path

import pytest

from evener.errors import InputError
from gateway.api.plan_body import plan_request_from_json
from testbed.models.tiny import write_gguf
from testbed.site import SHORT


def replace_with_one_byte_changed(path):
    data = bytearray(path.read_bytes())
    data[-64] ^= 1
    other = path.with_name("other")
    other.write_bytes(data)
    other.replace(path)


@pytest.mark.parametrize(
    ("is_gguf", "change"),
    [(True, replace_with_one_byte_changed), (True, Path.unlink), (False, shutil.rmtree)],
)
async def test_a_move_is_refused_before_anything_is_unloaded(site, tiny, tmp_path, is_gguf, change):
    if is_gguf:
        site.model = str(*write_gguf(tiny("mixtral"), tmp_path / "served.gguf"))
    engine = await site.serve("a", "b", devices=("cpu0", "cpu1"), split=(1,))
    pipeline = engine.serving
    expected = await site.reply(SHORT)
    change(Path(site.model))
    request = plan_request_from_json({"layer_split": 3}, pipeline.plan_request())
    with pytest.raises(InputError, match=r"move failed.* Restart"):
        await engine.apply(request)
    assert engine.serving is pipeline
    assert await site.reply(SHORT) == expected
