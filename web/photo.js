// The mask editor puts its own 8-bit copy into Load Photo's `image`. This keeps the photo's name in `original`.
import { app } from "../../scripts/app.js";

const isEditorsCopy = (name) => /(^|\/)clipspace-[^/]*$/.test(name);

// The editor sets the widget's value and calls nobody, so the value itself is watched.
function watch(widget, changed) {
  let owner = widget;
  while (!Object.hasOwn(owner, "value")) owner = Object.getPrototypeOf(owner);
  const own = Object.getOwnPropertyDescriptor(owner, "value");
  let plain = widget.value;
  Object.defineProperty(widget, "value", {
    configurable: true,
    enumerable: true,
    get: () => (own.get ? own.get.call(widget) : plain),
    set(value) {
      const before = widget.value;
      if (own.set) own.set.call(widget, value);
      else plain = value;
      changed(String(before ?? ""), String(value ?? ""));
    },
  });
}

app.registerExtension({
  name: "h3-kiln.photo",
  nodeCreated(node) {
    if (node.comfyClass !== "H3KilnLoadPhoto") return;
    const [image, original] = ["image", "original"].map((name) => node.widgets.find((widget) => widget.name === name));
    // A workflow that is being opened sets `original` after `image`, so its own value stands.
    watch(image, (before, now) => {
      if (!isEditorsCopy(now)) original.value = "";
      else if (!isEditorsCopy(before)) original.value = before;
    });
  },
});
