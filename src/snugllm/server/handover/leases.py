"""A lease's name is a secret, and then a digest of the prompt that it holds."""

import hashlib
import secrets

import msgspec

from snugllm.spec.messages import Job

NODE_ROUTE = "/kv_transfer"
LEASES_ROUTE = "/kv_transfer/leases"


def new_lease(job: Job) -> str:
    return secrets.token_hex(16) + _digest(job)


def is_for(lease: str, job: Job) -> bool:
    """Tell whether a lease holds this job's prompt, under this job's salt.

    Another prompt's pages would spoil the answer, and the prefix cache after it. Pages of another salt would show,
    through prefill's count of cached tokens, what others have sent.
    """
    return lease.endswith(_digest(job))


def _digest(job: Job) -> str:
    return hashlib.blake2b(msgspec.msgpack.encode([job.cache_salt, job.prompt]), digest_size=16).hexdigest()
