import gc
import os
from functools import cache
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

# Triton reads this when a kernel is defined, so it must be set before the package is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Only the `trained` tests use the hub, in child processes that get the user's own setting back.
os.environ.setdefault("USERS_HF_HUB_OFFLINE", os.environ.get("HF_HUB_OFFLINE", "0"))
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("MM_ENCODER_GRAPHS_TUNING", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    if not torch.cuda.is_available() and find_spec("triton"):
        from tests.support.interpreter import skip_needless_work

        skip_needless_work()


@pytest.fixture(scope="session", autouse=True)
def _no_tuning_tables(tmp_path_factory):
    """Hides the user's tuning tables and profile, which would change what the tests run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MM_ENCODER_GRAPHS", raising=False)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def _quicker_garbage_collection():
    """Each `close()` collects garbage. Freezing spares it a walk over every imported object."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(model_type) is the folder of a small model that transformers wrote."""
    from tests.support import recipes, tiled_models
    from tests.support.families import Family
    from tests.support.models import tiny_model

    folders = {}

    def folder_of(model_type):
        if model_type not in folders:
            folder = folders[model_type] = tmp_path_factory.mktemp(model_type)
            if model_type in tiled_models.TILED:
                tiled_models.save(folder, model_type)
            elif model_type in recipes.RECIPES:
                Family(folder, model_type)
            else:
                tiny_model(model_type).save_pretrained(folder)
        return folders[model_type]

    return folder_of


@pytest.fixture(scope="session")
def whole_checkpoint(tmp_path_factory):
    """whole_checkpoint(model_type, ...) is a `Checkpoint` with a processor, made once."""
    from tests.support.whole_checkpoints import Checkpoint

    made = {}

    def checkpoint(model_type, **options):
        if (key := repr((model_type, options))) not in made:
            made[key] = Checkpoint(tmp_path_factory.mktemp(model_type), model_type, **options)
        return made[key]

    return checkpoint


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """family(model_type) is a `Family`, made once. Its model is shared, so edit only a copy."""
    from tests.support.families import Family

    return cache(lambda model_type: Family(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture(
    params=[("cpu", "tape"), pytest.param(("cuda", "cuda"), marks=pytest.mark.gpu)],
    ids=["tape", "cuda"],
)
def target(request):
    """(device, recorder): a test that takes this runs under both recorders."""
    return request.param


@pytest.fixture
def device(target):
    return target[0]


@pytest.fixture
def make_encoder(checkpoint, target):
    """make_encoder(model_type, kernels=, dtype=, **CaptureConfig fields), closed after the test."""
    from mm_encoder_graphs import CaptureConfig, VisionEncoder

    device, recorder = target
    made = []

    def make(model_type, kernels=None, dtype=torch.float32, **capture):
        kernels = kernels or ("triton" if device == "cuda" else "torch")
        config = CaptureConfig(**{"recorder": recorder, **capture})
        folder = checkpoint(model_type)
        made.append(VisionEncoder.from_pretrained(folder, device, dtype, kernels, config))
        return made[-1]

    yield make
    for encoder in made:
        encoder.close()


@pytest.fixture
def no_start_up_check(monkeypatch):
    """For tests that compare results themselves. On a CPU the check takes most of their time."""
    if not torch.cuda.is_available():
        for check in (
            "selection.check_candidate",
            "selection.check_kernels",
            "engine.check_graphs",
        ):
            monkeypatch.setattr(f"mm_encoder_graphs.engine.{check}", lambda *arguments: None)


@pytest.fixture
def pretend_gpu(monkeypatch):
    """pretend_gpu(90) makes the CPU choose kernels as an H100 does. The interpreter runs them."""
    from mm_encoder_graphs.kernels.flash_attention_3 import find_flash_attention_3
    from mm_encoder_graphs.kernels.target import Gpu
    from tests.support.kernels import GPUS

    def pretend(architecture):
        monkeypatch.setattr(Gpu, "of", lambda device: GPUS[architecture])

    find_flash_attention_3.cache_clear()
    yield pretend
    find_flash_attention_3.cache_clear()
