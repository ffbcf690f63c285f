# What a rewritten script calls. It writes events to $__gl_events, and reads answers, which are code, from $__gl_answers.
# Calls are followed by "&& :", so that a status that they pass on does not trip "set -e".

declare -A __gl_functions=() # By "x" and the name: 1 for the script's own, 2 for others, 3 for those that are one job
__gl_level=0                 # In a deeper subshell, output is being captured, and commands must really run.
__gl_state=                  # Names the latest dump. Empty if set-up may have outdated it.
__gl_dumps=0
__gl_limits=
FUNCNEST=500
exec {BASH_XTRACEFD}>/dev/null
set -o errtrace
trap '__gl_mark failed "$LINENO" && :' ERR

__gl_tell() {
    local __gl_status=$?
    builtin printf '%s\0' "$#" "$@" >&"$__gl_events"
    return "$__gl_status"
}

__gl_mark() {
    local __gl_status=$?
    ((BASH_SUBSHELL > __gl_level)) || builtin printf '%s\0' "$#" "$@" >&"$__gl_events"
    return "$__gl_status"
}

__gl_ask() {
    local __gl_status=$? __gl_answer
    builtin printf '%s\0' "$#" "$@" >&"$__gl_events"
    IFS= builtin read -r -d '' -u "$__gl_answers" __gl_answer || builtin kill -KILL 0
    builtin eval "$__gl_answer"
    return "$__gl_status"
}

__gl_refresh() {
    local __gl_status=$?
    [[ $__gl_state ]] || __gl_dump
    return "$__gl_status"
}

# Sends those that a job needs, after its record. An answer defines __gl_record.
__gl_variables() {
    local __gl_name __gl_names
    __gl_ask arguments "$@" && :
    while ((${#__gl_names[@]})); do
        for __gl_name in "${__gl_names[@]}"; do
            builtin declare -p "$__gl_name" 2>/dev/null || :
            builtin printf '\0'
        done >&"$__gl_events"
        __gl_ask more && :
    done
}

__gl_dump() {
    local __gl_name IFS=$'\n'
    __gl_state=$BASHPID.$((++__gl_dumps))
    {
        __gl_tell state "$__gl_state" "$BASHOPTS" "$__gl_limits" && :
        builtin umask
        builtin printf '\0'
        command -p env -0
        builtin printf '\0'
        for __gl_name in $(builtin compgen -A function -X '__gl_*' || :); do
            [[ ${__gl_functions[x$__gl_name]-} != [13] && $__gl_name != mktemp ]] || continue
            __gl_functions[x$__gl_name]=2
            builtin declare -f "$__gl_name"
            builtin printf '\0'
        done
        builtin printf '\0'
    } >&"$__gl_events"
    __gl_ask exports && :
}

# Its second argument is text, so that an unset variable or a pattern is not expanded too soon.
__gl_look() {
    local __gl_status=$? __gl_site=$1 __gl_words=$2 -
    shift 2
    set -f +u
    builtin eval "__gl_tell look \"\$__gl_site\" \"\$PWD\" $__gl_words"
    return "$__gl_status"
}

# Its second argument is the site of the call, which is to blame if the function turns out to hold a job.
__gl_is_function() {
    __gl_mark asks "$2" && :
    [[ ${__gl_functions[x$1]-} != 3 ]] && builtin declare -F "$1" >/dev/null
}

# What it makes is removed if the script has to be read again.
mktemp() {
    local __gl_path
    __gl_path=$(command mktemp "$@") || return
    __gl_tell temporary "$PWD" "$__gl_path" && :
    builtin printf '%s\n' "$__gl_path"
}

__gl_mkdir() {
    local __gl_site=$1 __gl_when
    shift
    __gl_ask mkdir "$__gl_site" "$PWD" "$@" && :
    case $__gl_when in
    now) command mkdir "$@" ;;
    twice) command mkdir -p "$@" 2>/dev/null || : ;;
    esac
}

__gl_ulimit() {
    builtin ulimit "$@" || return
    [[ $# -lt 2 ]] || __gl_limits+="ulimit ${*@Q}"$'\n'
}
