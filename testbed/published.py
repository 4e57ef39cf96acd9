"""Read models' published chat templates from the pinned llama.cpp's source."""

import dataclasses

import pytest

from evener.checkpoint.disk_cache import cache_dir
from testbed.fakes.families import FAMILIES
from worker_svc.setup.source import llama_cpp_source

PUBLISHED = {name: family for family in FAMILIES.values() for name in family.published}

_USERS_CACHE = cache_dir()  # where `evener setup` may have fetched the source already


def llama_cpp_models():
    """Return llama.cpp's folder of vocabularies and templates."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVENER_CACHE_DIR", str(_USERS_CACHE))
        return llama_cpp_source() / "models"


def published(name):
    """Return the fake family that uses llama.cpp's template of this name, with that template.

    A template that no family lists gets Qwen3's formats.
    """
    path = llama_cpp_models() / "templates" / f"{name}.jinja"
    family = PUBLISHED.get(name, FAMILIES["qwen3"])
    return dataclasses.replace(family, template=path.read_text("utf-8"))
