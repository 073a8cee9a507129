# Ray's own image, with `ray start` and `ray stop` given to nodectl. See docs/guides/containers.md.
#
#   docker build -f config/Dockerfile -t ray-with-nodectl .
ARG BASE=rayproject/ray:2.60.1
FROM $BASE

# The image runs as uid 1000, and its Python 3.10 is too old for nodectl. So nodectl gets a Python
# of its own in that user's home, and Ray's environment stays as it is.
COPY --chown=1000 pyproject.toml README.md constraints.txt $HOME/nodectl/src/
COPY --chown=1000 supervisor $HOME/nodectl/src/supervisor
RUN conda create --yes --quiet --prefix $HOME/nodectl/env --override-channels --channel conda-forge python=3.12 pip \
    && conda clean --yes --all \
    && $HOME/nodectl/env/bin/python -m pip install --no-cache-dir --constraint $HOME/nodectl/src/constraints.txt $HOME/nodectl/src

# Only `nodectl` and the shim go on PATH, so `python` is still Ray's. A login shell, which KubeRay
# uses before release 1.4, sets PATH anew.
RUN $HOME/nodectl/env/bin/nodectl shim $HOME/nodectl/bin \
    && ln -s $HOME/nodectl/env/bin/nodectl $HOME/nodectl/bin/ \
    && echo "export PATH=$HOME/nodectl/bin:$HOME/anaconda3/bin:\$PATH" | tee -a $HOME/.profile $HOME/.bashrc
ENV PATH=$HOME/nodectl/bin:$PATH
CMD ["nodectl", "run", "--head"]
