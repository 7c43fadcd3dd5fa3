"""The templates: their nodes, and the column that each node stands in. Needs only the standard library."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

OFFICIAL = "MiniMaxAI/MiniMax-H3-Image"
HUB = "https://huggingface.co/Comfy-Org"
ENHANCER = f"{HUB}/Qwen3.5/resolve/main/text_encoders/qwen3.5_2b_bf16.safetensors"
SMALL_SET = {
    "H3KilnEncoderLoader": "text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors",
    "H3KilnTransformerLoader": "diffusion_models/minimax_h3_image_pruned_w4a8.safetensors",
    "H3KilnVAELoader": "vae/minimax_h3_image_vae_fp16.safetensors",
}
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
PORTRAIT = (
    "A photograph of an old potter at her wheel, with clay up to her wrists and a grey linen apron. Soft daylight "
    "comes from the right, and shelves of unfired jugs are out of focus behind her. Waist up, 85 mm lens."
)
OWN_SIZE = {"width": 0, "height": 0}


class Output(NamedTuple):
    node: int
    slot: int = 0

    def at(self, slot: int) -> "Output":
        """Another output of the same node."""
        return Output(self.node, slot)


@dataclass
class Node:
    id: int
    type: str
    title: str | None
    values: dict[str, object] = field(default_factory=dict)
    links: dict[str, Output] = field(default_factory=dict)
    properties: dict[str, object] = field(default_factory=dict)


@dataclass
class Graph:
    """Nodes get their ids in the order that they are added, and programs that use an API form rely on those."""

    seed: int
    nodes: list[Node] = field(default_factory=list)
    columns: list[list[int]] = field(default_factory=list)

    def add(self, kind: str, title: str | None = None, **inputs: object) -> Output:
        """Add a node, and return its first output."""
        node = Node(len(self.nodes) + 1, kind, title)
        for name, value in inputs.items():
            if isinstance(value, Output):
                node.links[name] = value
            else:
                node.values[name] = value
        self.nodes.append(node)
        return Output(node.id)

    def properties(self, node: Output) -> dict[str, object]:
        return self.nodes[node.node - 1].properties

    def offer_download(self, loader: Output, url: str) -> None:
        """Give ComfyUI's dialog of missing models a link."""
        path = PurePosixPath(url)
        self.properties(loader)["models"] = [{"name": path.name, "url": url, "directory": path.parent.name}]

    def arrange(self, *columns: list[Output]) -> None:
        self.columns = [[output.node for output in column] for column in columns]

    def start(self, *paragraphs: str, model: str | None = OFFICIAL) -> None:
        """Add the three loaders and the Read me. With no `model`, they load Comfy-Org's smallest files."""
        loaders = []
        for kind, file in SMALL_SET.items():
            loader = self.add(kind, model=model or PurePosixPath(file).name)
            if model is None:
                self.offer_download(loader, f"{HUB}/MiniMax-H3-Image/resolve/main/{file}")
            loaders.append(loader)
        self.encoder, self.transformer, self.vae = loaders
        read_me = self.add("MarkdownNote", "Read me", text="\n\n".join(paragraphs))
        self.properties(read_me)["h3_kiln_read_me"] = True

    def picture(self, title: str) -> Output:
        return self.add("LoadImage", title, image="example.png")

    def encode(self, prompt: str | Output, *pictures: Output) -> Output:
        sockets = {f"images.image_{number}": picture for number, picture in enumerate(pictures, 1)}
        return self.add("H3KilnEncode", encoder=self.encoder, prompt=prompt, **sockets)

    def sample(self, conditioning: Output, **inputs: object) -> Output:
        usual = {"transformer": self.transformer, "seed": self.seed, "control_after_generate": "randomize"}
        return self.add("H3KilnSampler", vae=self.vae, conditioning=conditioning, **usual | inputs)

    def save(self, images: Output, filename_prefix: str = "h3-kiln", **inputs: object) -> Output:
        return self.add("H3KilnSave", images=images, filename_prefix=filename_prefix, **inputs)

    def list_of(self, title: str, items: list[Output]) -> Output:
        return self.add("CreateList", title, **{f"inputs.input{index}": item for index, item in enumerate(items)})


