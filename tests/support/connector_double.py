"""A test double of a KV connector: it gives an engine its role, and transfers nothing."""

from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector


class IdleConnector(ExampleConnector):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def _found_match_for_prompt(self, *_):
        return True
