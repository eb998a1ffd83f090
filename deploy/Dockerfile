# distgp with CUDA 12.8, pyg-lib and torch-sparse, for heads, trainers and shard hosts alike. From the repository's root:
#
#   docker build --file deploy/Dockerfile --build-arg PYG_WHEELS=URL --tag distgp:0.1.0 .
#
# URL is PyG's page of wheels for torch-2.8.0+cu128, as its installation guide gives it, or your mirror of that page.
# torch's wheel brings the CUDA libraries, so a GPU host needs only the NVIDIA driver and container toolkit.
FROM python:3.11-slim-bookworm

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# KubeRay probes a pod with wget. The cluster launcher sets up workers with ssh and rsync.
# Their versions are not pinned, because Debian keeps only the newest.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# These go together: the native wheels load only with the torch and CUDA that they were built for.
ARG TORCH=2.8.0
ARG PYG_LIB=0.4.0
ARG PYG_WHEELS
# --no-index, because packages with names like these on the default index are not PyG's.
RUN : "${PYG_WHEELS:?pass --build-arg PYG_WHEELS=URL; see the top of deploy/Dockerfile}" \
    && pip install "torch==${TORCH}" \
    && pip install --no-index --no-deps --find-links "${PYG_WHEELS}" \
        "pyg-lib==${PYG_LIB}" torch-scatter==2.1.2 torch-sparse==0.6.18

# Keep rayVersion in the .yaml files equal to this. "default" adds the job server, and "serve" all that
# `distgp serve` needs. The launcher's head needs boto3.
ARG RAY=2.61.0
WORKDIR /opt/distgp
COPY pyproject.toml README.md ./
COPY distgp distgp
# The checkout's own extras have no version to pin.
# hadolint ignore=DL3013
RUN pip install ".[molecules,text]" "torch==${TORCH}" "ray[default,serve]==${RAY}" "boto3>=1.34,<2" \
    && rm -rf build distgp distgp.egg-info \
    && useradd --create-home --uid 1000 --shell /bin/bash ray
COPY jobs jobs
COPY deploy/wait_for_hosts.py deploy/

# Some Kubernetes providers mount the driver under /usr/local/nvidia.
ENV HOME=/home/ray \
    PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0
USER 1000:1000
WORKDIR /home/ray

# A wheel that does not fit this torch fails the build, not the first job.
RUN python -c "import pyg_lib, torch_sparse" && distgp doctor

CMD ["distgp", "--help"]
