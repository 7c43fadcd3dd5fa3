"""Writes workflows/: each template as ComfyUI's own frontend saves it, its API form and its thumbnail; and the
README's screenshot.

.venv/bin/python scripts/templates.py
"""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from browser import QUEUE, open_frontend
from install import ROOT, comfyui_for_tests
from PIL import Image, ImageDraw, ImageFont
from playwright.sync_api import Page
from server import Server, link
from shapes import Scene

OFFICIAL = "MiniMaxAI/MiniMax-H3-Image"
INSTRUCTION = (
    "Rewrite the idea below as one paragraph of 150 to 250 words that describes the finished picture to someone who "
    "cannot see it. Say what the medium and style are, what is in the picture and where, what things are made of, "
    "where the light comes from, the colours, and the viewpoint. Keep everything that the idea asks for. Put any "
    "lettering in double quotes, exactly as given. Describe only what can be seen. Answer in English, with the "
    "paragraph alone.\n\nIdea: "
)
SCENE = (
    "A photograph of a potter's workshop in the early morning. A row of freshly glazed celadon bowls stands on a worn "
    "oak bench in the foreground, with a brick kiln out of focus behind it. Low sunlight comes from a window on the "
    'left and catches the dust in the air. A slate on the wall reads "Firing at noon" in chalk. Eye level, 50 mm lens.'
)
OWN_SIZE = {"width": 0, "height": 0}

# Runs in the page. A node is {id, type, title, column, values, links}; room is left for the text that ours show.
BUILD = """async (nodes) => {
  const WIDTH = 340, GAP = 50, TOP = 130;
  const heights = {LoadImage: 330, SaveImage: 440, MarkdownNote: 150, H3KilnEncode: 330, PreviewAny: 220,
                   StringConcatenate: 380, H3KilnSampler: 420};
  const room = {H3KilnEncode: 90, H3KilnSampler: 260, H3KilnSize: 45, H3KilnCrop: 45};
  const graph = app.graph, bottoms = {};
  graph.clear();
  graph.id = crypto.randomUUID();  // the frontend remembers widget values by graph and node id
  for (const spec of nodes) {
    const node = LiteGraph.createNode(spec.type, spec.title ?? undefined);
    graph.add(node);
    for (const [name, value] of Object.entries(spec.values)) node.widgets.find((w) => w.name === name).value = value;
    for (const [name, [from, slot]] of Object.entries(spec.links)) {
      if (!graph.getNodeById(from).connect(slot, node, node.findInputSlot(name))) throw Error(`${spec.type}.${name}`);
      await new Promise(requestAnimationFrame);
    }
  }
  for (const spec of nodes) {
    const node = graph.getNodeById(spec.id), top = bottoms[spec.column] ?? TOP;
    const height = Math.max(node.computeSize()[1], heights[spec.type] ?? 0);
    node.pos = [100 + spec.column * (WIDTH + GAP), top];
    node.setSize([spec.type === "SaveImage" ? 400 : WIDTH, height]);
    bottoms[spec.column] = top + height + GAP + (room[spec.type] ?? 0);
  }
  const {workflow, output} = await app.graphToPrompt();
  const right = 520 + Math.max(...nodes.map((spec) => spec.column)) * (WIDTH + GAP);
  const scale = Math.min(1, 1580 / right, 820 / Math.max(...Object.values(bottoms)));
  const offset = [Math.round(90 / scale) - 100, Math.round(150 / scale) - TOP];
  workflow.extra = {ds: {scale: Math.round(scale * 100) / 100, offset}};
  delete workflow.id;
  return {workflow, output};
}"""


@dataclass
class Graph:
    nodes: list[dict] = field(default_factory=list)

    def add(self, kind: str, column: int, title: str | None = None, **inputs: object) -> tuple[int, int]:
        """Adds a node at the foot of a column and returns its first output. A tuple among `inputs` is a link."""
        named = {f"images.{key}" if key.startswith("image_") else key: value for key, value in inputs.items()}
        links = {key: value for key, value in named.items() if isinstance(value, tuple)}
        values = {key: value for key, value in named.items() if key not in links}
        node = {"id": len(self.nodes) + 1, "type": kind, "title": title, "column": column}
        self.nodes.append(node | {"values": values, "links": links})
        return len(self.nodes), 0

    def load(self, note: str, model: str = OFFICIAL) -> None:
        self.encoder = self.add("H3KilnEncoderLoader", 0, model=model)
        self.transformer = self.add("H3KilnTransformerLoader", 0, model=model)
        self.vae = self.add("H3KilnVAELoader", 0, model=model)
        self.add("MarkdownNote", 0, "Read me", text=note)

    def picture(self, column: int, title: str) -> tuple[int, int]:
        return self.add("LoadImage", column, title, image="example.png")

    def encode(self, column: int, prompt: object, **inputs: object) -> tuple[int, int]:
        return self.add("H3KilnEncode", column, encoder=self.encoder, prompt=prompt, **inputs)

    def sample(self, column: int, conditioning: tuple[int, int], **inputs: object) -> tuple[int, int]:
        models = {"transformer": self.transformer, "vae": self.vae, "conditioning": conditioning}
        return self.add(
            "H3KilnSampler", column, **models, **{"seed": 1, "control_after_generate": "randomize"} | inputs
        )

    def size(self, column: int, **inputs: object) -> dict[str, tuple[int, int]]:
        node, _ = self.add("H3KilnSize", column, **inputs)
        return {"width": (node, 0), "height": (node, 1)}

    def save(self, column: int, images: tuple[int, int]) -> None:
        self.add("SaveImage", column, images=images, filename_prefix="h3-kiln")


