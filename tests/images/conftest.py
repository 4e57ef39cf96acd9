import functools

import pytest

from evener.checkpoint.disk_cache import cache_dir
from testbed.published import llama_cpp_models
from testbed.vision import VOCABULARY, make_tiny_vision


@pytest.fixture(scope="session")
def tiny_vision(tiny, tmp_path_factory):
    """A function from the name of a tiny model to that model with a vision tower."""

    @functools.cache
    def get(variant):
        path = tmp_path_factory.mktemp("vision") / variant
        return make_tiny_vision(tiny(variant, vocab_size=VOCABULARY), path)

    return get


@pytest.fixture(scope="session")
def converter(own_environment):
    """Let the tests' own cache reach llama.cpp's source, so that it is fetched only once."""
    sources = cache_dir() / "sources"
    sources.mkdir(exist_ok=True)
    source = llama_cpp_models().parent
    if not (sources / source.name).exists():
        (sources / source.name).symlink_to(source)
