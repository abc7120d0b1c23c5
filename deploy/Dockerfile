# Build from the submission's folder:
#   docker build -f deploy/Dockerfile -t procgen-kit .                        (CUDA)
#   docker build -f deploy/Dockerfile -t procgen-kit --build-arg DEVICE=cpu .
# PyTorch's CUDA wheels include the CUDA libraries, so both builds start from a plain Python image.
FROM python:3.11-slim-bookworm
ARG DEVICE=cuda
ARG EXTRAS="aws wandb"

# The Procgen engine needs glib, the CPU kernels need a compiler, and `ray up` needs rsync and ssh.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libglib2.0-0 gcc libc6-dev rsync openssh-client \
    && rm -rf /var/lib/apt/lists/*

ENV PROCGEN_KIT_VENV=/opt/venv PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
# NVIDIA's runtime gives a container no GPU without these, and `ray up` does not set them.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# `ray up` runs its commands in a login shell, which resets PATH and then reads /etc/profile.d.
# hadolint ignore=SC2016
RUN echo 'export PATH="$PROCGEN_KIT_VENV/bin:$PATH"' >/etc/profile.d/procgen-kit.sh
WORKDIR /opt/procgen-kit
COPY run.sh pyproject.toml constraints.txt requirements.txt README.md LICENSE ./
COPY evaluator evaluator
COPY procgen_kit procgen_kit

# hadolint ignore=DL3013,SC2086
RUN python -m venv /opt/venv \
    && if [ "$DEVICE" = cpu ]; then \
         /opt/venv/bin/pip install --no-deps -c constraints.txt torch \
           --index-url https://download.pytorch.org/whl/cpu; \
       fi \
    && ./run.sh --setup $EXTRAS
