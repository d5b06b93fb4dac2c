"""`--from-command` follows shell scripts. Where it can, bash itself gives the right answer."""

import os
import subprocess

import pytest

from snugllm.compat.launches.finding import find_launch
from snugllm.compat.launches.reading import LONGEST_TEXT, Reading
from snugllm.compat.line import read_line
from snugllm.compat.translate import Translation
from tests.support.launches import refusal, translate

pytestmark = pytest.mark.usefixtures("empty_surroundings")

SCRIPT = """#!/usr/bin/env bash
# Start the server. It's for two cards.
set -euo pipefail
export HF_TOKEN=hf_hunter2
MODEL="${MODEL:-org/model}"
ARGS=(
  --tensor-parallel-size "${TP:-2}"   # both
  --max-model-len $((32 * 1024))
)
if [[ "${FP8:-1}" == 1 ]]; then
  ARGS+=(--kv-cache-dtype fp8)
fi
cat <<END
It's starting $MODEL
END
exec vllm serve "$MODEL" \\
  "${ARGS[@]}" "$@"
"""
OPTIONS = {"model": "org/model", "tensor_parallel_size": 2, "max_model_len": 32768, "kv_cache_dtype": "fp8"}


@pytest.mark.parametrize(
    "script",
    [
        SCRIPT,
        'A=a B="b c"; M=$A/$A.gguf; vllm serve $M $A/$A.x $B "$B" "$A $A" " $A " "${A}x"$B \'$A\' \\$A "\\$A" "a$"',
        'E=; vllm serve ${E:-x y} "${E:-x y}" "${E-x}" ${U-u} ${E:+no} ${HOME:+--f "$HOME"} ${N:=3} $N "$E" $E',
        'vllm serve "${A:-${B:-"in ner"}}" ~ ~/x "~" a\\ b "a\\b\\"" a\\\nb \'\' blk\\.[0-9]\\.x {\\"a\\":1} \\\'',
        "P=/a/b.c.gguf; vllm serve ${P##*/} ${P#*/} ${P%.*} ${P%%.*} ${P/b/x} ${P//./-} ${P//\\//_} ${P:3:1} ${#P}",
        'V=Ab; R=blk\\.[0-9]\\.x=CPU; vllm serve ${V,,} ${V^^} "$R" $(basename /a/b) "$(dirname /a/b)" `echo x y`',
        'A=(a "b c"); A+=(d); Z=(); vllm serve "${A[@]}" ${A[@]} "${A[*]}" "x${A[@]}y" "${Z[@]}" ${#A[@]} ${A[1]} $A',
        'Z=(); A=(1 2 3); vllm serve ${Z[@]+"${Z[@]}"} ${A[@]+"${A[@]}"} "${A[@]:1}" "${A[-1]}"',
        'declare -A M=([a]=x ["b"]="y z"); M[c]=w; K=b; vllm serve "${M[$K]}" ${M[a]} ${M[c]}',
        'C="vllm serve m \\\n  --a \'b c\'"; C+=" --d"; eval "$C"',
        'C=(vllm serve "m n"); X=1 "${C[@]}" 2> /dev/null --late',
        "N=4; vllm serve $((N * 2 + 1)) $(( ($N + 2) / 4 )) $((2 ** 10)) $((1 << 4)) $((N > 3))",
        'A=1; if [ "$A" = 2 ]; then B=x; elif [ $A -ge 1 -a -z "$U" ]; then B=y; else B=z; fi; vllm serve $B',
        '[[ abc == a* && ! -d /nowhere ]] && A=1 || A=2; [[ abc == "a*" ]] && B=1 || B=2; vllm serve $A $B',
        'test -n "$U" || A=1; (( 3 > 2 )) && B=1; ! true || C=no; [ ! -f x ] && D=1; vllm serve $A $B "${C:-}" $D',
        'case "${1:-big}" in\n -h|--help) exit;;\n small) M=s;;\n b*|huge) M=b;;\n *) M=o;;\nesac\nvllm serve $M',
        'for x in a b c; do [ $x = b ] && continue; A+=("--$x"); done; vllm serve "${A[@]}"',
        'A=out; f() { local A=in; B=$1$A; [ -n "$2" ] && return; B=no; }; f x y; (A=sub); vllm serve $A $B',
        'main() { vllm serve "$@" "${@:2}" $#; }; main a "b c"',
        "set -- --p 1 -q; while [ $# -gt 0 ]; do case $1 in --p) P=$2; shift 2;; *) Q=$1; shift;; esac; done\n"
        "vllm serve $P $Q",
        'D="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." >/dev/null && pwd)"; cd /usr; vllm serve "$D" "$PWD" $(pwd)',
        'X="--a 1"; read -r -a A <<< "$X"; A2=1; unset A2; : "${B:=2}"; vllm serve "${A[@]}" ${A2:-gone} $B',
        "vllm serve a `# the model` \\\n  --b 1",
        "echo vllm serve x >&2; if false; then vllm serve y; fi; exec vllm serve z; vllm serve w",
        "awk -c 'not (shell' 2>/dev/null; [[ 'a b' == a\\ ${U}* ]] && vllm serve a",
        "vllm serve 'a {{ b }} \n\u201cc\u201d \n'",
        'IFS=, read -ra G <<< "0,1"; read -ra E <<< "$U"; vllm serve ${#G[@]} "${G[@]}" ${#E[@]}',
        "A=1 bash -c 'vllm serve $A \"$@\"' name b",
    ],
)
def test_the_engine_gets_the_words_that_bash_would_give_it(tmp_path, script):
    (tmp_path / "vllm").write_text('#!/bin/sh\nshift\nprintf "\\0%s" "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    (tmp_path / "launch.sh").write_text(script)
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    ran = subprocess.run(["bash", "launch.sh"], env=environment, capture_output=True, text=True, check=True)
    arguments = find_launch("launch.sh", Reading()).arguments
    assert [word.text for word in arguments] == ran.stdout.split("\0")[1:]
    assert not any(word.gap for word in arguments)


@pytest.mark.parametrize(
    "saved",
    [
        SCRIPT.encode(),
        SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"),
        SCRIPT.replace("\n", "\r\n").encode("utf-16"),
        SCRIPT.replace("\n", "\r").encode(),
        SCRIPT.replace("\n", " \t\n").encode(),
        SCRIPT.replace("It's", "It\u2019s").encode("cp1252"),
    ],
    ids=["plain", "Notepad", "PowerShell", "old Mac", "trailing spaces", "Windows-1252"],
)
def test_a_script_reads_the_same_however_it_is_saved(tmp_path, saved):
    (tmp_path / "launch.sh").write_bytes(saved)
    assert translate("launch.sh")[0] == OPTIONS


def test_variables_and_arguments_reach_a_script(tmp_path):
    (tmp_path / "launch.sh").write_text(SCRIPT)
    os.environ["MODEL"] = "org/other"
    values, _ = translate("TP=4 bash launch.sh --port 1")
    assert values == OPTIONS | {"model": "org/other", "tensor_parallel_size": 4, "port": 1}


def test_files_are_found_from_the_scripts_folder(tmp_path):
    app = tmp_path / "app"
    (app / "weights").mkdir(parents=True)
    (app / "env").write_text("TP=2\r\n")
    (app / "vllm.yaml").write_text("model: a/b\nport: 1\nmax_model_len: 4K\nenable-prefix-caching: false\n")
    script = 'cd "$(dirname "$0")"\n. ./env\n. ./missing\nvllm serve weights --port 2 --config vllm.yaml -tp $TP'
    (app / "launch.sh").write_text(script)
    values, warnings = translate("app/launch.sh")
    assert values == {
        "model": str(app / "weights"),
        "port": 2,
        "max_model_len": 4096,
        "enable_prefix_caching": False,
        "tensor_parallel_size": 2,
    }
    assert "cannot read what line 3 sources" in warnings


def test_a_guard_that_fails_on_this_machine_does_not_hide_the_launch():
    values, warnings = translate("if [ ! -d /nowhere ]; then exit 1; fi; vllm serve /nowhere")
    assert values == {"model": "/nowhere"}
    assert "would exit before its launch" in warnings


def test_what_only_running_would_tell_matters_only_where_it_is_used():
    script = "command -v vllm || { M=x; exit 1; }\nif nvidia-smi; then LOG=a; fi\nvllm serve ${M:-a/b} > $LOG"
    assert translate(script)[0] == {"model": "a/b"}
    assert translate("vllm serve a/b -tp $(count)", tensor_parallel_size=1)[0] == {"model": "a/b"}


def test_one_of_several_launches_is_chosen_by_its_number(tmp_path):
    (tmp_path / "two.sh").write_text("vllm serve a/b &\npkill -f llama-server\nllama-server -m c.gguf")
    assert "one of these: 1 (line 1), 2 (line 3)." in refusal("two.sh")
    assert translate("two.sh:2")[0] == {"model": "c.gguf"}


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("vllm serve $DIR/x", "$DIR, which is not set"),
        ("M=${1:?usage}; vllm serve $M", "the script's argument $1"),
        ("\nN=$(nvidia-smi -L | wc -l)\nvllm serve a/b -tp ${N:-1}", "the output of the command at line 2"),
        ("N=1\nif probe; then N=2; fi\nvllm serve a/b -tp $N", "$N, which depends on what a command gives at line 2"),
        ("f() { N=1; probe && return; N=2; }; f; vllm serve a/b -tp $N", "$N, which depends"),
        ('A=(--enforce-eager); probe && A+=(--api-key x); vllm serve a/b "${A[@]}"', "holds flags of the launch"),
        ("vllm serve a/b $(cat flags)", "may hold flags"),
        ("read -p Port: P; vllm serve a/b --port ${P:-1}", "$P, which the script gets from `read`"),
        ("N=1; ((N++)); vllm serve a/b -tp $N", "$N, which is calculated"),
        ("vllm serve ${!NAME}", "the expansion at line 1"),
        ("VLLM_API_KEY=$(cat key) vllm serve a/b", "Cannot take VLLM_API_KEY"),
        ("vllm serve <model>", "a placeholder"),
        ("A=1\nif true; then\nvllm serve a/b", "as shell"),
        ("launch.sh", "There is no file launch.sh"),
        ('case "$1" in start) vllm serve a/b;; esac', "bash FILE ARGUMENTS"),
    ],
)
def test_what_cannot_be_resolved_is_named(script, cause):
    assert cause in refusal(script)


