from comfy_api.latest import io

CATEGORY = "H3 Kiln"
EncoderType = io.Custom("H3KILN_ENCODER")
TransformerType = io.Custom("H3KILN_TRANSFORMER")
ConditioningType = io.Custom("H3KILN_CONDITIONING")
ClusterType = io.Custom("H3KILN_CLUSTER")
ReferenceType = io.Custom("H3KILN_REFERENCE")
