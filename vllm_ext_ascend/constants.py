"""Names and facts that code without torch needs too."""

# The key of the plugin's settings, and the JEV runtime's variable for a head file.
KEY, HEAD_VARIABLE = "ext_ascend", "JEV_LINEAR_HEAD"
METHOD = "fp8_int4"
GROUP_SIZE = 16  # Of `fp8_int4`.
# The `--quantization` that serves the hub's layouts on this plugin's kernels.
LOADER = "ext_ascend"
# It describes a checkpoint of ModelSlim, Huawei's quantizer, whose config.json says nothing.
MODELSLIM_FILE = "quant_model_description.json"
