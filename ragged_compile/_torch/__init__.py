"""Every use of private torch API, one file per topic."""

import warnings

import torch

TESTED_VERSIONS = ("2.13", "2.14")

if ".".join(torch.__version__.split(".")[:2]) not in TESTED_VERSIONS:
    warnings.warn(
        f"ragged_compile relies on private parts of torch {' and '.join(TESTED_VERSIONS)}, and may "
        f"fail on torch {torch.__version__}. Install a version that it was tested on: "
        f"pip install 'torch=={TESTED_VERSIONS[-1]}.*'",
        RuntimeWarning,
        stacklevel=2,
    )