@dataclass(frozen=True)
class Template:
    job: str
    seed: int  # each has its own: editing a picture with the seed that made it is reported to spoil it
    describe: Callable[[Graph], None]

    @property
    def title(self) -> str:
        """Its file's name, which is all that ComfyUI's search for templates reads."""
        return f"{self.job} (MiniMax H3)"

    def graph(self) -> Graph:
        graph = Graph(self.seed)
        self.describe(graph)
        return graph


TEMPLATES: dict[str, Template] = {}  # by the name of the API form


def template(job: str, seed: int) -> Callable[[Callable[[Graph], None]], None]:
    def register(describe: Callable[[Graph], None]) -> None:
        TEMPLATES[describe.__name__] = Template(job, seed, describe)

    return register


@template("Start here", seed=1)
def miniature_demo(graph: Graph) -> None:
    graph.start(
        "**Press Run.** This needs no download: the *miniature* is a stand-in that shows the nodes working, not "
        "H3-Image's quality. For the real model, open *Text to image*.",
        "It draws one circle, square or triangle in red, green, blue, yellow, white or black, at 256x256.",
        model="miniature",
    )
    encode = graph.encode("a red circle on a blue background")
    sampler = graph.sample(encode, width=256, height=256, min_canvas=32)
    save = graph.save(sampler)
    graph.arrange([graph.encoder], [graph.transformer, graph.vae, encode], [sampler], [save])


def _from_text(graph: Graph) -> None:
    encode = graph.encode(SCENE)
    size = graph.add("H3KilnSize")
    sampler = graph.sample(encode, width=size, height=size.at(1))
    save = graph.save(sampler)
    graph.arrange([graph.transformer, graph.encoder], [graph.vae, encode, size], [sampler], [save])


@template("Text to image", seed=1001)
def text_to_image(graph: Graph) -> None:
    graph.start(
        "Describe the whole picture: subject, setting, light, viewpoint, and any lettering in quotes. The model is "
        "made for 4 to 20 megapixels, with no guidance or negative prompt.",
        "**batch_size** gives several seeds at once. For a quicker, lossy draft, add *H3 Kiln Schedule* with "
        "**draft_steps** 3. If the texture looks harsh, turn on **soft_start**.",
    )
    _from_text(graph)


@template("Small graphics card", seed=9001)
def small_card(graph: Graph) -> None:
    graph.start(
        "Text to image with Comfy-Org's smallest files, 29 GB in all, for a card of 12 or 16 GB. What does not fit is "
        "streamed from RAM.",
        "They are quantised, so a seed gives another picture than the official checkpoint's. Any other template can "
        "load them too.",
        model=None,
    )
    _from_text(graph)


@template("Edit a picture", seed=2001)
def edit(graph: Graph) -> None:
    graph.start(
        "Load a picture and say what should change. The prompt calls it **\\<Picture 1>**. With **width** and "
        "**height** at 0, the result has the picture's own size.",
        "The whole picture is drawn again. To keep the rest exactly, add *H3 Kiln Keep Unchanged*, or open *Retouch a "
        "photo*.",
    )
    picture = graph.picture("Picture 1")
    prompt = "Turn <Picture 1> into a snowy winter evening. Keep the subject, its pose and the framing as they are."
    encode = graph.encode(prompt, picture)
    sampler = graph.sample(encode, **OWN_SIZE)
    save = graph.save(sampler)
    graph.arrange([graph.encoder, picture], [graph.transformer, graph.vae, encode], [sampler], [save])


@template("Combine pictures", seed=3001)
def several_references(graph: Graph) -> None:
    graph.start(
        "Each connected socket opens another, up to 16. The prompt calls them **\\<Picture 1>**, "
        "**\\<Picture 2>** and so on.",
        "A full-size reference costs as much as the picture itself. *Reference* shrinks a minor one, or shows it to "
        "the text encoder only.",
    )
    first, second, third = [graph.picture(f"Picture {number}") for number in (1, 2, 3)]
    minor = graph.add("H3KilnReference", image=third, short_edge=512)
    prompt = "Place the subject of <Picture 2> in the scene of <Picture 1>, painted in the style of <Picture 3>."
    encode = graph.encode(prompt, first, second, minor)
    sampler = graph.sample(encode, **OWN_SIZE)
    save = graph.save(sampler)
    graph.arrange(
        [first, third], [graph.encoder, second, minor], [graph.transformer, graph.vae, encode], [sampler], [save]
    )


