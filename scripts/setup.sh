# Sourced by the other scripts: creates .venv if needed, installs clbench with the extras in $1, and activates it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${CLBENCH_VENV:-$root/.venv}
version=$(cat "$root/pyproject.toml" <(echo "$root") | cksum | cut -d' ' -f1)
installed="$venv/installed-$1-$version"

# The extra `dev` includes all others.
if [ ! -e "$installed" ] && [ ! -e "$venv/installed-dev-$version" ]; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "clbench needs Python 3.11 or later. Install one, and name it in PYTHON if it is not python3." >&2
    exit 2
  fi
  echo "Installing clbench into $venv. With torch, that takes a few minutes." >&2
  [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
  "$venv/bin/pip" install --quiet --editable "$root${1:+[$1]}" >&2
  rm -f "$venv"/installed-"$1"-*
  touch "$installed"
fi
export PATH="$venv/bin:$PATH"
