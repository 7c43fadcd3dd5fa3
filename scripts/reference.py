"""Writes what follows from the nodes' schemas: their help pages, docs/nodes.md, and additions to the frozen record.

.venv/bin/python scripts/reference.py
"""

import json
import re
import tempfile
from pathlib import Path

from install import ROOT, comfyui_for_tests
from server import Server, link

RECORD = ROOT / "tests/frozen/nodes.json"
WIDGETS = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
# These lists follow the machine's files.
LISTINGS = ("model", "lora", "file")
ORDER = (
    "EncoderLoader",
    "TransformerLoader",
    "VAELoader",
    "LoRA",
    "Encode",
    "Sampler",
    "Save",
    "Schedule",
    "Reference",
    "Size",
    "Crop",
)

INTRODUCTION = """# Nodes

All are in the category **H3 Kiln**. `scripts/reference.py` writes this page and each node's help from the schemas.

    Encoder Loader ---> Encode (prompt, pictures) ---+
    Transformer Loader ---> [LoRA] ------------------+---> Sampler ---> IMAGE, LATENT
    VAE Loader --------------------------------------+

A node shows its stage while it works, then what it used, any warnings, or its error. That text is not saved with the
workflow. Node ids, input order and defaults never change; new inputs and outputs go last, and new inputs are optional.

## Templates

They are under **Templates** in ComfyUI, by the name of the pack's folder. `workflows/api/` has each one's API form.

| Template | What it does |
|---|---|
| `miniature_demo` | Draws a shape with the embedded stand-in. Needs no download |
| `text_to_image` | A prompt to a 4 MP picture on the official checkpoint |
| `edit` | An instruction edit, at the source's size |
| `several_references` | Three pictures, one of them shrunk to save tokens |
| `masked_edit` | Changes only what is masked |
| `batch` | Four seeds from one encoding |
| `second_pass` | A 4 MP draft becomes Picture 1 of a 16 MP edit |
| `fast_draft` | Three of the six steps at half the side |
| `picture_to_picture`, `inpaint`, `outpaint`, `upscale_and_refine` | Start from a picture; see
[sampling](sampling.md) |
| `edit_a_folder` | One edit for each picture in a folder, saved under its name |
| `ksampler`, `two_pass_upscale` | Core's KSampler on the pack's models |
| `small_card` | Comfy-Org's smallest files, with links for ComfyUI's dialog of missing models |
| `expand_prompt`, `expand_edit` | A language model writes the prompt. Validated, but never run with a language model |

The others are tested with the miniature at small sizes.
"""