@template("Retouch a photo", seed=18001)
def retouch_a_photo(graph: Graph) -> None:
    graph.start(
        "**Paint a mask first:** right-click the photo, then *Open in Mask Editor*. The model sees the mask's "
        "surroundings as **\\<Picture 1>**, so describe the change to that part.",
        "Outside the mask every pixel keeps its bits, and the file keeps its depth, profile, alpha and credits. Spots "
        "that lie far apart are each done on their own.",
    )
    photo = graph.add("H3KilnLoadPhoto", "Photo and mask", image="example.png")
    crop = graph.add("H3KilnCrop", image=photo, mask=photo.at(1))
    prompt = "Make the object in the middle of <Picture 1> polished brass. Keep everything else as it is."
    encode = graph.encode(prompt, crop)
    sampler = graph.sample(encode, **OWN_SIZE)
    stitch = graph.add("H3KilnStitch", image=sampler, crop=crop.at(1), feather=16, match_colour=True)
    save = graph.save(stitch, photo=photo.at(2))
    graph.arrange([photo], [graph.encoder, crop], [graph.transformer, graph.vae, encode], [sampler], [stitch], [save])


@template("Restyle a picture", seed=11001)
def picture_to_picture(graph: Graph) -> None:
    graph.start(
        "The picture is the **start**: it gets noise, and the last steps redraw it. Describe the whole result. "
        "**denoise** 0.3 keeps most of it, and 0.7 little but the layout.",
        "To redraw only a part, paint a mask on the picture and connect it to the Sampler's **mask**.",
    )
    picture = graph.picture("Start")
    encode = graph.encode("A watercolour on rough paper, in soft daylight.")
    sampler = graph.sample(encode, start=picture, denoise=0.5, **OWN_SIZE)
    save = graph.save(sampler)
    graph.arrange([graph.encoder, picture], [graph.transformer, graph.vae, encode], [sampler], [save])


@template("Extend a picture", seed=13001)
def outpaint(graph: Graph) -> None:
    graph.start(
        "Outpainting: set how many pixels to add on each side, and describe the whole wider picture.",
        "The original comes back exactly, but for its feathered edge.",
    )
    picture = graph.picture("Start")
    padded = graph.add("ImagePadForOutpaint", image=picture, left=256, right=256, feathering=24)
    encode = graph.encode("A wide view of the same scene, continuing naturally on both sides.")
    sampler = graph.sample(encode, start=padded, mask=padded.at(1), **OWN_SIZE)
    save = graph.save(sampler)
    graph.arrange([picture], [graph.encoder, padded], [graph.transformer, graph.vae, encode], [sampler], [save])


@template("Upscale for print", seed=19001)
def enlarge_for_print(graph: Graph) -> None:
    graph.start(
        "The photo is enlarged, and the last two steps redraw its fine detail in tiles. A 12 MP phone photo becomes 48 "
        "MP, or 68x51 cm at 300 dpi. The limit is 256 MP.",
        "Each tile gets the same prompt, so describe the kind of picture and not its subject. The file keeps the "
        "photo's profile and credits.",
    )
    photo = graph.add("H3KilnLoadPhoto", "Photo", image="example.png")
    larger = graph.add("ImageScaleBy", image=photo, upscale_method="lanczos", scale_by=2)
    encode = graph.encode("A sharp, finely detailed photograph.")
    schedule = graph.add("H3KilnSchedule", method="lcm", tile_size=2048)
    sampler = graph.sample(encode, start=larger, denoise=0.33, schedule=schedule, **OWN_SIZE)
    save = graph.save(sampler, photo=photo.at(2))
    graph.arrange([photo], [graph.encoder, larger, schedule], [graph.transformer, graph.vae, encode], [sampler], [save])


@template("Edit a folder", seed=17001)
def edit_a_whole_folder(graph: Graph) -> None:
    graph.start(
        "Put the pictures in ComfyUI's **input/photos**, and **press Run once**. Each result keeps its picture's name, "
        "in **output/edited**.",
        "Pictures that have a result there are skipped, so Run also carries on after Cancel. At the end, *Load From "
        "Folder* lists those that failed.",
    )
    folder = graph.add("H3KilnLoadFromFolder", whole_folder=True, control_after_generate="fixed")
    encode = graph.encode("Remove the dust and scratches from <Picture 1>. Keep everything else as it is.", folder)
    sampler = graph.sample(encode, **OWN_SIZE)
    save = graph.save(sampler, "edited/picture", name=folder.at(1), photo=folder.at(2))
    graph.arrange([graph.encoder, folder], [graph.transformer, graph.vae, encode], [sampler], [save])


