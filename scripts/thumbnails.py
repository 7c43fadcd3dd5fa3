"""The templates' thumbnails: diagrams of what each does. They are drawn here, and are no model's work."""

from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

SIDE = 512
FINE = 4  # scenes are drawn this much larger, for smooth edges
SUMMER = {"sky": "#8ecdf0", "hill": "#62a653", "sun": "#ffd94a", "wall": "#f4ead5", "roof": "#c2452d"}
WINTER = {"sky": "#2c3a66", "hill": "#e8eef7", "sun": "#f2f2e4", "wall": "#b9a98c", "roof": "#ffffff"}
DUSK = {"sky": "#f2a65e", "hill": "#6b4a7d", "sun": "#fff0c2", "wall": "#f4ead5", "roof": "#3d2b56"}


def scene(width: int = 190, height: int = 190, colours: dict[str, str] = SUMMER, house: bool = True) -> Image.Image:
    """A house on a hill. A wider scene shows more of the hill."""
    picture = Image.new("RGB", (width * FINE, height * FINE), colours["sky"])
    pen = ImageDraw.Draw(picture)

    def points(*places: tuple[float, float]) -> list[tuple[float, float]]:
        """From hundredths of the height, counted across from the middle and down from the top."""
        unit = picture.height / 100
        return [(picture.width / 2 + x * unit, y * unit) for x, y in places]

    pen.ellipse(points((20, 10), (40, 30)), colours["sun"])
    pen.ellipse(points((-130, 62), (130, 190)), colours["hill"])
    if house:
        pen.rectangle(points((-22, 46), (12, 76)), colours["wall"])
        pen.polygon(points((-28, 47), (-5, 25), (18, 47)), colours["roof"])
        pen.rectangle(points((-10, 58), (0, 76)), "#5a3d2b")
    return picture.resize((width, height), Image.Resampling.LANCZOS)


def words(text: str, size: int = 30) -> Image.Image:
    font = ImageFont.load_default(size)
    _, _, width, height = ImageDraw.Draw(Image.new("RGB", (1, 1))).textbbox((0, 0), text, font)
    picture = Image.new("RGBA", (int(width) + 24, int(height) + 28), "#3a3d44")
    ImageDraw.Draw(picture).text((12, 10), text, "#f0f0f0", font)
    return picture


def grid(columns: int, pictures: list[Image.Image]) -> Image.Image:
    across = pictures[0].width + 8
    down = pictures[0].height + 8
    sheet = Image.new("RGBA", (columns * across - 8, len(pictures) // columns * down - 8))
    for index, picture in enumerate(pictures):
        row, column = divmod(index, columns)
        sheet.paste(picture, (column * across, row * down))
    return sheet


def diagram(caption: str, *stages: Image.Image, ground: str = "#202226") -> Image.Image:
    """The stages from left to right with arrows between them, over a caption."""
    sheet = Image.new("RGB", (SIDE, SIDE), ground)
    pen = ImageDraw.Draw(sheet)
    arrow, middle = 44, 235
    x = (SIDE - sum(stage.width + arrow for stage in stages) + arrow) // 2
    for index, stage in enumerate(stages):
        if index:
            pen.polygon([(x - 32, middle - 16), (x - 10, middle), (x - 32, middle + 16)], "#b8b8b8")
        sheet.paste(stage, (x, middle - stage.height // 2), stage.convert("RGBA"))
        x += stage.width + arrow
    pen.text((SIDE // 2, 412), caption, "#ffffff", ImageFont.load_default(42), anchor="mm")
    return sheet


def red_circle() -> Image.Image:
    picture = Image.new("RGB", (190 * FINE, 190 * FINE), "#1c33e0")
    ImageDraw.Draw(picture).circle((95 * FINE, 95 * FINE), 55 * FINE, "#e51a1a")
    return picture.reduce(FINE)


def masked() -> Image.Image:
    picture = scene()
    ImageDraw.Draw(picture, "RGBA").ellipse((32, 40, 140, 102), "#00000070", "white", 3)
    return picture


def strengths() -> Image.Image:
    cells = []
    for house in (True, False):
        plain = scene(110, 110, house=house)
        styled = scene(110, 110, DUSK, house)
        cells += [Image.blend(plain, styled, strength) for strength in (0, 0.5, 1)]
    return grid(3, cells)


def thumbnails() -> dict[str, Image.Image]:
    """By the name of the template's API form."""
    house_alone = scene(120, 120, SUMMER | {"sky": "white", "hill": "white", "sun": "white", "wall": "#d9c9a3"})
    watercolour = ImageOps.posterize(scene(colours=DUSK).filter(ImageFilter.GaussianBlur(4)), 3)
    roofs = ["#c2452d", "#2d62c2", "#2d8a4e", "#7a3fb0"]
    summers = [scene(92, 92, SUMMER | {"roof": roof}) for roof in roofs]
    winters = [scene(92, 92, WINTER | {"roof": roof}) for roof in roofs]
    coarse = scene(18, 18).resize((108, 108), Image.Resampling.NEAREST)
    long_prompt = words("A white house\nwith a red roof\non a green hill,\nat noon, under\na clear sky...", 28)
    return {
        "miniature_demo": diagram("START HERE", words("A demo\nwith no\ndownload"), red_circle(), ground="#14663a"),
        "text_to_image": diagram("Text to image", words("a house\non a hill"), scene(230, 230)),
        "small_card": diagram("For 12 or 16 GB", words("small\nmodel\nfiles"), scene(colours=DUSK)),
        "edit": diagram('"Make it winter"', scene(), scene(colours=WINTER)),
        "several_references": diagram(
            "Combine pictures", grid(1, [scene(120, 120, DUSK, house=False), house_alone]), scene(230, 230, DUSK)
        ),
        "retouch_a_photo": diagram("Change one part", masked(), scene(colours=SUMMER | {"roof": "#2d62c2"})),
        "picture_to_picture": diagram("Restyle", scene(), watercolour),
        "outpaint": diagram("Extend the edges", scene(110, 150), scene(310, 150)),
        "enlarge_for_print": diagram("Upscale for print", coarse, scene(270, 270)),
        "edit_a_whole_folder": diagram("A whole folder", grid(2, summers), grid(2, winters)),
        "expand_prompt": diagram("Expand a prompt", words("a house"), long_prompt),
        "compare_lora_strengths": diagram("LoRA at 0, 0.5 and 1", strengths()),
        "ksampler": diagram("ComfyUI's own nodes", words("KSampler"), scene()),
    }
