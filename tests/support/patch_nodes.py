"""A node pack for the test server, which changes a model in each of the ways that other packs do."""

import types

import comfy.lora
import comfy.sd
import comfy.utils
import folder_paths
import torch
from comfy.patcher_extension import PatcherInjection, WrappersMP

OVERRIDE = "optimized_attention_override"


def options_of(model):
    return model.model_options["transformer_options"]


def wrapping(wrapper):
    return lambda model: model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "test", wrapper)


def overriding(override):
    return lambda model: options_of(model).update({OVERRIDE: override})


def replacing(replacement, *blocks):
    def patch(model):
        for index in blocks or range(len(model.get_model_object("diffusion_model").blocks)):
            model.set_model_patch_replace(replacement, "dit", "double_block", index)

    return patch


def idle_wrapper(executor, x, timestep, context, transformer_options, **others):
    assert torch.allclose(timestep, 1000 * transformer_options["sigmas"])
    assert context.shape[1] == len(others["minimax_payload"]["text_token_tags"])
    return executor(x, timestep, context, transformer_options, **others)


def idle_attention(usual, q, k, v, heads, **others):
    assert q.shape == k.shape == v.shape and q.shape[:2] == (1, heads) and others["skip_reshape"]
    return usual(q, k, v, heads, **others)


def idle_block(arguments, extra):
    assert arguments["mod_segments"][-1][1] == len(arguments["img"]) == arguments["rope_freqs"].shape[1]
    return extra["original_block"](dict(arguments))


def halved_output(executor, *arguments, **others):
    return executor(*arguments, **others) / 2


def reversed_context(executor, x, timestep, context, *arguments, **others):
    return executor(x, timestep, context.flip(1), *arguments, **others)


def negated_values(usual, q, k, v, heads, **others):
    return usual(q, k, -v, heads, **others)


def hidden_text(usual, q, k, v, heads, mask=None, **others):
    text_rows = others["transformer_options"]["minimax_h3_layout"].segments[0][1]
    mask = q.new_zeros(1, 1, 1, k.shape[2])
    mask[..., :text_rows] = -1e4
    return usual(q, k, v, heads, mask=mask, **others)


def block_with_negated_values(arguments, extra):
    options = arguments["transformer_options"] | {OVERRIDE: negated_values}
    return extra["original_block"](arguments | {"transformer_options": options})


def block_with_other_rope(arguments, extra):
    return extra["original_block"](arguments | {"rope_freqs": -arguments["rope_freqs"]})


def hook_a_layer(executor, *arguments, **others):
    with executor.class_obj.blocks[0].mlp.register_forward_hook(lambda *_: None):
        return executor(*arguments, **others)


def load_another_models_lora(model):
    """Through the key map that ComfyUI shares between all callers who pass none, as TestBlockLora does."""
    other = torch.nn.ModuleDict({"diffusion_model": torch.nn.ModuleDict({"other": torch.nn.Linear(2, 2)})})
    other.model_config = types.SimpleNamespace(unet_config={})
    tensors = {f"diffusion_model.other.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}
    patches = comfy.lora.load_lora(tensors, comfy.lora.model_lora_keys_unet(other))
    assert list(patches) == ["diffusion_model.other.weight"]


def patch_a_third_of_qkv(model):
    """As loaders that map diffusers' to_v themselves."""
    tensors = comfy.utils.load_torch_file(folder_paths.get_full_path("loras", "blocks.safetensors"))
    third = "diffusion_model.blocks.0.attn.qkv_proj.weight", (0, 256, 128)
    model.add_patches(comfy.lora.load_lora(tensors, {"transformer.transformer_blocks.0.attn.to_v": third}, False), 1.5)


PATCHES = {
    "another model's LoRA": load_another_models_lora,
    "a third of qkv": patch_a_third_of_qkv,
    "a note": lambda model: options_of(model).update(note=torch.ones(3), a_later_key=True),
    "idle wrapper": wrapping(idle_wrapper),
    "idle attention": overriding(idle_attention),
    "idle blocks": replacing(idle_block),
    "halved output": wrapping(halved_output),
    "reversed context": wrapping(reversed_context),
    "negated values": overriding(negated_values),
    "hidden text": overriding(hidden_text),
    "skipped block": replacing(lambda arguments, extra: arguments, 1),
    "one block's values": replacing(block_with_negated_values, 0),
    "other rope": replacing(block_with_other_rope, 0),
    "hooked layer": wrapping(hook_a_layer),
    "forward": lambda model: model.add_object_patch("diffusion_model.blocks.0.mlp.forward", lambda x: x),
    "injection": lambda model: model.set_injections("test", [PatcherInjection(lambda _: None, lambda _: None)]),
    "missing part": lambda model: model.get_model_object("diffusion_model").double_blocks,
}


class TestPatch:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "change": (list(PATCHES),)}}

    def patch(self, model, change):
        model = model.clone()
        PATCHES[change](model)
        return (model,)


class TestBlockLora:
    """Gives each block a strength of its own, and leaves out all other layers. It does not call its path lora_path."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "name": ("STRING",), "strengths": ("STRING",)}}

    def load(self, model, name, strengths):
        tensors = comfy.utils.load_torch_file(folder_paths.get_full_path("loras", name))
        patches = comfy.lora.load_lora(tensors, comfy.lora.model_lora_keys_unet(model.model))
        model = model.clone()
        for index, strength in enumerate(strengths.split()):
            own = {key: patch for key, patch in patches.items() if key.startswith(f"diffusion_model.blocks.{index}.")}
            model.add_patches(own, float(strength))
        return (model,)


class TestScaledLora:
    """Doubles the up matrices before ComfyUI sees them."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "name": ("STRING",)}}

    def load(self, model, name):
        lora_path = folder_paths.get_full_path("loras", name)
        tensors = comfy.utils.load_torch_file(lora_path)
        tensors = {key: 2 * tensor if "lora_B" in key else tensor for key, tensor in tensors.items()}
        return comfy.sd.load_lora_for_models(model, None, tensors, 1, 0)[:1]


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (TestPatch, TestBlockLora, TestScaledLora)}
