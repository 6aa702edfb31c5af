import io
import os
import pickle
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from mm_encoder_graphs import BatchEncoder, CaptureConfig, VisionEncoder, load_output
from mm_encoder_graphs.integrations import batch_encoder
from tests.support.media_files import clip, noise, write_image, write_video
from tests.support.media_jobs import MODEL_TYPE
from tests.support.shards import assert_outcomes, png


@pytest.fixture
def model(checkpoint):
    return checkpoint(MODEL_TYPE)


@pytest.fixture(autouse=True)
def loads(monkeypatch):
    """The device of each encoder that has been loaded."""
    devices, load = [], VisionEncoder.from_pretrained

    def counted(model, device, **options):
        devices.append(device)
        return load(model, device, **options)

    monkeypatch.setattr(batch_encoder, "_slots", {})
    monkeypatch.setattr(VisionEncoder, "from_pretrained", counted)
    return devices


def assert_batch(out, wanted):
    assert list(out) == ["result", "error"]
    assert_outcomes(out["result"], out["error"], wanted)


def test_every_kind_of_cell_gets_its_own_outcome(model, target, tmp_path):
    device, recorder = target
    capture = CaptureConfig([128], recorder=recorder)
    encode = BatchEncoder(model, "photo", device, dtype="fp32", capture=capture)
    cells = [
        (png(0), 0),
        ({"bytes": png(1), "path": "gone.png"}, 1),
        ({"bytes": None, "path": str(write_image(tmp_path / "a.png", 2))}, 2),
        (Image.open(io.BytesIO(png(3))), 3),
        (noise(4), 4),
        ([png(5)], 5),
        (None, "the cell is empty"),
        (png(0)[:200], "cut short"),
        (str(tmp_path / "gone.png"), "No such file or directory: 'gone.png'"),
        (7, "expected a picture"),
    ]
    out = encode({"photo": [cell for cell, _ in cells], "image": []})
    assert_batch(out, [wanted for _, wanted in cells])
    assert tmp_path.name not in repr(out)
    assert model.parent.name not in repr(out)
    assert_batch(encode({"photo": []}), [])
    encode.close()


def test_the_batches_of_numpy_pandas_and_arrow(model):
    pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    encode, cells = BatchEncoder(model, device="cpu"), [png(0), None]
    for batch in (
        {"image": np.array(cells, object)},
        pd.DataFrame({"image": cells}, index=[5, 3]),
        pa.table({"image": cells}),
    ):
        assert_batch(encode(batch), [0, "the cell is empty"])
        with pytest.raises(ValueError, match=r"no column 'photo', only image$"):
            BatchEncoder(model, "photo")(batch)
    assert_batch(encode({"image": np.stack([noise(0), noise(1)])}), [0, 1])


def test_copies_on_many_threads_share_one_encoder_which_is_loaded_on_first_use(model, loads):
    encode = BatchEncoder(model, device="cpu")
    pickled = pickle.dumps(encode)
    assert not loads
    with ThreadPoolExecutor(4) as pool:
        outs = pool.map(lambda seed: pickle.loads(pickled)({"image": [png(seed)] * 3}), range(8))
        for seed, out in enumerate(outs):
            assert_batch(pickle.loads(pickle.dumps(out)), [seed] * 3)
    assert_batch(encode({"image": [png(0)]}), [0])
    assert (len(loads), pickle.dumps(encode)) == (1, pickled)
    encode.close()
    assert_batch(encode({"image": [png(0)]}), [0])
    assert len(loads) == 2


def test_each_setting_reaches_the_result(model, tmp_path):
    pytest.importorskip("av")
    batch = {"image": [png(0, 224, 224), write_video(tmp_path / "v.mp4", clip(20)).read_bytes()]}
    BatchEncoder(model, device="cpu")(batch)
    options = {"storage_dtype": "bf16", "max_pixels": 56**2, "fps": 5}
    picture, video = map(load_output, BatchEncoder(model, device="cpu", **options)(batch)["result"])
    assert (picture.embeddings.dtype, len(picture.embeddings)) == (torch.bfloat16, 4)
    assert len(video.timestamps) == 10


def test_a_checkpoint_that_was_rewritten_is_loaded_again(model, tmp_path):
    model, batch = shutil.copytree(model, tmp_path / "model"), {"image": [png(0)]}
    old = BatchEncoder(model, device="cpu")
    before = load_output(old(batch)["result"][0]).embeddings
    weights = {name: t.clone() for name, t in load_file(model / "model.safetensors").items()}
    next(t for name, t in weights.items() if name.endswith("merger.mlp.2.bias")).add_(1)
    save_file(weights, model / "model.safetensors")
    new = BatchEncoder(model, device="cpu")
    [engine] = (weakref.ref(slot.loaded.encoder.engine) for slot in batch_encoder._slots.values())
    assert pickle.dumps(new) != pickle.dumps(old)
    torch.testing.assert_close(load_output(new(batch)["result"][0]).embeddings, before + 1)
    assert engine() is None


@pytest.mark.parametrize(("device", "wanted"), [(None, 1), ("cuda", 1), ("cuda:0", "cuda:0")])
def test_a_rank_picks_a_gpu(model, monkeypatch, device, wanted):
    def stop(model, device, **options):
        raise LookupError(device)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(VisionEncoder, "from_pretrained", stop)
    with pytest.raises(LookupError) as raised:
        BatchEncoder(model, device=device)({"image": []}, 3)
    assert raised.value.args == (wanted,)


@pytest.mark.parametrize("processes", [None, 2])
def test_under_datasets_map_a_late_error_and_a_late_result_keep_their_types(model, processes):
    datasets = pytest.importorskip("datasets")
    cells = [png(0), png(1), b"text", png(2), b"", b"", png(3), png(4)]
    dataset = datasets.Dataset.from_dict({"image": [{"bytes": c, "path": None} for c in cells]})
    dataset = dataset.cast_column("image", datasets.Image(decode=False))
    encode = BatchEncoder(model, device="cpu")
    encode({"image": [png(0)]})  # the workers are forks, and must not use this process's encoder
    out = dataset.map(encode, batched=True, batch_size=2, num_proc=processes, with_rank=True)
    wanted = [0, 1, "not a supported", 2, "is empty", "is empty", 3, 4]
    assert_outcomes(out["result"], out["error"], wanted)
    decoded = dataset.select([0, 1]).cast_column("image", datasets.Image())
    assert_batch(decoded.map(encode, batched=True, remove_columns="image")[:], [0, 1])
    for unbatched in (dataset, decoded):
        with pytest.raises(ValueError, match="pass batched=True"):
            unbatched.map(encode)


@pytest.mark.parametrize(
    "options",
    [{"dtype": "int8"}, {"storage_dtype": "int8"}, {"fps": 0}, {"max_pixels": 0}, {"kernels": ""}],
)
def test_a_wrong_option_is_refused_before_any_worker_sees_it(options):
    with pytest.raises(ValueError, match=next(iter(options)).removeprefix("storage_")):
        BatchEncoder("no-such-model", **options)


def test_a_model_that_cannot_be_loaded_is_no_rows_fault(tmp_path):
    with pytest.raises(ValueError, match=r"has no config\.json"):
        BatchEncoder(os.fspath(tmp_path))({"image": [png(0)]})