def miniature_demo(g: Graph) -> None:
    g.load(
        "The **miniature** is a stand-in that shows the pipeline working, not H3-Image's quality. It needs no "
        "download.\n\nIt draws one *circle*, *square* or *triangle* in *red*, *green*, *blue*, *yellow*, *white* or "
        "*black*, at 256x256 with `min_canvas` 32.",
        "miniature",
    )
    conditioning = g.encode(1, "a red circle on a blue background")
    g.save(3, g.sample(2, conditioning, width=256, height=256, min_canvas=32))


def text_to_image(g: Graph) -> None:
    g.load(
        "Describe the whole picture: subject, setting, light, viewpoint, and any lettering in quotes.\n\nThe model is "
        "made for about 4 to 20 megapixels. There are no steps, guidance or negative prompt to set.\n\nIf the texture "
        "looks harsh, turn on `soft_start`."
    )
    conditioning = g.encode(1, SCENE)
    g.save(3, g.sample(2, conditioning, **g.size(1)))


def edit(g: Graph) -> None:
    g.load(
        "Load a picture and say what should change. The prompt calls it `<Picture 1>`.\n\nWith `width` and `height` at "
        "0, the result has the picture's own size."
    )
    prompt = "Turn <Picture 1> into a snowy winter evening. Keep the subject, its pose and the framing as they are."
    g.save(4, g.sample(3, g.encode(2, prompt, image_1=g.picture(1, "Picture 1")), **OWN_SIZE))


def several_references(g: Graph) -> None:
    g.load(
        "Each connected socket opens another, up to 16. The prompt calls them `<Picture 1>`, `<Picture 2>` and so on."
        "\n\nA full-size reference costs as much as the picture itself. **Reference** shrinks a minor one, or shows it "
        "to the text encoder only."
    )
    first, second, third = (g.picture(1, f"Picture {number}") for number in (1, 2, 3))
    prompt = "Place the subject of <Picture 2> in the scene of <Picture 1>, painted in the style of <Picture 3>."
    minor = g.add("H3KilnReference", 2, image=third, short_edge=512)
    conditioning = g.encode(2, prompt, image_1=first, image_2=second, image_3=minor)
    g.save(4, g.sample(3, conditioning, **OWN_SIZE))


def masked_edit(g: Graph) -> None:
    g.load(
        "**Paint a mask first:** right-click the picture, then *Open in Mask Editor*.\n\nThe model sees the mask's "
        "surroundings, as `<Picture 1>`, so describe the change to that part. Outside the mask the picture keeps its "
        "exact values."
    )
    source, _ = g.picture(1, "Picture and mask")
    cut, _ = g.add("H3KilnCrop", 1, image=(source, 0), mask=(source, 1))
    prompt = "Make the object in the middle of <Picture 1> polished brass. Keep everything else as it is."
    edited = g.sample(3, g.encode(2, prompt, image_1=(cut, 0)), **OWN_SIZE)
    g.save(4, g.add("H3KilnStitch", 4, image=edited, crop=(cut, 1), feather=16, match_colour=True))


def batch(g: Graph) -> None:
    g.load(
        "Four pictures from one encoding, in the working memory of one.\n\nThey use `seed`, `seed + 1` and so on. To "
        "remake one alone, enter its seed and set `batch_size` to 1."
    )
    conditioning = g.encode(1, SCENE)
    g.save(3, g.sample(2, conditioning, batch_size=4, **g.size(1, ratio="3:2")))


def second_pass(g: Graph) -> None:
    g.load(
        "A 4 megapixel draft becomes `<Picture 1>` of a 16 megapixel edit. Mute the last **Save Image** (Ctrl+M) until "
        "you like the draft.\n\nKeep the two seeds different: reusing one is reported to over-sharpen similar models."
    )
    conditioning = g.encode(1, SCENE)
    draft = g.sample(2, conditioning, control_after_generate="fixed", **g.size(1, ratio="4:3"))
    g.save(2, draft)
    prompt = "Redraw <Picture 1> with finer, natural detail. Keep its composition, colours and lettering as they are."
    conditioning = g.encode(3, prompt, image_1=draft)
    size = g.size(3, ratio="source", megapixels=16, image=draft)
    g.save(5, g.sample(4, conditioning, seed=1000, control_after_generate="fixed", **size))