NOTES = {
    "H3KilnEncoderLoader": """A loader only checks the files' headers. Weights are read when a node first needs them,
and are dropped and read again as memory requires.

`model` lists the official checkpoint, folders in the Hub's layout under `models/diffusers`, single files in
`models/text_encoders`, and the `miniature`. Nothing is downloaded, and nothing stands in for a missing model.""",
    "H3KilnTransformerLoader": """Single files are listed from `models/diffusion_models` and `models/checkpoints`.
`auto` never depends on free
memory, so a seed keeps its picture. A precision that contradicts a quantised file is an error.""",
    "H3KilnVAELoader": "Single files are listed from `models/vae`. The Sampler takes only a VAE from this loader.",
    "H3KilnEncode": """Connecting a picture opens the next socket. Deleting a link moves the later pictures up, and
the node warns if the prompt names one of them. A muted picture before another, or a `<Picture N>` with no such
picture, is an error. A new seed does not run this node again.""",
    "H3KilnSampler": """The canvas is the size rounded to multiples of 32 and raised to `min_canvas`; the result is
resized to the size asked for. For an edit, set `width` and `height` to 0. For the miniature, use 256x256 and
`min_canvas` 32.""",
    "H3KilnSchedule": "The pack's `docs/sampling.md` lists the sigmas and heads of each step count.",
    "H3KilnToModel": """The weights stay in the pack's cache, shared with the Sampler. Core's Load LoRA works on this
model. Attention and block patches, ControlNet and model merging are errors that name the patch.""",
    "H3KilnSave": "`h3-kiln info FILE` prints a picture's record. No file is ever replaced.",
    "H3KilnLoRA": "The dialects and limits are in the pack's `docs/model-files.md`.",
    "H3KilnCluster": """It needs Ray. An address other than empty or `auto` must be listed in `H3_KILN_CLUSTER`. The
pack's `docs/cluster.md` has the set-up.""",
    "H3KilnListSampler": """ComfyUI hands the Sampler a list one item at a time, so only one worker could take it. Here
any input but `cluster` may be a list: prompts through Encode, seeds, sizes or LoRA strengths. As elsewhere in ComfyUI,
a shorter list repeats its last value. Core's Create List makes one.""",
    "H3KilnSize": """At 16 megapixels these are the makers' own sizes: 4096x4096, 4736x3552, 5024x3360, 5472x3072 and
6272x2688. Rounding to 32 can change the ratio slightly. For a source's exact size, leave this node out and set the
Sampler's `width` and `height` to 0.""",
    "H3KilnCrop": """Connect `image` to Encode's `image_1` and `crop` to Stitch, and set the Sampler's `width` and
`height` to 0. The model never sees the mask, so the prompt has to name what changes.

The cut-out is the mask's bounding box plus the margin, widened to 32 pixels and 4:1 where the picture allows. It takes
one picture and one mask of the same size. To paint a mask, right-click Load Image and choose Open in Mask Editor.""",
    "H3KilnStitch": """A mask value between 0 and 1 blends by that much. The source's alpha is kept. The feather does
not run along the picture's border, and narrows for a patch too small to hold it.

`match_colour` fits a gain and an offset for each channel, so it needs a margin, and keeps a colour change that was
asked for inside the mask. An edit of another shape than the cut-out is refused.""",
}


def ours(object_info: dict) -> dict[str, dict]:
    first = [f"H3Kiln{name}" for name in (*ORDER, "Stitch")]
    names = sorted(name for name in object_info if name.startswith("H3Kiln"))
    return {name: object_info[name] for name in dict.fromkeys([*first, *names]) if name in object_info}


def inputs(node: dict) -> list[dict]:
    """In the frontend's order, which is that of a saved workflow's values."""
    found = []
    for group in ("required", "optional"):
        for name in node["input_order"].get(group, []):
            kind, options = node["input"][group][name]
            entry = {"name": name, "type": kind, "optional": group == "optional", **options}
            if template := options.get("template"):
                ((kind, options),) = (each for part in template["input"].values() for each in part.values())
                entry |= {"type": kind, "tooltip": options.get("tooltip"), "options": template["names"]}
            if name in LISTINGS:
                entry.pop("options", None)
            found.append(entry)
    return found


def record(node: dict) -> dict:
    kept = ("name", "type", "optional", "default", "min", "max", "options", "control_after_generate")
    return {
        "inputs": [{key: each[key] for key in kept if key in each} for each in inputs(node)],
        "outputs": node["output"],
    }


def breaks(frozen: dict, current: dict) -> list[str]:
    """How the `current` record would break a workflow that was saved under the `frozen` one."""
    problems = []
    for name, old in frozen.items():
        if not (new := current.get(name)):
            problems.append(f"{name} is gone")
            continue
        if new["outputs"][: len(old["outputs"])] != old["outputs"]:
            problems.append(f"{name}: its outputs changed")
        if len(new["inputs"]) < len(old["inputs"]):
            problems.append(f"{name}: an input is gone")
        for before, after in zip(old["inputs"], new["inputs"], strict=False):
            same = all(before.get(key) == after.get(key) for key in ("name", "default", "control_after_generate"))
            same &= set(before["type"].split(",")) <= set(after["type"].split(","))
            wider = after.get("min", 0) <= before.get("min", 0) and after.get("max", 0) >= before.get("max", 0)
            wider &= set(before.get("options", [])) <= set(after.get("options", []))
            if not (same and wider and after["optional"] >= before["optional"]):
                problems.append(f"{name}: {before['name']} moved, changed or narrowed")
        for added in new["inputs"][len(old["inputs"]) :]:
            if not added["optional"] or (added["type"] in WIDGETS and "default" not in added):
                problems.append(f"{name}: the new input {added['name']} must be optional, with a default")
    return problems