@pytest.mark.parametrize(
    "script",
    [
        "export HF_TOKEN=hunter2; vllm serve a/b --port $HF_TOKEN",
        "vllm serve ${HF_TOKEN:-hunter2}/b",
        "API_KEY=hunter2; K=x$API_KEY; vllm serve a/b --dtype $K",
        "vllm serve a/b --trust-remote-code hunter2",
        "vllm serve a/b --api-key -hunter",
        "vllm serve a/b --hf-token\nhunter2",
        "vllm serve --api-key k hunter2 --model a/b",
        "vllm serve a/b --api-key hunter2$REST",
        "vllm serve a/b -tp $(curl -H 'Bearer hunter2' x)",
        "vllm serve a/b -tp ${TP:?hunter2}",
        "PASSWORD=hunter2; $PASSWORD; echo hunter2 | sudo -S vllm serve a/b",
        "vllm serve a/b --api-key hunter2 )",
        'API_KEYS=hunter2,b; IFS=, read -ra EACH <<< "$API_KEYS"; vllm serve a/b -tp ${EACH[0]}',
        "API_KEY=hunter2/b; vllm serve a/b -tp $(dirname $API_KEY)",
        "API_KEY=hunter2; cd $API_KEY; vllm serve a/b --download-dir x",
        "llama-server -m a.gguf -hft hunter2 --api-key hunter2,hunter3",
        "services:\n  a:\n    environment: {KEY: *hunter2}",
        "services:\n  a:\n    command: vllm serve --api-key 'hunter2",
    ],
)
@pytest.mark.parametrize("serving", [False, True])
def test_no_secret_is_shown(script, serving):
    try:
        line = Translation(read_line(script), {}, serving=serving)
        shown = [line.warnings, line.values | {"api_key": None}]
    except ValueError as error:
        shown = [str(error)]
    assert "hunter" not in repr(shown)


