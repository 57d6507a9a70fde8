# Sourced by the other scripts. `install_into FOLDER PYTHON PIP_ARGUMENTS...` makes a virtual environment in the
# checkout and installs into it, unless it did so since setup.py last changed.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Python compiles only the modules that are used, and once. pip would compile all of TensorFlow, at some length.
unset PYTHONDONTWRITEBYTECODE

install_into() {
  local folder=$root/$1 python=$2 stamp
  shift 2
  stamp=$folder/installed-$(echo "$*" | cksum | cut -d ' ' -f 1)
  [ "$stamp" -nt "$root/setup.py" ] && return
  echo "Installing into $folder: $*" >&2
  [ -x "$folder/bin/pip" ] || "$python" -m venv "$folder"
  (cd "$root" && "$folder/bin/python" -m pip install --quiet --no-compile "$@" >&2)
  touch "$stamp"
}

# `extras NAMES` gives pip's argument for this checkout with those extras, and with the GPU's libraries if there is one.
extras() {
  if nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU'; then echo ".[$1,gpu]"; else echo ".[$1]"; fi
}
