"""This is vllm-router, with the same flags, except that it lets in only clients that have the nodes' key.

The router sends the nodes its own key whoever the client is. It can first try the client's key on a URL, but its
command has no flag for that.
"""

import sys

from vllm_router.launch_router import launch_router, parse_router_args

arguments = parse_router_args(sys.argv[1:])
arguments.api_key_validation_urls = [f"{url}/v1/models" for url in arguments.decode_urls]
launch_router(arguments)
