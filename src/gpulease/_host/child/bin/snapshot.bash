# The BASH_ENV of a job that has a snapshot. Whoever started this bash, a script of the snapshot runs from its copy.
{
    if [[ -z ${BASH_EXECUTION_STRING+set} && -n ${GPULEASE_SNAPSHOT-} && ${GPULEASE_SNAPSHOT_CHECKED-} != "$$" &&
        $(<"${GPULEASE_SNAPSHOT#* }/names") == */"${0##*/}"/* ]]; then
        __gl_options=(-"${-//[^aefhuvx]/}h")
        [[ -o pipefail ]] && __gl_options+=(-o pipefail)
    fi
} 2>/dev/null
if { [[ -n ${__gl_options+set} ]]; } 2>/dev/null; then
    GPULEASE_SNAPSHOT_CHECKED=$$ exec "$GPULEASE_SNAPSHOT_HELPER" run "$BASH" "${__gl_options[@]}" "$0" "$@"
fi
if { [[ -r ${GPULEASE_BASH_ENV-} ]]; } 2>/dev/null; then
    . "$GPULEASE_BASH_ENV"
fi
