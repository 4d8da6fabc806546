# docker build --build-arg BASE=verlai/verl:vllm024.dev2 -t verl-ext .
ARG BASE=verlai/verl:vllm024.dev2
FROM ${BASE}

COPY . /opt/verl-ext
RUN /opt/verl-ext/scripts/install_in_image.sh

# verl's example scripts otherwise start through `uv run`, whose environment does not have the plugin.
ENV VERL_USE_UV=0
WORKDIR /opt/verl-ext
