# Adds tflatch to an image that has Terraform or OpenTofu, in front of the tool. After release/build:
#   podman build --build-arg BASE=IMAGE --file Containerfile target/dist/release
# Without BASE the image has only tflatch, which is enough for `tflatch serve` and its other commands.
ARG BASE=alpine:3

FROM ${BASE} AS unpacked
USER root
COPY tflatch-*-linux-musl.tar.gz /archives/
RUN mkdir -p /opt/tflatch \
 && tar -xzf /archives/tflatch-*-"$(uname -m)"-unknown-linux-musl.tar.gz -C /opt/tflatch --strip-components=1 \
 && mkdir /opt/tflatch/bin \
 && for name in tflatch terraform tofu; do ln -s ../tflatch /opt/tflatch/bin/$name; done

FROM ${BASE}
COPY --from=unpacked /opt/tflatch /opt/tflatch
ENV PATH=/opt/tflatch/bin:$PATH
# The base's own would name the tool by its path, and so pass tflatch by.
ENTRYPOINT ["tflatch"]