@template("Expand a prompt", seed=7001)
def expand_prompt(graph: Graph) -> None:
    file = PurePosixPath(ENHANCER).name
    graph.start(
        "H3-Image does best with long, complete descriptions. Here a language model writes one from your idea.",
        f"It needs **{file}** (4.5 GB) in **models/text_encoders**, or another model that *Generate Text* can run.",
    )
    clip = graph.add("CLIPLoader", "Language model", clip_name=file)
    graph.offer_download(clip, ENHANCER)
    idea = "a potter's workshop at dawn"
    request = graph.add("StringConcatenate", "Instruction, then your words", string_a=INSTRUCTION, string_b=idea)
    prompt = graph.add("TextGenerate", clip=clip, prompt=request)
    graph.properties(prompt)["h3_kiln_successor"] = "TextGenerateV2"
    preview = graph.add("PreviewAny", "Expanded prompt", source=prompt)
    encode = graph.encode(prompt)
    size = graph.add("H3KilnSize")
    sampler = graph.sample(encode, width=size, height=size.at(1))
    save = graph.save(sampler)
    graph.arrange(
        [clip, request],
        [graph.encoder, prompt],
        [graph.vae, encode, preview],
        [graph.transformer, size],
        [sampler],
        [save],
    )


@template("Compare strengths", seed=20001)
def compare_lora_strengths(graph: Graph) -> None:
    graph.start(
        "Choose a LoRA. Two prompts are each drawn at three strengths with one seed, and laid out on a labelled sheet.",
        "ComfyUI pairs the two lists item by item, so each has six. Strength 0 is the model without the LoRA.",
    )
    first = graph.add("PrimitiveStringMultiline", "First prompt", value=SCENE)
    second = graph.add("PrimitiveStringMultiline", "Second prompt", value=PORTRAIT)
    strengths = [graph.add("PrimitiveFloat", f"Strength {n}", value=value) for n, value in enumerate((0, 0.5, 1), 1)]
    prompt_list = graph.list_of("Prompts", [first, first, first, second, second, second])
    strength_list = graph.list_of("Strengths", [*strengths, *strengths])
    lora = graph.add("H3KilnLoRA", transformer=graph.transformer, strength=strength_list)
    encode = graph.encode(prompt_list)
    sampler = graph.sample(encode, transformer=lora, control_after_generate="fixed")
    sheet = graph.add("H3KilnSheet", images=sampler, columns=3)
    save = graph.save(sheet, "compare/sheet")
    graph.arrange(
        [first, second, *strengths],
        [graph.encoder, prompt_list, strength_list, graph.transformer],
        [graph.vae, encode, lora],
        [sampler],
        [sheet],
        [save],
    )


@template("With KSampler", seed=15001)
def ksampler(graph: Graph) -> None:
    graph.start(
        "ComfyUI's own nodes on the pack's models. 6 steps, **euler**, **simple** and cfg 1 give the same picture as "
        "*H3 Kiln Sampler*.",
        "Put ComfyUI's *Load LoRA* after *To Model*.",
    )
    model = graph.add("H3KilnToModel", transformer=graph.transformer)
    clip = graph.add("H3KilnToClip", encoder=graph.encoder)
    positive = graph.add("CLIPTextEncode", "Prompt", clip=clip, text=SCENE)
    negative = graph.add("CLIPTextEncode", "Unused at cfg 1", clip=clip, text="")
    latent = graph.add("EmptyLatentImage", width=2048, height=2048)
    settings = {"seed": graph.seed, "steps": 6, "cfg": 1, "sampler_name": "euler", "scheduler": "simple"}
    sampler = graph.add("KSampler", model=model, positive=positive, negative=negative, latent_image=latent, **settings)
    decode = graph.add("VAEDecode", samples=sampler, vae=graph.vae)
    save = graph.save(decode)
    graph.arrange(
        [graph.encoder],
        [graph.transformer, clip],
        [model, positive, negative, latent],
        [graph.vae, sampler],
        [decode],
        [save],
    )
