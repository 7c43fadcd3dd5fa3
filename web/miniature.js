// The miniature draws simple shapes at 256x256. Where it is chosen in a graph made for the real model, this offers
// the settings that suit it.
import { change, linkTo, pending, widgetOf } from "./frontend.js";
import { addSource } from "./notes.js";

const MINIATURE = "miniature";
const SIDE = 256;
const MEGAPIXELS = 0.06; // which Size rounds to 256x256
const PROMPT = "a red circle on a blue background";

function sizeChanges(place) {
  if (place.node.type === "H3KilnSize") {
    return [
      { place, name: "ratio", value: "1:1" },
      { place, name: "megapixels", value: MEGAPIXELS },
    ];
  }
  if (!/^H3Kiln(List)?Sampler$/.test(place.node.type)) return [];
  const typedSides = ["width", "height"].filter((name) => widgetOf(place, name)?.value); // 0 follows a picture
  return [{ place, name: "min_canvas", value: 32 }, ...typedSides.map((name) => ({ place, name, value: SIDE }))];
}

function otherChanges(place) {
  if (/^H3Kiln(Encoder|Transformer|VAE)Loader$/.test(place.node.type)) {
    return [{ place, name: "model", value: MINIATURE }];
  }
  const describesAPicture = place.node.type === "H3KilnEncode" && !linkTo(place.node, "images.image_1");
  return describesAPicture ? [{ place, name: "prompt", value: PROMPT }] : [];
}

// With To Model, the size and the prompt are in the nodes that feed ComfyUI's own samplers.
function kSamplerChanges(places) {
  if (!places.some(({ node }) => node.type === "H3KilnToModel")) return [];
  const feeding = (input, type) => {
    const origins = places.map(({ node }) => node.graph.getNodeById(linkTo(node, input)?.origin_id));
    return places.filter(({ node }) => node.type === type && origins.includes(node));
  };
  const sides = feeding("latent_image", "EmptyLatentImage").flatMap((place) => [
    { place, name: "width", value: SIDE },
    { place, name: "height", value: SIDE },
  ]);
  const prompts = feeding("positive", "CLIPTextEncode").map((place) => ({ place, name: "text", value: PROMPT }));
  return [...sides, ...prompts];
}

export function miniatureChanges(places) {
  return [...places.flatMap(otherChanges), ...places.flatMap(sizeChanges), ...kSamplerChanges(places)];
}

// Someone who has lowered min_canvas has set the graph up for the miniature already.
function isSetUp(places) {
  const changes = pending(places.flatMap(sizeChanges));
  return !changes.some(({ name }) => name === "min_canvas");
}

addSource(function* miniatureOffer(places) {
  const loaders = places.filter(({ node }) => node.type === "H3KilnTransformerLoader");
  const loader = loaders.find((place) => widgetOf(place, "model")?.value === MINIATURE);
  if (!loader || isSetUp(places)) return;
  const actions = [{ label: "Use its size and prompt", run: () => change(miniatureChanges(places)) }];
  yield [loader, { text: `The miniature draws one shape, at ${SIDE}x${SIDE}.`, level: "info", actions }];
});
