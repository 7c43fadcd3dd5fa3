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
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps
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

EDIT_INSTRUCTION = (
    "The picture is called <Picture 1>. Rewrite the request below as one precise instruction for an image editor. Name "
    "the things to change as they look in the picture, say what they become, and list what must stay as it is. Call "
    "the picture <Picture 1>. Answer in English, with the instruction alone.\n\nRequest: "
)
ENHANCER = "qwen3.5_2b_bf16.safetensors"
HUB = "https://huggingface.co/Comfy-Org"
SMALL_SET = {
    "H3KilnEncoderLoader": "text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors",
    "H3KilnTransformerLoader": "diffusion_models/minimax_h3_image_pruned_w4a8.safetensors",
    "H3KilnVAELoader": "vae/minimax_h3_image_vae_fp16.safetensors",
}
# For core's dialog of missing models.
LINKS = {kind: f"{HUB}/MiniMax-H3-Image/resolve/main/{path}" for kind, path in SMALL_SET.items()}
LINKS["CLIPLoader"] = f"{HUB}/Qwen3.5/resolve/main/text_encoders/{ENHANCER}"
# A column's group is named for the first of these that it holds.
GROUPS = {"H3KilnVAELoader": "Models", "H3KilnSampler": "Sample", "KSampler": "Sample", "H3KilnSave": "Result"}
GROUPS |= {"H3KilnEncode": "Prompt", "CLIPTextEncode": "Prompt", "StringConcatenate": "Your words"}

# Runs in the page. A node is {id, type, title, column, values, links, models}. `room` is for their notes.
BUILD = """async ([nodes, titles]) => {
  const WIDTH = 290, GAP = 45, TOP = 250, SCREEN = [1350, 720];
  const heights = {LoadImage: 330, H3KilnSave: 400, H3KilnEncode: 290, PreviewAny: 170, StringConcatenate: 340,
                   H3KilnSampler: 470, CLIPTextEncode: 130};
  const room = {H3KilnEncode: 70, H3KilnSampler: 230, H3KilnSize: 40, H3KilnCrop: 40, H3KilnLoadFromFolder: 60,
                H3KilnEncoderLoader: 150, H3KilnTransformerLoader: 150, H3KilnVAELoader: 150, KSampler: 200};
  const graph = app.graph, bottoms = {};
  graph.clear();
  graph.id = crypto.randomUUID();  // the frontend remembers widget values by graph and node id
  for (const spec of nodes) {
    const node = LiteGraph.createNode(spec.type, spec.title ?? undefined);
    graph.add(node);
    node.h3KilnLeast = node.computeSize()[1];  // before any note
    if (spec.models.length) node.properties.models = spec.models;
    for (const [name, value] of Object.entries(spec.values)) node.widgets.find((w) => w.name === name).value = value;
    for (const [name, [from, slot]] of Object.entries(spec.links)) {
      if (!graph.getNodeById(from).connect(slot, node, node.findInputSlot(name))) throw Error(`${spec.type}.${name}`);
      await new Promise(requestAnimationFrame);
    }
  }
  const right = titles.length * (WIDTH + GAP) - GAP;
  for (const spec of nodes) {
    const node = graph.getNodeById(spec.id), top = bottoms[spec.column] ?? TOP;
    if (spec.type === "MarkdownNote") {
      node.pos = [0, 30];
      node.setSize([right, 120]);
      continue;
    }
    const height = Math.max(node.h3KilnLeast, heights[spec.type] ?? 0);
    node.pos = [spec.column * (WIDTH + GAP), top];
    node.setSize([WIDTH, height]);
    bottoms[spec.column] = top + height + GAP + (room[spec.type] ?? 0);
  }
  const bottom = Math.max(...Object.values(bottoms)) - 30;
  titles.forEach((title, column) => {
    const group = new LiteGraph.LGraphGroup(title);
    graph.add(group);
    group.pos = [column * (WIDTH + GAP) - 12, TOP - 80];
    group.size = [WIDTH + 24, bottom - TOP + 80];
  });
  const {workflow, output} = await app.graphToPrompt();
  const scale = Math.floor(100 * Math.min(1, SCREEN[0] / (right + 24), SCREEN[1] / bottom)) / 100;
  workflow.extra = {ds: {scale, offset: [Math.round(75 / scale) + 12, Math.round(110 / scale)]}};
  delete workflow.id;
  return {workflow, output};
}"""


