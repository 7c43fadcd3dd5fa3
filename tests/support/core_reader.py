"""Runs ComfyUI core's own modules on the test writer's files: python core_reader.py COMFYUI JOB

JOB is a folder with inputs.safetensors and the files; outputs.safetensors is written beside them.
"""

import sys
from pathlib import Path


def main(comfyui, job):
    sys.path.insert(0, comfyui)
    import comfy.cli_args

    comfy.cli_args.args.cpu = True
    import comfy.ops
    import torch
    from comfy.ldm.minimax import model, vae
    from safetensors.torch import load_file, save_file

    def load(module, file, prefix):
        found = {
            k.removeprefix(prefix): t for k, t in load_file(job / f"{file}.safetensors").items() if k.startswith(prefix)
        }
        found.pop("attn.comfy_attention.config", None)  # newer than this ComfyUI
        module.load_state_dict(found)
        return module.requires_grad_(False)

    inputs, outputs = load_file(job / "inputs.safetensors"), {}
    ops = comfy.ops.mixed_precision_ops({}, torch.float32, full_precision_mm=True)
    with torch.no_grad():
        x = inputs["tokens"]
        for kind in ("bf16", "int8", "fp8", "nvfp4", "w4a4", "mxfp8"):
            block = model.DiTBlock(*inputs["sizes"].tolist(), 8, 1e-5, 1e-5, False, dtype=torch.float32, operations=ops)
            block = load(block, f"dit_{kind}", "blocks.1.")
            if kind == "w4a4":  # ComfyUI decodes the weights, since its matmul would round the activations to 4 bits
                for layer in (block.attn.qkv_proj, block.attn.out_proj, block.mlp.fc1, block.mlp.fc2):
                    layer.weight = torch.nn.Parameter(layer.weight.dequantize(), requires_grad=False)
            rope = model.rope_rotation_table(inputs["angles"], torch.float32)
            outputs[kind] = block(x.clone(), inputs["time"], [(0, len(x), 0)], rope)
        block = load(vae.TransformerBlock(2, 64), "vae", "decoder.transformer_blocks.0.")
        outputs["vae"] = block(inputs["patches"].clone())
    save_file(outputs, job / "outputs.safetensors")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
