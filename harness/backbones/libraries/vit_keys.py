"""Convert the state dict keys of the original ViT implementations: DINO, DINOv2, DINOv3, MAE and timm."""

import re

from harness.backbones.checkpoints.weight_file import StateDict

# transformers has no converter for these key formats. Each original key maps to the keys that transformers' model
# families use for the same weight. The first one that exists in the target module is used.
TOP_LEVEL_KEY_MAP = {
    "cls_token": ("embeddings.cls_token",),
    "mask_token": ("embeddings.mask_token",),
    "register_tokens": ("embeddings.register_tokens",),
    "storage_tokens": ("embeddings.register_tokens",),
    "pos_embed": ("embeddings.position_embeddings",),
    "patch_embed.proj": ("embeddings.patch_embeddings.projection", "embeddings.patch_embeddings"),
    "norm": ("layernorm", "norm"),
}
BLOCK_LIST_NAMES = ("encoder.layer", "layers", "model.layer", "layer")
BLOCK_KEY_MAP = {
    "norm1": ("norm1", "layernorm_before"),
    "norm2": ("norm2", "layernorm_after"),
    "attn.q": ("attention.q_proj", "attention.attention.query"),
    "attn.k": ("attention.k_proj", "attention.attention.key"),
    "attn.v": ("attention.v_proj", "attention.attention.value"),
    "attn.proj": ("attention.o_proj", "attention.output.dense"),
    "ls1.gamma": ("layer_scale1.lambda1",),
    "ls2.gamma": ("layer_scale2.lambda1",),
    "mlp.fc1": ("mlp.fc1", "mlp.up_proj", "intermediate.dense"),
    "mlp.fc2": ("mlp.fc2", "mlp.down_proj", "output.dense"),
    "mlp.w1": ("mlp.gate_proj",),
    "mlp.w2": ("mlp.up_proj",),
    "mlp.w3": ("mlp.down_proj",),
}
FUSED_PROJECTIONS = {"attn.qkv.": ("attn.q.", "attn.k.", "attn.v."), "mlp.w12.": ("mlp.w1.", "mlp.w2.")}
VIT_FAMILIES = ("vit", "vit_mae", "vit_msn", "ijepa", "dinov2", "dinov2_with_registers", "dinov3_vit")


def _remove_chunk_index(key: str) -> str:
    """Convert blocks.1.5 (block 5, in chunk 1) to blocks.5. DINOv2 groups its blocks into chunks for training."""
    return re.sub(r"^blocks\.\d+\.(?=\d+\.)", "blocks.", key)


def convert_block_chunks(model_keys: set[str], state: StateDict) -> StateDict:
    if "cls_token" not in state:
        return state
    model_key_map = {_remove_chunk_index(key): key for key in model_keys}
    return {model_key_map.get(_remove_chunk_index(key), key): tensor for key, tensor in state.items()}


def flatten_vit_state(state: StateDict) -> StateDict:
    """Remove the chunk indices from the keys, and multiply DINOv3's attention biases by their `bias_mask`."""
    if "cls_token" not in state:
        return dict(state)
    state = {_remove_chunk_index(key): tensor for key, tensor in state.items()}
    for key in [key for key in state if key.endswith(".bias_mask")]:
        state[key.removesuffix("_mask")] = state[key.removesuffix("_mask")] * state.pop(key)
    return state


def convert_original_vit_keys(model_keys: set[str], state: StateDict) -> StateDict:
    converted_state = {}
    for key, tensor in flatten_vit_state(state).items():
        fused_name = next((name for name in FUSED_PROJECTIONS if name in key), None)
        split_keys = [key.replace(fused_name, name) for name in FUSED_PROJECTIONS[fused_name]] if fused_name else [key]
        for split_key, split_tensor in zip(
            split_keys, tensor.chunk(len(split_keys)) if fused_name else [tensor], strict=True
        ):
            if model_key := next((name for name in _list_candidate_keys(split_key) if name in model_keys), None):
                converted_state[model_key] = split_tensor
            # An all-zero slice of a fused bias has no effect, so it is dropped if the model has no key for it.
            elif not (fused_name and split_key.endswith(".bias") and not split_tensor.any()):
                converted_state[split_key] = split_tensor
    return converted_state


def _list_candidate_keys(key: str) -> list[str]:
    key_map, prefixes = TOP_LEVEL_KEY_MAP, [""]
    if block_match := re.fullmatch(r"blocks\.(\d+)\.(.*)", key):
        key_map, key = BLOCK_KEY_MAP, block_match[2]
        prefixes = [f"{list_name}.{block_match[1]}." for list_name in BLOCK_LIST_NAMES]
    stem = key.removesuffix(".weight").removesuffix(".bias")
    return [prefix + new_stem + key.removeprefix(stem) for prefix in prefixes for new_stem in key_map.get(stem, ())]