def takes(entry: dict) -> str:
    if entry["type"] == "COMBO":
        return ", ".join(f"`{option}`" for option in entry.get("options", [])) or "a name from the list"
    if "min" in entry and "max" in entry:
        return f"{entry['min']} to {'2^64-1' if entry['max'] == 2**64 - 1 else entry['max']}"
    words = {"STRING": "text", "BOOLEAN": "on or off", "*": "anything"}
    return words.get(entry["type"]) or " or ".join(f"`{kind}`" for kind in entry["type"].split(","))


def section(name: str, node: dict) -> str:
    def row(*cells: object) -> str:
        return "| " + " | ".join(str(cell or "").replace("<", "&lt;").replace("|", "\\|") for cell in cells) + " |"

    lines = [f"`{name}`. {node['description']}", "", "| Input | Takes | Default | Meaning |", "|---|---|---|---|"]
    for entry in inputs(node):
        label = f"`{entry['name']}`"
        default = entry.get("default", "")
        if "template" in entry:
            label = f"`{entry['name']}.{entry['options'][0]}` to `{entry['options'][-1]}`"
        if isinstance(default, bool):
            default = "on" if default else "off"
        elif default != "":
            default = f"`{default}`"
        elif entry["optional"]:
            default = "none"
        lines.append(row(label, takes(entry), default, entry.get("tooltip")))
    if node["output"]:
        lines += ["", "| Output | Type | Meaning |", "|---|---|---|"]
        outputs = zip(node["output_name"], node["output"], node["output_tooltips"], strict=True)
        lines += [row(f"`{label}`", f"`{kind}`", tooltip) for label, kind, tooltip in outputs]
    return "\n".join([*lines, *(["", NOTES[name]] if name in NOTES else [])]) + "\n"


def as_list(table: re.Match[str]) -> str:
    """A table is wider than the frontend's side panel."""
    (title, *_), _, *rows = (
        [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in table[0].splitlines()
    )
    items = (
        f"- {name}: {meaning} ({takes}{''.join(f'; default {each}' for each in default if each)})"
        for name, takes, *default, meaning in rows
    )
    return "\n".join([f"## {title}s", "", *items, ""])


def pages(nodes: dict[str, dict]) -> dict[Path, str]:
    sections = {name: f"# {node['display_name']}\n\n{section(name, node)}" for name, node in nodes.items()}
    helps = {ROOT / f"web/docs/{name}.md": re.sub(r"(?m)(^\|.*\n)+", as_list, text) for name, text in sections.items()}
    return {ROOT / "docs/nodes.md": INTRODUCTION + "".join(f"\n#{text}" for text in sections.values())} | helps


def main() -> None:
    with tempfile.TemporaryDirectory() as base:
        link(Path(base, "custom_nodes/h3-kiln"), ROOT)
        with Server(comfyui_for_tests(), Path(base), ["--cpu"]) as server:
            nodes = ours(server.get("/object_info"))
    current = {name: record(node) for name, node in nodes.items()}
    if problems := breaks(json.loads(RECORD.read_text()) if RECORD.exists() else {}, current):
        raise SystemExit("\n".join(["Saved workflows would break, so nothing was written:", *problems]))
    for path, text in (pages(nodes) | {RECORD: json.dumps(current, indent=1) + "\n"}).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


if __name__ == "__main__":
    main()
