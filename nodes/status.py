from comfy_api.latest import io

from ..pipeline.status import as_text, status
from .host import model_management
from .host.node import Node
from .sockets import CATEGORY


class H3KilnStatus(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnStatus",
            display_name="H3 Kiln Status",
            category=CATEGORY,
            description="What is resident, the memory budget, and the last run's time and peak memory by stage.",
            inputs=[io.AnyType.Input("after", optional=True, tooltip="Connect the Sampler's image to report its run.")],
            outputs=[io.String.Output(display_name="status", tooltip="The text that the node shows.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> float:
        return float("nan")  # never from ComfyUI's cache

    @classmethod
    def execute(cls, after: object = None) -> io.NodeOutput:
        text = as_text(status(model_management.device()))
        return io.NodeOutput(text, ui={"text": [text]})


NODES = [H3KilnStatus]
