# conda env create -f environment.yml, from this folder. conda-forge lacks some of the libraries
# for Python 3.15, so they come through pip, at the versions that `make` installs.
name: bayesn-core
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - pip:
      - --requirement requirements.txt
      - --editable .
