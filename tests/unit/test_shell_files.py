"""Which of another job's new folders and files concern a job's shell."""

from contextlib import closing

import pytest

from gpulease._host.child.shell_files import record_shell_files
from gpulease._host.child.site import gpulease_watch as watch
from gpulease._jobs.watch.index import Index
from gpulease._jobs.watch.logs import Access, JobLog


@pytest.fixture(params=["work", "work [2]"])
def minds(request, tmp_path):
    """Whether the text is concerned by another job's making runs/2/m."""
    work = tmp_path / request.param
    work.mkdir()
    (tmp_path / "watch").mkdir()

    def minds(text):
        record_shell_files(watch.Terms(f"0 1 2-3 {tmp_path}/watch/1"), text, str(work), {})
        made = {"runs/2": watch.MADE_FOLDER, "runs/2/m": watch.CREATED}
        with closing(Index()) as index:
            index.add(JobLog(f"{tmp_path}/watch", "1", 1))
            return any(index.conflicts(Access(2, kind, 0, "", f"{work}/{name}")) for name, kind in made.items())

    return minds


@pytest.mark.parametrize(
    "text",
    [
        "ls -d runs/*",
        "./train; ls -t runs",
        "cd runs; ls -t | head -1",
        "find -name m",
        "tar czf all.tgz -C runs .",
        "tar -C other -xf runs/2/m",
        'cp "$(ls -t runs | head -1)/m" best',
        "last=`ls runs`",
        "./eval --from ${from:-$(echo $(ls runs))}",
        "n=$(( $(ls runs | wc -l) + 1 ))",
        "./eval $(< runs/2/m)",
        "./eval <(cat runs/2/m)",
        "cat > config <<E\ninit: $(ls runs)\nE",
        "python eval.py runs/*/m",
        'python eval.py "runs"/?/{m,n}',
        "python eval.py runs/$(date +%F)/*",
        "all='runs/*'; python eval.py $all",
        "all=(runs/*/)",
        "for each in runs/*; do ./eval $each; done",
        "runs/*/m",
        "bash -c 'echo runs/*'",
        "[[ -n $(ls runs) ]]",
        "[[ 1 > 0 && -f runs/2/m ]]",
        "(( $(ls runs | wc -l) > 1 ))",
    ],
)
def test_a_look_at_another_jobs_output(minds, text):
    assert minds(text)


@pytest.mark.parametrize(
    "text",
    [
        "python eval.py runs/1/* data/*.csv",
        "tar czf 1.tgz -C runs/1 .",
        'cp "$(ls -t runs/1 | head -1)" best',
        "echo '$(ls runs)' \\$\\(ls\\) 'runs/*' \"runs/*\" runs/\\*",
        "cat > config <<'E'\ninit: $(ls runs)\nE",
        "cd runs; case $1 in *) echo $((2 * 3)) ;; esac; [[ a == * ]]; ((a = 2 * 3))",
        'all=runs/*; python eval.py "$all"',
    ],
)
def test_what_only_resembles_one(minds, text):
    assert not minds(text)
