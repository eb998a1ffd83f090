# The CPU environment with the native samplers. `make` adds distgp and its remaining dependencies with pip.
name: distgp
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch=2.7.1=*cpu*
  - pyg-lib
  - pytorch_sparse
  # These share C++ libraries with torch. pip's pyarrow, imported before this torch, fails to load.
  - lightgbm
  - numba
  - numpy
  - pandas
  - pyarrow
  - scikit-learn
  - scipy
  - pip