@dataclass
class Graph:
    seed: int  # each template has its own: editing a picture with the seed that made it is reported to spoil it
    nodes: list[dict] = field(default_factory=list)

    def titles(self) -> list[str]:
        columns = range(1 + max(node["column"] for node in self.nodes))
        kinds = [{node["type"] for node in self.nodes if node["column"] == column} for column in columns]
        return [next((title for kind, title in GROUPS.items() if kind in own), "Input") for own in kinds]

    def add(self, kind: str, column: int, title: str | None = None, **inputs: object) -> tuple[int, int]:
        """Adds a node at the foot of a column and returns its first output. A tuple among `inputs` is a link."""
        named = {f"images.{key}" if key.startswith("image_") else key: value for key, value in inputs.items()}
        links = {key: value for key, value in named.items() if isinstance(value, tuple)}
        values = {key: value for key, value in named.items() if key not in links}
        node = {"id": len(self.nodes) + 1, "type": kind, "title": title, "column": column}
        urls = [LINKS[kind]] if kind in LINKS and values.get("model") != "miniature" else []
        models = [{"name": url.split("/")[-1], "url": url, "directory": url.split("/")[-2]} for url in urls]
        self.nodes.append(node | {"values": values, "links": links, "models": models})
        return len(self.nodes), 0

    def load(self, note: str, model: str | None = OFFICIAL) -> None:
        self.encoder, self.transformer, self.vae = (
            self.add(kind, 0, model=model or Path(file).name) for kind, file in SMALL_SET.items()
        )
        self.add("MarkdownNote", 0, "Read me", text=note)

    def picture(self, column: int, title: str) -> tuple[int, int]:
        return self.add("LoadImage", column, title, image="example.png")

    def encode(self, column: int, prompt: object, **inputs: object) -> tuple[int, int]:
        return self.add("H3KilnEncode", column, encoder=self.encoder, prompt=prompt, **inputs)

    def sample(self, column: int, conditioning: tuple[int, int], **inputs: object) -> tuple[int, int]:
        models = {"transformer": self.transformer, "vae": self.vae, "conditioning": conditioning}
        return self.add(
            "H3KilnSampler", column, **models, **{"seed": self.seed, "control_after_generate": "randomize"} | inputs
        )

    def size(self, column: int, **inputs: object) -> dict[str, tuple[int, int]]:
        node, _ = self.add("H3KilnSize", column, **inputs)
        return {"width": (node, 0), "height": (node, 1)}

    def save(self, column: int, images: tuple[int, int], **inputs: object) -> None:
        self.add("H3KilnSave", column, images=images, **{"filename_prefix": "h3-kiln"} | inputs)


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
        "made for about 4 to 20 megapixels. It needs no guidance or negative prompt.\n\nIf the texture "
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
    first, second, third = (g.picture(1 + number // 3, f"Picture {number}") for number in (1, 2, 3))
    prompt = "Place the subject of <Picture 2> in the scene of <Picture 1>, painted in the style of <Picture 3>."
    minor = g.add("H3KilnReference", 2, image=third, short_edge=512)
    conditioning = g.encode(3, prompt, image_1=first, image_2=second, image_3=minor)
    g.save(5, g.sample(4, conditioning, **OWN_SIZE))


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
        "A 4 megapixel draft becomes `<Picture 1>` of a 16 megapixel edit. Mute the lower **Save Image** (Ctrl+M) "
        "until "
        "you like the draft.\n\nKeep the two seeds different: reusing one is reported to over-sharpen similar models."
    )
    conditioning = g.encode(1, SCENE)
    draft = g.sample(2, conditioning, control_after_generate="fixed", **g.size(1, ratio="4:3"))
    g.save(5, draft)
    prompt = "Redraw <Picture 1> with finer, natural detail. Keep its composition, colours and lettering as they are."
    conditioning = g.encode(3, prompt, image_1=draft)
    size = g.size(3, ratio="source", megapixels=16, image=draft)
    g.save(5, g.sample(4, conditioning, seed=g.seed + 500, control_after_generate="fixed", **size))


def enhance(g: Graph, note: str, instruction: str, words: str, sees: bool = False) -> tuple[int, int]:
    g.load(
        f"{note}\n\nIt needs [`{ENHANCER}`]({LINKS['CLIPLoader']}) (4.5 GB) in `models/text_encoders`, or another "
        "model that **Generate Text** can run."
    )
    clip = g.add("CLIPLoader", 1, "Language model", clip_name=ENHANCER)
    request = g.add("StringConcatenate", 1, "Instruction, then your words", string_a=instruction, string_b=words)
    seen = {"image": g.picture(2, "Picture 1")} if sees else {}
    prompt = g.add("TextGenerate", 2, clip=clip, prompt=request, **seen)
    g.add("PreviewAny", 3, "Expanded prompt", source=prompt)
    return g.encode(3, prompt, **{"image_1": seen["image"]} if seen else {})


def expand_prompt(g: Graph) -> None:
    note = "H3-Image does best with long, complete descriptions. Here a language model writes one from your idea."
    g.save(5, g.sample(4, enhance(g, note, INSTRUCTION, "a potter's workshop at dawn"), **g.size(3)))


def expand_edit(g: Graph) -> None:
    note = "A language model looks at your picture, and turns your request into a precise instruction."
    g.save(5, g.sample(4, enhance(g, note, EDIT_INSTRUCTION, "make it winter", sees=True), **OWN_SIZE))


def small_card(g: Graph) -> None:
    g.load(
        "Comfy-Org's smallest files, 29 GB in all, for a card of 12 or 16 GB. What does not fit is streamed from RAM."
        "\n\nThey are quantised, so a seed gives another picture than the official checkpoint's.",
        None,
    )
    g.save(3, g.sample(2, g.encode(1, SCENE), **g.size(1)))


def fast_draft(g: Graph) -> None:
    g.load(
        "The first three steps run at half the side, for about 0.6 of the work. It is lossy, and the same seed "
        "composes differently.\n\nIf the picture shows specks, connect **H3 Kiln Upscaler Loader** to the Schedule."
    )
    conditioning, schedule = g.encode(1, SCENE), g.add("H3KilnSchedule", 1, draft_steps=3)
    g.save(3, g.sample(2, conditioning, schedule=schedule, **g.size(1)))


def picture_to_picture(g: Graph) -> None:
    g.load(
        "The picture is the **start**: it gets noise, and the last steps redraw it. Describe the whole result.\n\n"
        "`denoise` 0.3 keeps most of it, and 0.7 keeps little but the layout."
    )
    start = g.picture(1, "Start")
    g.save(
        3,
        g.sample(
            2, g.encode(1, "A watercolour on rough paper, in soft daylight."), start=start, denoise=0.5, **OWN_SIZE
        ),
    )


def inpaint(g: Graph) -> None:
    g.load(
        "**Paint a mask first:** right-click the picture, then *Open in Mask Editor*. Describe the whole picture as it "
        "should be.\n\nThe masked area is drawn to join its surroundings. The rest comes back exactly."
    )
    source, _ = g.picture(1, "Start and mask")
    conditioning = g.encode(1, "The same scene, with a polished brass teapot in the middle.")
    g.save(3, g.sample(2, conditioning, start=(source, 0), mask=(source, 1), **OWN_SIZE))


def outpaint(g: Graph) -> None:
    g.load(
        "Set how many pixels to add on each side, and describe the whole wider picture.\n\nThe original comes back "
        "exactly, but for its feathered edge."
    )
    padded, _ = g.add("ImagePadForOutpaint", 1, image=g.picture(1, "Start"), left=256, right=256, feathering=24)
    conditioning = g.encode(2, "A wide view of the same scene, continuing naturally on both sides.")
    g.save(4, g.sample(3, conditioning, start=(padded, 0), mask=(padded, 1), **OWN_SIZE))


def upscale_and_refine(g: Graph) -> None:
    g.load(
        "The picture is enlarged, and the last two steps redraw its fine detail. Describe what it shows.\n\nA canvas "
        "is "
        "at most 24 MP. Others report that `lcm` leaves less speckle here than `euler`."
    )
    larger = g.add("ImageScaleBy", 1, image=g.picture(1, "Picture"), upscale_method="lanczos", scale_by=2)
    conditioning, schedule = (
        g.encode(2, "A sharp, finely detailed photograph."),
        g.add("H3KilnSchedule", 2, method="lcm"),
    )
    g.save(4, g.sample(3, conditioning, start=larger, denoise=0.33, schedule=schedule, **OWN_SIZE))


def core_sampler(g: Graph, note: str) -> Callable[..., tuple[int, int]]:
    g.load(note)
    model, clip = g.add("H3KilnToModel", 1, transformer=g.transformer), g.add("H3KilnToClip", 1, encoder=g.encoder)
    positive, negative = (
        g.add("CLIPTextEncode", 1, title, clip=clip, text=text)
        for title, text in (("Prompt", SCENE), ("Unused at cfg 1", ""))
    )

    def sample(column: int, latent: tuple[int, int], **inputs: object) -> tuple[int, int]:
        settings = {"seed": g.seed, "steps": 6, "cfg": 1, "sampler_name": "euler", "scheduler": "simple"} | inputs
        samples = g.add(
            "KSampler", column, model=model, positive=positive, negative=negative, latent_image=latent, **settings
        )
        return g.add("VAEDecode", column, samples=samples, vae=g.vae)

    return sample


def ksampler(g: Graph) -> None:
    note = "Core's nodes on the pack's models. 6 steps, `euler`, `simple` and cfg 1 give the Sampler's picture."
    note += "\n\nPut core's **Load LoRA** after **To Model**."
    g.save(3, core_sampler(g, note)(2, g.add("EmptyLatentImage", 2, width=2048, height=2048)))


def two_pass_upscale(g: Graph) -> None:
    note = "A 4 MP picture is enlarged to 16 MP, and a second KSampler redraws its detail in the last two steps."
    note += "\n\nAny of core's upscalers can take the place of **Upscale Image By**."
    sample = core_sampler(g, note)
    first = sample(2, g.add("EmptyLatentImage", 2, width=2048, height=2048))
    larger = g.add("ImageScaleBy", 3, image=first, upscale_method="lanczos", scale_by=2)
    g.save(4, sample(3, g.add("VAEEncode", 3, pixels=larger, vae=g.vae), seed=g.seed + 500, steps=2, denoise=0.33))


def edit_a_folder(g: Graph) -> None:
    g.load(
        "Put the pictures in `input/photos`. Set the count beside **Run** to their number, and `number` to 1.\n\nEach "
        "result keeps its picture's name, in `output/edited`. No file is replaced."
    )
    source, _ = g.add("H3KilnLoadFromFolder", 1)
    conditioning = g.encode(
        1, "Put the product in <Picture 1> on a plain white background, with a soft shadow.", image_1=(source, 0)
    )
    g.save(3, g.sample(2, conditioning, **OWN_SIZE), name=(source, 1), filename_prefix="edited/picture")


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
        expand_edit: thumbnail(
            [tile("circle", "red", "blue", 120)], "precise\nrequest", [tile("circle", "white", "blue", 120)]
        ),
        small_card: thumbnail("12 or 16 GB", [tile("square", "red", "white")]),
        fast_draft: thumbnail(
            [tile("triangle", "yellow", "green", 12).resize((90, 90), 0)], [tile("triangle", "yellow", "green", 180)]
        ),
        picture_to_picture: thumbnail([circle.filter(ImageFilter.GaussianBlur(10))], [circle]),
        inpaint: thumbnail([masked], [half]),
        outpaint: thumbnail(
            [circle.crop((25, 25, 125, 125))], [ImageOps.expand(circle, (35, 0), circle.getpixel((0, 0)))]
        ),
        upscale_and_refine: thumbnail([tile("triangle", "white", "red", 80)], [tile("triangle", "white", "red", 200)]),
        ksampler: thumbnail("KSampler", [tile("square", "blue", "yellow")]),
        two_pass_upscale: thumbnail(
            "KSampler", [tile("square", "blue", "yellow", 70)], [tile("square", "blue", "yellow", 140)]
        ),
        edit_a_folder: thumbnail(
            three,
            [tile(*each, "white", 90) for each in (("circle", "red"), ("triangle", "black"), ("square", "yellow"))],
        ),
    }


