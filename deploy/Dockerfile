# Build it in the repository's root: docker build --file deploy/Dockerfile --tag snug .
FROM python:3.12-slim-bookworm

# The compiler stays in the image, since Triton builds its launchers as Snug starts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ make \
    && rm -rf /var/lib/apt/lists/*

# PyTorch's wheels bring CUDA's libraries. NIXL and the router are for prefill and decode nodes.
COPY pyproject.toml README.md LICENSE .gitignore /source/
COPY csrc /source/csrc
COPY src /source/src
RUN pip install --no-cache-dir "/source[nixl]" vllm-router==0.1.17
COPY deploy/probe.py deploy/router.py /source/

RUN useradd --uid 10001 --user-group --create-home --home-dir /cache snug
USER 10001:10001

# Weights, compiled kernels and tuned tiles all go under /cache. Some clusters mount the driver in /usr/local/nvidia.
ENV HOME=/cache \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    SNUG_CACHE_DIR=/cache/snug \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
VOLUME /cache
EXPOSE 8000

# The first start downloads the model.
HEALTHCHECK --start-period=1h CMD ["python", "/source/probe.py", "/health"]

ENTRYPOINT ["snug"]
CMD ["--help"]