def expand_prompt(g: Graph) -> None:
    g.load(
        "H3-Image does best with long, complete descriptions. Here a language model writes one from your idea.\n\nIt "
        "needs a model that **Generate Text** can run, in `models/text_encoders`: for example `qwen3.5_2b_bf16` from "
        "`Comfy-Org/Qwen3.5`."
    )
    clip = g.add("CLIPLoader", 1, "Language model", clip_name="qwen3.5_2b_bf16.safetensors")
    idea = "a potter's workshop at dawn"
    request = g.add("StringConcatenate", 1, "Instruction, then your idea", string_a=INSTRUCTION, string_b=idea)
    prompt = g.add("TextGenerate", 2, clip=clip, prompt=request)
    g.add("PreviewAny", 2, "Expanded prompt", source=prompt)
    conditioning = g.encode(3, prompt)
    g.save(5, g.sample(4, conditioning, **g.size(3)))


def tile(shape: str, colour: str, ground: str, side: int = 150) -> Image.Image:
    pixels = (Scene(shape, colour, ground).render().permute(1, 2, 0) * 255).to(torch.uint8)
    return Image.fromarray(pixels.numpy()).resize((side, side), Image.Resampling.LANCZOS)


def thumbnail(*stages: str | list[Image.Image]) -> Image.Image:
    """A diagram, not a sample of any model's work: words or tiles, with arrows between them."""
    sheet = Image.new("RGB", (512, 512), (32, 34, 38))
    pen = ImageDraw.Draw(sheet)
    for index, stage in enumerate(stages):
        x = 512 * (2 * index + 1) // (2 * len(stages))
        if index:
            edge = 512 * index // len(stages)
            pen.polygon([(edge - 10, 240), (edge + 12, 256), (edge - 10, 272)], "#aaa")
        if isinstance(stage, str):
            pen.text((x, 256), stage, "#eee", ImageFont.load_default(30), anchor="mm", align="center")
            continue
        y = 256 - sum(each.height + 8 for each in stage) // 2 + 4
        for each in stage:
            sheet.paste(each, (x - each.width // 2, y))
            y += each.height + 8
    return sheet


def thumbnails() -> dict[Callable[[Graph], None], Image.Image]:
    circle, masked = tile("circle", "red", "blue"), tile("circle", "red", "blue")
    ImageDraw.Draw(masked).rectangle((75, 20, 130, 130), outline="white", width=3)
    half = circle.copy()
    half.paste(tile("circle", "yellow", "blue").crop((75, 0, 150, 150)), (75, 0))
    three = [
        tile("circle", "red", "blue", 90),
        tile("triangle", "black", "white", 90),
        tile("square", "yellow", "black", 90),
    ]
    return {
        miniature_demo: thumbnail("a red circle\non a blue\nbackground", [circle]),
        text_to_image: thumbnail("prompt", [tile("triangle", "yellow", "green")]),
        edit: thumbnail([circle], [tile("circle", "yellow", "blue")]),
        several_references: thumbnail(three, [tile("triangle", "yellow", "blue")]),
        masked_edit: thumbnail([masked], [half]),
        batch: thumbnail("one prompt", [tile(shape, "white", "red", 90) for shape in ("circle", "square", "triangle")]),
        second_pass: thumbnail([tile("square", "green", "white", 100)], [tile("square", "green", "white", 200)]),
        expand_prompt: thumbnail("idea", "long\nprompt", [tile("circle", "white", "green", 120)]),
    }


def screenshot(page: Page) -> None:
    workflow = json.loads((ROOT / "workflows/miniature_demo.json").read_text())
    page.evaluate("(workflow) => app.loadGraphData(workflow)", workflow)
    page.evaluate("app.graph.nodes.flatMap((n) => n.widgets).find((w) => w.value === 'randomize').value = 'fixed'")
    page.evaluate(QUEUE)
    page.get_by_text("Job completed").wait_for()
    page.get_by_text("Job completed").wait_for(state="hidden")
    (ROOT / "docs/images").mkdir(exist_ok=True)
    page.screenshot(path=ROOT / "docs/images/graph.png", clip={"x": 64, "y": 96, "width": 1536, "height": 600})


def main() -> None:
    folder = ROOT / "workflows"
    (folder / "api").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        base = Path(name)
        link(base / "custom_nodes/h3-kiln", ROOT)
        with (
            Server(comfyui_for_tests(), base, ["--cpu", "--preview-method=auto"]) as server,
            open_frontend(server) as page,
        ):
            for describe, picture in thumbnails().items():
                describe(graph := Graph())
                saved = page.evaluate(BUILD, json.loads(json.dumps(graph.nodes)))
                (folder / f"{describe.__name__}.json").write_text(json.dumps(saved["workflow"], indent=1) + "\n")
                (folder / f"api/{describe.__name__}.json").write_text(json.dumps(saved["output"], indent=1) + "\n")
                picture.save(folder / f"{describe.__name__}.jpg", quality=88)
            screenshot(page)


if __name__ == "__main__":
    main()
