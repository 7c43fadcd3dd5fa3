"""Everything that touches ComfyUI. These modules import no heavy library until a node runs."""
