"""`evener setup`, and the same steps in `evener serve`. Builds and self-tests are stand-ins."""

import dataclasses
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from evener.errors import EvenerError, InputError
from evener.planning.plan import PlanOptions
from evener_cli.app import app
from evener_cli.commands.local_workers import worker_arguments
from worker_svc.hardware.modules import Module, is_current, triton_dir
from worker_svc.setup import check, downloads, prepare
from worker_svc.setup.toolchains import CudaToolkit, Toolchains

SELF_TEST = """
import json
import os
from evener.errors import EvenerError

def run(name):
    with open(os.environ["TESTED"], "a") as file:
        print(name, file=file)
    if name == os.environ.get("ABORTS"):
        print("ggml-cuda.cu:97: CUDA error", flush=True)
        os.abort()
    if name == os.environ.get("DIFFERS"):
        raise EvenerError("The logits differ by 0.7.")
"""


@pytest.fixture
def host(rig, tmp_path, monkeypatch):
    tested = tmp_path / "tested"
    tested.touch()
    host = SimpleNamespace(
        built=[], broken=(), tools=Toolchains(), tested=lambda: tested.read_text().split()
    )

    def build(recipe, report):
        host.built.append(str(recipe.module))
        for done in range(101):
            report("compiling", done, 100)
        if recipe.module.backend in host.broken or recipe.toolkit in host.broken:
            raise EvenerError("The build failed: no cuBLAS.")
        rig.install(recipe.module)

    (tmp_path / "stand_in.py").write_text(SELF_TEST)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("TESTED", str(tested))
    monkeypatch.setattr(check, "SELF_TEST", "stand_in:run")
    monkeypatch.setattr(prepare, "build", build)
    monkeypatch.setattr(prepare, "proven_paths", lambda *_, **__: frozenset())
    monkeypatch.setattr(prepare, "has_triton", lambda: triton_dir().is_dir())
    monkeypatch.setattr(prepare, "fetch_triton", lambda: triton_dir().mkdir())
    monkeypatch.setattr(prepare, "find_toolchains", lambda: host.tools)
    return host


def setup(*arguments):
    result = CliRunner().invoke(app, ["setup", *arguments])
    return result.stderr, result.exception


def devices(count=None, **options):
    return [arguments[1] for arguments in worker_arguments(count, PlanOptions(**options), 24)]


def test_setup_builds_what_is_missing_with_progress_and_tests_every_card(rig, host):
    rig.nvidia()
    rig.nvidia()
    rig.arc()
    said, error = setup()
    assert (error, host.built) == (None, ["cuda-86", "vulkan"])
    assert "Building cuda-86 with CUDA 13.0 from PyPI, once: about" in said
    assert said.count("steps") == 20
    assert "gpu2 (Intel Arc A770 Graphics) is ready, as vulkan:2." in said
    setup()
    assert (len(host.built), host.tested()) == (2, ["cuda:0", "cuda:1", "vulkan:2"] * 2)


def test_serve_sets_up_a_rig_of_several_vendors_once(rig, host):
    rig.nvidia()
    rig.radeon()
    assert devices() == devices() == ["cuda:0", "vulkan:1"]
    assert (host.built, host.tested()) == (["cuda-86", "vulkan"], ["cuda:0", "vulkan:1"])
    rig.cuda_driver = 13010
    devices()
    assert host.tested()[2:] == ["cuda:0"]
    rig.vulkan[1] = dataclasses.replace(rig.vulkan[1], driver_version=26)
    devices()
    assert host.tested()[3:] == ["vulkan:1"]


def test_serve_sets_up_only_the_cards_that_it_is_to_use(rig, host):
    rig.nvidia()
    rig.arc()
    assert (devices(count=1), host.built) == (["cpu"], [])
    assert (devices(devices=("gpu1",)), host.built) == (["vulkan:1"], ["vulkan"])


@pytest.mark.parametrize(
    ("fault", "words"),
    [("ABORTS", "died (Aborted):\n    ggml-cuda.cu:97: CUDA error"), ("DIFFERS", "differ by 0.7")],
)
def test_a_card_that_fails_its_self_test_is_left_out_until_it_passes(
    rig, host, monkeypatch, capsys, tmp_path, fault, words
):
    monkeypatch.chdir(tmp_path)  # for a core dump
    rig.nvidia()
    rig.nvidia()
    monkeypatch.setenv(fault, "cuda:0")
    said, error = setup()
    assert words in said and "evener setup --backend vulkan" in said
    assert "gpu0" in str(error) and "gpu1" not in str(error)
    assert devices() == ["cuda:1"]
    assert words in capsys.readouterr().err
    with pytest.raises(InputError, match="--devices names gpu0"):
        devices(devices=("gpu0", "gpu1"))
    monkeypatch.delenv(fault)
    assert devices() == ["cuda:0", "cuda:1"]


def test_a_failed_build_costs_only_its_own_cards(rig, host, capsys):
    rig.nvidia(vulkan=False)
    rig.arc()
    host.broken = ("cuda",)
    assert devices() == ["vulkan:0"]
    assert "no cuBLAS" in capsys.readouterr().err


