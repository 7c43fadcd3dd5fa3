"""Writes what follows from the nodes' schemas: their help pages, docs/nodes.md and additions to the frozen record.

It also writes the table of a request's settings in docs/settings.md.

.venv/bin/python scripts/reference.py
"""

import json
import re
import tempfile
from pathlib import Path

from install import ROOT, comfyui_for_tests
from server import Server, link

from h3_kiln.pipeline.request import Request

RECORD = ROOT / "tests/frozen/nodes.json"
SETTINGS = ROOT / "docs/settings.md"
WIDGETS = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
# These lists follow the machine's files.
LISTINGS = ("model", "lora", "file", "image")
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

# The settings that have another name there.
ON_THE_CANVAS = {"reference_size": "Reference's `short_edge`", "keep_unchanged": "Keep Unchanged"}

INTRODUCTION = """# Nodes

All are in the category **H3 Kiln**. `scripts/reference.py` writes this page and each node's help from the schemas.

    Encoder Loader ---> Encode (prompt, pictures) ---+
    Transformer Loader ---> [LoRA] ------------------+---> Sampler ---> IMAGE, LATENT
    VAE Loader --------------------------------------+

Node ids, input order and defaults never change; new inputs and outputs go last, and new inputs are optional.
[Templates](templates.md) has the example graphs, and says what a node shows on the canvas.
"""

NOTES = {
    "H3KilnEncoderLoader": """A loader only checks the files' headers. Weights are read when a node first needs them,
and are dropped and read again as memory requires.

`model` lists the official checkpoint, folders in the Hub's layout under `models/diffusers`, single files in
`models/text_encoders`, and the `miniature`. Nothing is downloaded, and nothing stands in for a missing model.""",
    "H3KilnTransformerLoader": """Single files are listed from `models/diffusion_models` and `models/checkpoints`.
`auto` never depends on free memory, so a seed keeps its picture.
A precision that contradicts a quantised file is an error.""",
    "H3KilnVAELoader": "Single files are listed from `models/vae`. The Sampler takes only a VAE from this loader.",
    "H3KilnEncode": """Connecting a picture opens the next socket. Deleting a link moves the later pictures up, and
the node warns if the prompt names one of them. A muted picture before another, or a `<Picture N>` with no such
picture, is an error. A new seed does not run this node again.""",
    "H3KilnSampler": """The canvas is the size rounded to multiples of 32 and raised to `min_canvas`; the result is
resized to the size asked for. For an edit, set `width` and `height` to 0. For the miniature, use 256x256 and
`min_canvas` 32.""",
    "H3KilnSchedule": "The pack's `docs/sampling.md` lists the sigmas and heads of each step count.",
    "H3KilnToModel": """The weights stay in the pack's cache, shared with the Sampler. LoRA loaders, caches, and
attention and block patches work on this model. ControlNet and model merging are refused. The pack's
`docs/core-nodes.md` has the list.""",
    "H3KilnSave": "`h3-kiln info FILE` prints a picture's record. No file is ever replaced.",
    "H3KilnLoRA": "The dialects and limits are in the pack's `docs/loras.md`.",
    "H3KilnLoadPhoto": "The pack's `docs/photos.md` says what a retouched file keeps.",
    "H3KilnKeepUnchanged": "The pack's `docs/editing.md` says how the change is found.",
    "H3KilnLoadFromFolder": "The pack's `docs/templates.md` says how a whole folder is run.",
    "H3KilnImageConditioning": "Convert puts this in the built-in node's place. `docs/convert.md` has its rules.",
    "H3KilnCluster": """It needs Ray. An address other than empty or `auto` must be listed in `H3_KILN_CLUSTER`. The
pack's `docs/cluster.md` has the set-up.""",
    "H3KilnListSampler": """ComfyUI hands the Sampler a list one item at a time, so only one worker could take it. Here
any input but `cluster` may be a list: prompts through Encode, seeds, sizes or LoRA strengths. As elsewhere in ComfyUI,
a shorter list repeats its last value. ComfyUI's Create List makes one.""",
    "H3KilnSize": """At 16 megapixels these are MiniMax's own sizes: 4096x4096, 4736x3552, 5024x3360, 5472x3072 and
6272x2688. Rounding to 32 can change the ratio slightly. For a source's exact size, leave this node out and set the
Sampler's `width` and `height` to 0.""",
    "H3KilnCrop": """Connect `image` to Encode's `image_1` and `crop` to Stitch, and set the Sampler's `width` and
`height` to 0. The model never sees the mask, so the prompt has to name what changes.

The cut-out is the mask's bounding box plus the margin, widened to 32 pixels and 4:1 where the picture allows. Spots
that lie far apart each get one. To paint a mask, right-click Load Photo and choose Open in Mask Editor.""",
    "H3KilnStitch": """With `blend`, a mask value between 0 and 1 blends by that much.
The source's alpha is kept. The feather does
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
                names = template.get("names") or [f"{template['prefix']}{index}" for index in range(template["max"])]
                entry |= {"type": kind, "tooltip": options.get("tooltip"), "options": names}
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


def row(*cells: object) -> str:
    return "| " + " | ".join(str(cell or "").replace("<", "&lt;").replace("|", "\\|") for cell in cells) + " |"


def shown(default: object) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    return "" if default == "" else f"`{default}`"


def section(name: str, node: dict) -> str:
    lines = [f"`{name}`. {node['description']}", "", "| Input | Takes | Default | Meaning |", "|---|---|---|---|"]
    for entry in inputs(node):
        label = f"`{entry['name']}`"
        default = shown(entry.get("default", ""))
        if "template" in entry:
            label = f"`{entry['name']}.{entry['options'][0]}` to `{entry['options'][-1]}`"
        if not default and entry["optional"]:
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


def settings_table(nodes: dict[str, dict]) -> str:
    lines = ["| Setting | Takes | Default | On the canvas | Meaning |", "|---|---|---|---|---|"]
    for name, schema in Request.described().items():
        entry = {"type": schema["type"].upper()}
        if "enum" in schema:
            entry = {"type": "COMBO", "options": schema["enum"]}
        elif "minimum" in schema:
            entry |= {"min": schema["minimum"], "max": schema["maximum"]}
        having = [node for node in nodes.values() if any(each["name"] == name for each in inputs(node))]
        places = ON_THE_CANVAS.get(name) or ", ".join(node["display_name"].removeprefix("H3 Kiln ") for node in having)
        lines.append(row(f"`{name}`", takes(entry), shown(schema["default"]), places, schema["description"]))
    return "\n".join(lines) + "\n"


def pages(nodes: dict[str, dict]) -> dict[Path, str]:
    sections = {name: f"# {node['display_name']}\n\n{section(name, node)}" for name, node in nodes.items()}
    helps = {ROOT / f"web/docs/{name}.md": re.sub(r"(?m)(^\|.*\n)+", as_list, text) for name, text in sections.items()}
    reference = INTRODUCTION + "".join(f"\n#{text}" for text in sections.values())
    settings = re.sub(r"(?m)^\| Setting \|.*\n(\|.*\n)*", lambda _: settings_table(nodes), SETTINGS.read_text())
    return {ROOT / "docs/nodes.md": reference, SETTINGS: settings} | helps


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
