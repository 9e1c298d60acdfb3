"""Test doubles of loaders, registered as the load formats "peer" and "saving"."""

import copy
import os

import torch
from vllm.model_executor.model_loader import (
    DefaultModelLoader,
    ShardedStateLoader,
    register_model_loader,
    utils,
)
from vllm.utils.torch_utils import set_default_torch_dtype


class Loader(DefaultModelLoader):
    def __init__(self, load_config):
        super().__init__(copy.copy(load_config))
        self.load_config.load_format = "auto"


@register_model_loader("saving")
class SavingLoader(Loader):
    """Saves the state before vllm-ascend repacks the experts; it could not load a later one."""

    def load_weights(self, model, model_config):
        super().load_weights(model, model_config)
        ShardedStateLoader.save_model(model, os.environ["STATE_FOLDER"])


@register_model_loader("peer")
class PeerLoader(Loader):
    """Like netloader, rfork and ipc_cache, it goes past `create_model`.

    They finish a model and only then write a peer's values into it. Only the norms take that way
    here, since the other weights are repacked.
    """

    @torch.no_grad()
    def load_model(self, vllm_config, model_config, prefix=""):
        with set_default_torch_dtype(model_config.dtype):
            model = utils.initialize_model(vllm_config, model_config=model_config, prefix=prefix)
            self.load_weights(model, model_config)
            late = [(p, p.clone()) for name, p in model.named_parameters() if "layernorm" in name]
            for parameter, _ in late:
                parameter.zero_()
            utils.process_weights_after_loading(model, model_config, torch.device("cpu"))
            for parameter, value in late:
                parameter.copy_(value)
        return model.eval()
