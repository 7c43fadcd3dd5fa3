// A node whose list of files is empty says where to put one.
import { app } from "../../scripts/app.js";
import { widgetOf, willRun } from "./frontend.js";
import { addSource } from "./notes.js";

const LISTS = {
  H3KilnLoRA: { input: "lora", advice: "Put a LoRA in ComfyUI's models/loras" },
  H3KilnUpscalerLoader: { input: "model", advice: "Put an upscaler in ComfyUI's models/latent_upscale_models" },
  H3KilnLoadConditioning: {
    input: "file",
    advice: "Make a file with H3 Kiln Save Conditioning, or put one in ComfyUI's input folder",
  },
};

addSource(function* emptyLists(places) {
  for (const place of places) {
    const list = LISTS[place.node.type];
    const widget = list && willRun(place) && widgetOf(place, list.input);
    if (!widget || widget.value) continue;
    yield [place, { text: `${list.advice}. Then press R to refresh, and choose it.`, level: "warning" }];
  }
});

app.registerExtension({
  name: "h3-kiln.choices",
  nodeCreated(node) {
    const list = LISTS[node.comfyClass];
    if (!list) return;
    // With no value the input would be left out, which Run reports as a missing connection.
    const widget = node.widgets.find(({ name }) => name === list.input);
    widget.serializeValue = () => widget.value ?? "";
  },
});
