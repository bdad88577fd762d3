# One image for the scheduler, the workers and the job, whose library versions must agree.
# From the repository's root: docker build --file deploy/Dockerfile --tag dask-lda .
FROM python:3.13-slim

COPY pyproject.toml README.md /src/
COPY dask_lda /src/dask_lda
RUN pip install --no-cache-dir "/src[s3]" \
    && useradd --uid 1000 --create-home lda \
    && install --directory --owner lda /data

# The container may run as any user, or with a read-only root.
ENV MPLCONFIGDIR=/tmp/matplotlib
USER 1000
WORKDIR /data
CMD ["dask-lda", "--help"]
