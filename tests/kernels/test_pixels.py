import pytest
import torch
import transformers

from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.engine.buffers import as_patches
from mm_encoder_graphs.kernels.pixels import write_pixels, write_pixels_reference
from mm_encoder_graphs.media.preprocess import Preprocessor
from tests.support.kernels import both_kernels, each_device_and_dtype


@each_device_and_dtype
@both_kernels(write_pixels, write_pixels_reference)
@pytest.mark.parametrize("form", ["picture", "video", "patches"])
def test_pixels_equal_the_processors_to_the_bit(device, dtype, kernel, form):
    adapter = adapter_for("qwen2_vl", {})
    generator = torch.Generator().manual_seed(0)
    video = torch.randint(256, (4, 56, 84, 3), generator=generator, dtype=torch.uint8)

    def process(**options):
        options |= {"do_resize": False, "return_tensors": "pt"}
        if form == "picture":
            return transformers.Qwen2VLImageProcessor()(video[0], **options)["pixel_values"]
        return transformers.Qwen2VLVideoProcessor()([video], **options)["pixel_values_videos"]

    data = {
        "picture": video[None, :1],
        "video": video.unflatten(0, (2, 2)),
        "patches": process(do_rescale=False, do_normalize=False).to(torch.uint8),
    }[form].to(device)
    table = Preprocessor(adapter).normalisation(is_video=False).to(device, dtype)
    wanted = process().to(device, dtype)
    out = wanted.new_full((len(wanted) + 1, wanted.shape[1]), 9)

    patches = as_patches(data, adapter.spec)
    kernel(patches, table, out[:-1])

    assert patches.data_ptr() == data.data_ptr()
    assert torch.equal(out[:-1], wanted)
    assert (out[-1] == 9).all()


@each_device_and_dtype
@pytest.mark.parametrize("start", [0, 9 * 588, 9 * 588 + 3])
def test_a_slice_of_a_buffer_is_written_in_place_and_alone(device, dtype, start):
    generator = torch.Generator().manual_seed(0)
    source = torch.randint(256, (1, 1, 1, 3, 3, 3, 1, 14, 14), generator=generator).byte()
    source, table = source.to(device), torch.randn(3, 256, generator=generator).to(device, dtype)
    actual, expected = torch.zeros(2, 20 * 588, device=device, dtype=dtype)
    write_pixels(source, table, actual[start : start + 9 * 588].view(9, 588))
    write_pixels_reference(source, table, expected[start : start + 9 * 588].view(9, 588))
    assert torch.equal(actual, expected)
