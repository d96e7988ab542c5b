# shellcheck shell=bash
# What the launch scripts share: sorting their arguments, and running a launcher while signals go to its ranks.

here=$(cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")" && pwd)
declare -A option=()
flags=()

refuse() {
  echo "Error: $1" >&2
  exit 2
}

PYTHON=$(command -v -- "${PYTHON:-python}") ||
  refuse "Python was not found; activate pretrain's environment, or set PYTHON to its interpreter"
export PYTHON

# sort_arguments "NAME..." ARGUMENT...: the named options go into `option`, and all else into `flags`, as it is.
sort_arguments() {
  local names=" $1 " name
  shift
  while (($#)); do
    name=${1%%=*}
    name=${name#--}
    name=${name//-/_}
    if [[ $1 == --help || $1 == -h ]]; then
      sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
      exit 0
    elif [[ $1 != --* || $names != *" $name "* ]]; then
      flags+=("$1")
    elif [[ $name == no_ssh ]]; then
      option[$name]=true
    elif [[ $1 == *=* ]]; then
      option[$name]=${1#*=}
    else
      [[ $# -gt 1 && $2 != --* ]] || refuse "--$name needs a value after it"
      option[$name]=$2
      shift
    fi
    shift
  done
  for name in "${!option[@]}"; do
    case $name in
      num_gpus | nnodes | *_port) [[ ${option[$name]} =~ ^[1-9][0-9]*$ ]] ;;
      node_rank | max_restarts) [[ ${option[$name]} =~ ^(0|[1-9][0-9]*)$ ]] ;;
    esac || refuse "--$name takes a whole number, above 0 if it is a count or a port, not '${option[$name]}'"
  done
  [[ ${option[num_gpus]+x}${option[include]+x}${option[exclude]+x} != xx* ]] ||
    refuse "--num_gpus, --include and --exclude exclude each other; give only one"
}

# Prints those of the named options that were given, each ended by a NUL.
given() {
  local name
  for name; do
    [[ -z ${option[$name]+x} ]] || printf -- '--%s=%s\0' "$name" "${option[$name]}"
  done
}

free_port() {
  "$PYTHON" -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])'
}

# The folder through which a script and its rank.sh processes talk.
make_state() {
  state=$(mktemp -d) || exit 1
  trap 'rm -rf -- "$state"' EXIT
  : >"$state/codes"
}

# Calls FUNCTION with the name of each signal that asks for a stop.
on_signals() {
  # shellcheck disable=SC2064
  trap "$1 INT" INT && trap "$1 TERM" TERM HUP && trap "$1 USR1" USR1
}

first_failure() {
  grep -m 1 -v '^0$' "$state/codes"
}

live_ranks() {
  local file pid
  for file in "$state"/pid.*; do
    { read -r pid <"$file" && [[ $(ps -o stat= -p "$pid") == [^Z]* ]] && echo "$pid"; } 2>/dev/null
  done
}

# Launchers kill their ranks 30 seconds after a signal, which can cut a save short, so they never get one.
signal_ranks() {
  local pids
  [[ -e $state/stop ]] || echo $((128 + $(kill -l "$1"))) >"$state/stop"
  mapfile -t pids < <(live_ranks)
  if ((${#pids[@]})); then
    kill -s "$1" "${pids[@]}"
  else
    kill -s TERM -- "-$launcher"
  fi 2>/dev/null
}

stop_orphans() {
  [[ -z $(live_ranks) ]] || signal_ranks TERM
  while [[ -n $(live_ranks) ]]; do sleep 0.2; done
}

# supervise LAUNCHER...: has it start rank.sh for each rank, and exits with the code of the first rank that failed.
supervise() {
  local guard status word
  # In a file, since launchers expand or split some characters of their arguments.
  for word in "${flags[@]}"; do printf '%s\0' "$word"; done >"$state/flags"
  [[ -z ${CUDA_VISIBLE_DEVICES+x} ]] || echo "$CUDA_VISIBLE_DEVICES" >"$state/devices"
  set -m # a process group each, out of reach of the terminal's Ctrl-C
  PRETRAIN_LAUNCH_STATE=$state "$@" bash "$here/rank.sh" </dev/null &
  launcher=$!
  (
    while [[ $(ps -o stat= -p $$) == [^Z]* ]]; do sleep 1; done
    signal_ranks TERM # this script was killed outright
    while [[ -n $(live_ranks) ]]; do sleep 1; done
    sleep 5
    rm -rf -- "$state"
  ) </dev/null &>/dev/null &
  guard=$!
  disown "$guard"
  set +m
  on_signals signal_ranks
  # A signal ends `wait` early.
  while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
  wait "$launcher" 2>/dev/null
  status=$?
  stop_orphans
  kill -s KILL -- "-$guard"
  if [[ -s $state/codes ]]; then
    exit "$(first_failure || echo 0)"
  fi
  exit "$(cat "$state/stop" 2>/dev/null || echo $((status ? status : 1)))"
}

supervise_deepspeed() {
  local chosen
  mapfile -d '' chosen < <(given num_gpus include exclude)
  supervise "$PYTHON" -m deepspeed.launcher.runner --log_level error --no_python --no_local_rank "${chosen[@]}" "$@"
}