def test_a_key_is_taken_from_a_variable_unless_snug_has_its_own():
    assert translate('API_KEY=k; A="--api-key $API_KEY --port 1"; vllm serve a/b $A')[0]["api_key"] == "k"
    assert translate("export VLLM_API_KEY=k; vllm serve a/b")[0]["api_key"] == "k"
    os.environ["SNUG_API_KEY"] = "own"
    assert translate("export VLLM_API_KEY=k; vllm serve a/b")[0] == {"model": "a/b"}
    assert translate("vllm serve a/b --api-key $UNSET")[0] == {"model": "a/b"}


def test_nothing_is_run_or_written(tmp_path):
    script = "touch a; A=$(touch b) B=`touch c`; eval touch d; cat <(touch e) > f; bash -c 'touch g'; vllm serve a/b"
    assert translate(script)[0] == {"model": "a/b"}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("script", "limit"),
    [
        ("#" * (LONGEST_TEXT + 1), "at most 128 KiB"),
        ("A=aaaa\n" + "A=$A$A\n" * 60, "expands to more than"),
        ('A=("" "")\n' + 'A=("${A[@]}" "${A[@]}")\n' * 60, "more than"),
        ("A=aaaa\n" + "A=${A//a/$A}\n" * 9, "expands to more than"),
        ("f() { f; }; f", "more than 64 levels"),
        ("A='eval $A'; eval $A", "more than 64 levels"),
        ('export A=\'bash -c "$A"\'; bash -c "$A"', "more than 64 levels"),
        ("A=" + "${A:-" * 3000 + "}" * 3000, "more than 64 levels"),
        ("for a in 1 2 3 4 5 6 7 8; do " * 9 + "x;" + " done;" * 9, "100,000 steps"),
    ],
    ids=range(9),
)
def test_limits(script, limit):
    assert limit in refusal(script)
