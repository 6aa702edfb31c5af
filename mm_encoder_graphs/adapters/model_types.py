"""The supported model types, by the top-level `model_type` of a checkpoint's config."""

from . import idefics3, qwen2_5_vl, qwen2_vl, qwen3_vl, siglip

MODEL_TYPES = {
    record.name: record
    for family in (qwen2_vl, qwen2_5_vl, qwen3_vl, idefics3, siglip)
    for record in family.RECORDS
}
