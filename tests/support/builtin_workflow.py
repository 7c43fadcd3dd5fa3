"""Workflows for ComfyUI's built-in H3-Image nodes, shaped like its own templates, in both saved forms."""

import random
import uuid

from running import PROMPT, node

DIT, ENCODER, VAE = (f"builtin/minimax_h3_image_{part}.safetensors" for part in ("pruned", "encoder", "vae"))
ENHANCER = "qwen3.5_9b_w4a8_gptq.safetensors"
LORA = "builtin.safetensors"
SAMPLING = {"seed": 11, "steps": 6, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
CONDITIONING = "MiniMaxH3ImageConditioning"
# Each node's outputs, and its widgets with the value that the canvas keeps in one that is linked.
KINDS = {
    "UNETLoader": (["MODEL"], {"unet_name": "", "weight_dtype": "default"}),
    "UnetLoaderGGUF": (["MODEL"], {"unet_name": ""}),
    "CLIPLoader": (["CLIP"], {"clip_name": "", "type": "minimax", "device": "default"}),
    "CLIPLoaderGGUF": (["CLIP"], {"clip_name": "", "type": "minimax"}),
    "VAELoader": (["VAE"], {"vae_name": ""}),
    "LoraLoader": (["MODEL", "CLIP"], {"lora_name": "", "strength_model": 1, "strength_clip": 1}),
    "LoadImage": (["IMAGE", "MASK"], {"image": ""}),
    "RepeatImageBatch": (["IMAGE"], {"amount": 1}),
    CONDITIONING: (["CONDITIONING", "LATENT"], {"prompt": "", "width": 0, "height": 0}),
    "CLIPTextEncode": (["CONDITIONING"], {"text": ""}),
    "CLIPSetLastLayer": (["CLIP"], {"stop_at_clip_layer": -1}),
    "ConditioningZeroOut": (["CONDITIONING"], {}),
    "KSampler": (["LATENT"], {"seed": 0, "control_after_generate": "fixed", **SAMPLING}),
    "VAEDecode": (["IMAGE"], {}),
    "SaveImage": ([], {"filename_prefix": ""}),
    "PrimitiveStringMultiline": (["STRING"], {"value": ""}),
    "TextGenerateV2": (["STRING"], {"prompt": ""}),
    "JsonExtractString": (["STRING"], {"json_string": "", "key": ""}),
    "ComfySwitchNode": (["*"], {"switch": False}),
    "PreviewAny": (["STRING"], {}),
    "Reroute": (["*"], {}),
    "SetNode": (["*"], {"Constant": ""}),
    "GetNode": (["*"], {"Constant": ""}),
}

# The two nodes that the test's ComfyUI is too old for, and the enhancer's model, which it cannot load.
STAND_INS = f"""
import json, nodes, server, sys
from comfy_api.latest import ComfyExtension, io

load_clip = nodes.CLIPLoader.load_clip
nodes.CLIPLoader.load_clip = lambda self, clip_name, **rest: (
    ("a language model",) if clip_name == {ENHANCER!r} else load_clip(self, clip_name, **rest)
)


async def small_references(app):
    # A single file states no limits, so each reference would be enlarged to 1024 pixels, which takes a CPU long.
    (module,) = [each for name, each in sys.modules.items() if name.endswith(".engine.pictures.references")]
    module.EdgeLimits.__init__.__defaults__ = (64, 128, 64, 64)


server.PromptServer.instance.app.on_startup.append(small_references)


class Conditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls):
        pictures = io.Autogrow.TemplatePrefix(io.Image.Input("image"), "image_", min=0, max=100)
        inputs = [io.Clip.Input("clip"), io.Vae.Input("vae", optional=True)]
        inputs += [io.String.Input("prompt", multiline=True, dynamic_prompts=True)]
        inputs += [io.Int.Input(side, default=0, min=0, max=16384) for side in ("width", "height")]
        inputs += [io.Autogrow.Input("images", pictures, optional=True)]
        return io.Schema({CONDITIONING!r}, inputs=inputs, outputs=[io.Conditioning.Output(), io.Latent.Output()])

    @classmethod
    def execute(cls, **_):
        raise RuntimeError("The built-in conditioning node was left in the graph.")


class Enhancer(io.ComfyNode):
    @classmethod
    def define_schema(cls):
        inputs = [io.Clip.Input("clip"), io.String.Input("prompt", multiline=True)]
        return io.Schema("TextGenerateV2", inputs=inputs, outputs=[io.String.Output()])

    @classmethod
    def execute(cls, clip, prompt, **_):
        assert clip == "a language model"
        return io.NodeOutput(json.dumps({{"expanded_caption": prompt + " on a blue background"}}))


class StandIns(ComfyExtension):
    async def get_node_list(self):
        return [Conditioning, Enhancer]


async def comfy_entrypoint():
    return StandIns()
"""


def api(edit=True, enhancer=False, **conditioning):
    """With the enhancer on, its loader comes first, and it turns "a red circle" into PROMPT."""
    graph = {}
    inputs = {"clip": ["4", 1], "vae": ["3", 0], "prompt": PROMPT, "width": 96, "height": 64}
    if edit:
        inputs["images.image_2"] = ["5", 0]
    if enhancer:
        inputs["prompt"] = ["16", 0]
        graph = {
            "11": node("CLIPLoader", clip_name=ENHANCER, type="minimax", device="default"),
            "12": node("PrimitiveStringMultiline", value="a red circle"),
            "13": node("TextGenerateV2", clip=["11", 0], prompt=["12", 0]),
            "14": node("JsonExtractString", json_string=["13", 0], key="expanded_caption"),
            "15": node("ComfySwitchNode", on_false=["12", 0], on_true=["14", 0], switch=True),
            "16": node("PreviewAny", source=["15", 0]),
        }
    links = {"model": ["4", 0], "positive": ["6", 0], "negative": ["7", 0], "latent_image": ["6", 1]}
    return graph | {
        "1": node("UNETLoader", unet_name=DIT, weight_dtype="default"),
        "2": node("CLIPLoader", clip_name=ENCODER, type="minimax", device="default"),
        "3": node("VAELoader", vae_name=VAE),
        "4": node("LoraLoader", model=["1", 0], clip=["2", 0], lora_name=LORA, strength_model=0.5, strength_clip=1),
        "5": node("LoadImage", image="builtin.png"),
        "6": node(CONDITIONING, **inputs | conditioning),
        "7": node("ConditioningZeroOut", conditioning=["6", 0]),
        "8": node("KSampler", **links, **SAMPLING),
        "9": node("VAEDecode", samples=["8", 0], vae=["3", 0]),
        "10": node("SaveImage", images=["9", 0], filename_prefix="builtin"),
    }


def canvas(graph, seed=0):
    """In tight columns, and with its nodes and links in a random order."""
    nodes, links = {}, []
    for index, (key, each) in enumerate(graph.items()):
        outputs, widgets = KINDS[each["class_type"]]
        given = {name: value for name, value in each["inputs"].items() if not isinstance(value, list)}
        nodes[key] = {
            "id": int(key),
            "type": each["class_type"],
            "pos": [100 + 440 * (index // 4), 150 + 370 * (index % 4)],
            "size": [400, 330],
            "flags": {},
            "order": index,
            "mode": 0,
            "inputs": [],
            "outputs": [{"name": kind, "type": kind, "links": []} for kind in outputs],
            "properties": {},
            "widgets_values": list((widgets | given).values()),
        }
    for key, each in graph.items():
        for name, value in each["inputs"].items():
            if isinstance(value, list):
                output = nodes[value[0]]["outputs"][value[1]]
                sockets = nodes[key]["inputs"]
                links.append([len(links) + 1, int(value[0]), value[1], int(key), len(sockets), output["type"]])
                output["links"].append(len(links))
                sockets.append({"name": name, "type": socket_type(name, output["type"]), "link": len(links)})
                if name in KINDS[each["class_type"]][1]:
                    sockets[-1]["widget"] = {"name": name}
    rng = random.Random(seed)
    return {
        "last_node_id": max(map(int, graph)),
        "last_link_id": len(links),
        "nodes": rng.sample(list(nodes.values()), len(nodes)),
        "links": rng.sample(links, len(links)),
        "groups": [{"title": "All", "bounding": [80, 80, 440 * (len(graph) // 4 + 1), 1540]}],
        "version": 0.4,
    }


def socket_type(name, linked):
    return {"model": "MODEL", "clip": "CLIP", "vae": "VAE", "source": "*"}.get(name, linked)


def by_id(graph, number):
    return next(each for each in graph["nodes"] if each["id"] == number)


def as_subgraph(workflow, shown):
    """All but Save Image goes into a subgraph. `shown` are (node id, widget, value) to set on its node instead."""
    keys = "id", "origin_id", "origin_slot", "target_id", "target_slot", "type"
    links = [dict(zip(keys, link, strict=True)) for link in workflow["links"]]
    save = by_id(workflow, 10)
    picture = next(link for link in links if link["target_id"] == 10)
    picture["target_id"] = -20
    inputs = []
    for slot, (number, widget, _) in enumerate(shown):
        sockets, kind = by_id(workflow, number)["inputs"], "COMBO" if widget.endswith("_name") else "STRING"
        links.append(dict(zip(keys, (100 + slot, -10, slot, number, len(sockets), kind), strict=True)))
        sockets.append({"name": widget, "type": kind, "widget": {"name": widget}, "link": 100 + slot})
        inputs.append({"id": uuid_for(slot), "name": f"{widget}_{slot}", "type": kind, "linkIds": [100 + slot]})
    definition = {
        "id": uuid_for(1000),
        "version": 1,
        "name": "Text to image",
        "state": {"lastGroupId": 1, "lastNodeId": 50, "lastLinkId": 200, "lastRerouteId": 0},
        "revision": 0,
        "config": {},
        "inputNode": {"id": -10, "bounding": [-200, 600, 128, 200]},
        "outputNode": {"id": -20, "bounding": [2400, 600, 128, 68]},
        "inputs": inputs,
        "outputs": [{"id": uuid_for(999), "name": "IMAGE", "type": "IMAGE", "linkIds": [picture["id"]]}],
        "widgets": [],
        "nodes": [each for each in workflow["nodes"] if each is not save],
        "groups": workflow["groups"],
        "links": links,
    }
    outer = save | {"id": 50, "type": definition["id"], "pos": [100, 150], "inputs": []}
    outer["outputs"] = [{"name": "IMAGE", "type": "IMAGE", "links": [200]}]
    outer["widgets_values"] = [value for *_, value in shown]
    save |= {"pos": [600, 150], "inputs": [{"name": "images", "type": "IMAGE", "link": 200}]}
    return {
        "last_node_id": 50,
        "last_link_id": 200,
        "nodes": [save, outer],
        "links": [[200, 50, 0, 10, 0, "IMAGE"]],
        "groups": [],
        "definitions": {"subgraphs": [definition]},
        "version": 0.4,
    }


def uuid_for(number):
    return str(uuid.UUID(int=number, version=4))


def text_to_image(seed=0):
    """As ComfyUI's template: a subgraph with the enhancer on, whose files and prompt are set from outside."""
    graph = api(edit=False, enhancer=True)
    shown = [(12, "value", "a red circle"), (1, "unet_name", DIT), (2, "clip_name", ENCODER), (3, "vae_name", VAE)]
    shown.append((11, "clip_name", ENHANCER))
    for number, widget, _ in shown:
        graph[str(number)]["inputs"][widget] = "stale"
    del graph["5"]
    return as_subgraph(canvas(graph, seed), shown)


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
    server.upload(noise(64, 48), "builtin.png")
    return [server.base / "models" / name for name in links][:3]
