FROM python:3.11-slim AS build
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY src /source/src
COPY examples /source/examples
COPY deploy /source/deploy
RUN python -m venv /opt/giveway \
 && /opt/giveway/bin/pip install --no-cache-dir --constraint /source/constraints.txt '/source[dra,postgres]'

FROM python:3.11-slim
COPY --from=build /opt/giveway /opt/giveway
ENV PATH=/opt/giveway/bin:$PATH
USER 65532:65532
ENTRYPOINT ["giveway"]
CMD ["serve", "--kubernetes"]