def screenshot(page: Page) -> None:
    workflow = json.loads((ROOT / "workflows/miniature_demo.json").read_text())
    page.evaluate("(workflow) => app.loadGraphData(workflow)", workflow)
    page.evaluate("app.graph.nodes.flatMap((n) => n.widgets).find((w) => w.value === 'randomize').value = 'fixed'")
    page.evaluate(QUEUE)
    page.get_by_text("Job completed").wait_for()
    page.get_by_text("Job completed").wait_for(state="hidden")
    (ROOT / "docs/images").mkdir(exist_ok=True)
    page.screenshot(path=ROOT / "docs/images/graph.png", clip={"x": 60, "y": 96, "width": 955, "height": 740})


def main() -> None:
    folder = ROOT / "workflows"
    (folder / "api").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        base = Path(name)
        link(base / "custom_nodes/h3-kiln", ROOT)
        with (
            Server(
                comfyui_for_tests(), base, ["--cpu", "--preview-method=auto"], {"H3_KILN_CACHE_DIR": f"{name}/cache"}
            ) as server,
            open_frontend(server, 1440, 900) as page,
        ):
            for number, (describe, picture) in enumerate(thumbnails().items()):
                describe(graph := Graph(seed=1 + 1000 * number))
                saved = page.evaluate(BUILD, json.loads(json.dumps([graph.nodes, graph.titles()])))
                (folder / f"{describe.__name__}.json").write_text(json.dumps(saved["workflow"], indent=1) + "\n")
                (folder / f"api/{describe.__name__}.json").write_text(json.dumps(saved["output"], indent=1) + "\n")
                picture.save(folder / f"{describe.__name__}.jpg", quality=88)
            screenshot(page)


if __name__ == "__main__":
    main()
