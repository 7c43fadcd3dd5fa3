"""A workflow for ComfyUI's built-in H3-Image nodes, in the API's form and the canvas's."""

from running import PROMPT, node

DIT, ENCODER, VAE = (f"builtin/minimax_h3_image_{part}.safetensors" for part in ("pruned", "encoder", "vae"))
LORA = "builtin.safetensors"
SAMPLING = {"seed": 11, "steps": 6, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
OUTPUTS = {"UNETLoader": ["MODEL"], "LoraLoaderModelOnly": ["MODEL"], "CLIPLoader": ["CLIP"], "VAELoader": ["VAE"]}
OUTPUTS |= {"LoadImage": ["IMAGE", "MASK"], "MiniMaxH3ImageConditioning": ["CONDITIONING", "LATENT"], "SaveImage": []}
OUTPUTS |= {"ConditioningZeroOut": ["CONDITIONING"], "KSampler": ["LATENT"], "VAEDecode": ["IMAGE"]}


def api(edit=True):
    picture = {"images.image_2": ["5", 0]} if edit else {}
    links = {"model": ["4", 0], "positive": ["6", 0], "negative": ["7", 0], "latent_image": ["6", 1]}
    return {
        "1": node("UNETLoader", unet_name=DIT, weight_dtype="default"),
        "2": node("CLIPLoader", clip_name=ENCODER, type="minimax", device="default"),
        "3": node("VAELoader", vae_name=VAE),
        "4": node("LoraLoaderModelOnly", model=["1", 0], lora_name=LORA, strength_model=0.5),
        "5": node("LoadImage", image="builtin.png"),
        "6": node(
            "MiniMaxH3ImageConditioning", clip=["2", 0], vae=["3", 0], **picture, prompt=PROMPT, width=96, height=64
        ),
        "7": node("ConditioningZeroOut", conditioning=["6", 0]),
        "8": node("KSampler", **links, **SAMPLING),
        "9": node("VAEDecode", samples=["8", 0], vae=["3", 0]),
        "10": node("SaveImage", images=["9", 0], filename_prefix="builtin"),
    }


def canvas(graph):
    nodes, links = [], []
    for index, (key, each) in enumerate(graph.items()):
        inputs, values = [], []
        for name, value in each["inputs"].items():
            if isinstance(value, list):
                kind = OUTPUTS[graph[value[0]]["class_type"]][value[1]]
                links.append([len(links) + 1, int(value[0]), value[1], int(key), len(inputs), kind])
                inputs.append({"name": name, "type": kind, "link": len(links)})
            else:
                values += [value, *["fixed"] * (name == "seed")]
        place = {
            "pos": [100 + 340 * (index // 3), 150 + 280 * (index % 3)],
            "size": [300, 200],
            "flags": {},
            "order": index,
        }
        nodes.append(
            {
                "id": int(key),
                "type": each["class_type"],
                "inputs": inputs,
                "widgets_values": values,
                "mode": 0,
                "properties": {},
            }
            | place
        )
    for each in nodes:
        each["outputs"] = [
            {"name": kind, "type": kind, "links": [link[0] for link in links if link[1:3] == [each["id"], slot]]}
            for slot, kind in enumerate(OUTPUTS[each["type"]])
        ]
    return {
        "last_node_id": len(nodes),
        "last_link_id": len(links),
        "nodes": nodes,
        "links": links,
        "groups": [],
        "version": 0.4,
    }


def install(server, files):
    """Its files, in that ComfyUI's folders."""
    import torch
    from api_tools import noise
    from comfy_files import save

    links = {
        f"diffusion_models/{DIT}": files.dit_as("bf16")[0],
        f"text_encoders/{ENCODER}": files.encoder_as("int8")[0],
    }
    links |= {f"vae/{VAE}": files.vae, "text_encoders/builtin/minimax_h3_tokenizer": files.folder / "tokenizer"}
    for name, target in links.items():
        (link := server.base / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        link.exists() or link.symlink_to(target)
    matrices = {"lora_A": torch.linspace(-1, 1, 512)[None], "lora_B": torch.linspace(-1, 1, 256)[:, None]}
    save(
        server.base / "models/loras" / LORA,
        {f"diffusion_model.blocks.0.mlp.fc2.{side}.weight": t for side, t in matrices.items()},
    )
    server.upload(noise(64, 64), "builtin.png")
    return [server.base / "models" / name for name in links][:3]
