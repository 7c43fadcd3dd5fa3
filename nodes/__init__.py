"""The nodes' schemas. These modules import no heavy library until a node runs."""