def test_after_a_failed_build_come_the_other_toolkits_and_then_vulkan(rig, host):
    rig.nvidia()
    rig.nvidia()
    own = CudaToolkit((12, 4), frozenset({"86"}), Path("/usr/bin/nvcc"))
    host.tools = Toolchains(cuda=(own,))
    host.broken = ("cuda",)
    assert devices() == ["vulkan:0", "vulkan:1"]
    assert host.built == ["cuda-86"] * 3 + ["vulkan"]

    host.broken = (own,)
    said, error = setup()
    assert error is None
    assert said.index("from /usr/bin/nvcc") < said.index("from PyPI") < said.index("as cuda:0")


def test_ampere_and_ada_share_a_build(rig, host):
    rig.nvidia("NVIDIA GeForce RTX 3090", (8, 6))
    rig.nvidia("NVIDIA GeForce RTX 4090", (8, 9))
    assert devices() == ["cuda:0", "cuda:1"]
    assert host.built == ["cuda-86"]


def test_a_module_without_the_hook_serves_until_setup_has_rebuilt_it(rig, host, capsys):
    rig.nvidia()
    module = Module("cuda", "89")
    rig.install(module)
    module.manifest.write_text(json.dumps(json.loads(module.manifest.read_text()) | {"version": 1}))
    assert devices() == ["cuda:0"]
    assert host.built == []
    assert "after `evener setup`" in capsys.readouterr().err

    host.broken = ("cuda",)
    assert "is ready, as cuda:0" in setup()[0]
    host.broken = ()
    setup()
    assert is_current(module)


def test_triton_is_fetched_only_for_cards_that_it_serves(rig, host):
    rig.nvidia("Tesla P40", (6, 1))
    rig.arc()
    setup()
    assert not triton_dir().exists()
    rig.nvidia()
    setup()
    assert triton_dir().exists()


def test_a_card_is_ready_though_triton_cannot_be_fetched(rig, host, monkeypatch):
    rig.nvidia()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(downloads, "TRITON_RELEASE", "0.0.0")
    monkeypatch.setattr(prepare, "fetch_triton", downloads.fetch_triton)
    said, error = setup()
    assert error is None
    assert "Triton could not be fetched" in said and "is ready, as cuda:0" in said
    assert not triton_dir().exists()


def test_serve_gives_the_cause_and_a_remedy_that_exists_when_no_card_can_be_used(rig, host, capsys):
    rig.cuda_driver = 11040
    rig.nvidia("Tesla P40", (6, 1), vulkan=False)
    with pytest.raises(InputError, match="add --cpu-workers 1"):
        devices()
    said = capsys.readouterr().err
    assert "gpu0 (Tesla P40) cannot be used. For CUDA, update the driver to 525" in said
    assert devices(count=1) == ["cpu"]


def test_serve_names_a_card_without_a_driver_before_it_takes_the_cpu(rig, host, capsys):
    rig.arc(vulkan=False)
    assert devices() == ["cpu", "cpu"]
    said = capsys.readouterr().err
    assert "mesa-vulkan-drivers" in said and "Serving on the CPU." in said


def test_serve_uses_an_integrated_gpu_only_after_setup(rig, host, capsys):
    rig.integrated()
    assert (devices(), host.built) == (["cpu", "cpu"], [])
    assert "`evener setup` makes it usable" in capsys.readouterr().err
    setup()
    assert devices() == ["vulkan:0"]


@pytest.mark.parametrize(
    ("arguments", "built"),
    [
        ((), []),
        (("--backend", "cpu"), []),
        (("--backend", "vulkan"), ["vulkan"]),
        (("--backend", "cuda", "--arch", "86,120"), ["cuda-86", "cuda-120"]),
    ],
)
def test_without_a_card_setup_builds_what_is_named(host, arguments, built):
    assert (setup(*arguments)[1], host.built, host.tested()) == (None, built, [])


def test_architectures_that_are_named_are_tested_on_the_cards_that_have_them(rig, host):
    rig.nvidia(capability=(7, 5))
    rig.nvidia(capability=(8, 6))
    setup("--backend", "cuda", "--arch", "86,120")
    assert (sorted(host.built), host.tested()) == (["cuda-120", "cuda-86"], ["cuda:1"])


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (("--backend", "cuda"), "--arch"),
        (("--backend", "cuda", "--arch", "86,35"), "knows sm_35"),
        (("--backend", "hip", "--arch", "gfx1100"), "ROCm 6.3"),
    ],
)
def test_what_cannot_be_built_is_refused_before_any_build(host, arguments, remedy):
    error = setup(*arguments)[1]
    assert isinstance(error, InputError) and remedy in str(error)
    assert host.built == []


def test_the_probe_says_what_each_card_still_needs_and_builds_nothing(rig, host):
    rig.nvidia()
    rig.nvidia("Tesla K80", (3, 7), vulkan=False)
    rig.nvidia(capability=(7, 5), vulkan=False)
    rig.install(Module("cuda", "75"))
    said = CliRunner().invoke(app, ["probe", "--untimed", "--json"]).stdout
    assert "gpu0 (NVIDIA GeForce RTX 4090) has no back end yet" in said
    assert "gpu1 (Tesla K80) cannot be used" in said
    assert "gpu2 (" not in said and host.built == []
