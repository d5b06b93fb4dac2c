"""These are the commands. Each imports what it needs when it runs, so that `snug --help` never waits for torch."""

import gc
import json
import logging
import os
import sys
from dataclasses import replace
from typing import Annotated

import typer

from snugllm import __version__
from snugllm.cli.command_line import FlexibleCommand
from snugllm.cli.flags import with_flags
from snugllm.cli.gpus import gpu_table
from snugllm.compat.adoption import refuse_to_drop_vllms_key
from snugllm.spec.catalogue import find_gpu_or_none, known_gpus
from snugllm.spec.errors import SnugError, describe
from snugllm.spec.options import Options
from snugllm.spec.sampling import SamplingParams
from snugllm.spec.server_options import ServerOptions
from snugllm.system.console import show_notices, traceback_if_asked

logger = logging.getLogger(__name__)

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A Hugging Face id, a folder, a GGUF file or OWNER/REPO:QUANT. --config or --from-command may name it.",
    ),
]
System = Annotated[str | None, typer.Option(help="A system message.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_WITH_GPU = "with this GPU: a name from `snug gpus`, a JSON file, or none"

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"snug {__version__}")
        raise typer.Exit


@app.callback()
def snug(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serve mixture-of-experts models on the hardware at hand. If the plan says it fits, it runs."""


@app.command(cls=FlexibleCommand)
@with_flags
def plan(
    model: Model,
    options: ServerOptions,
    warnings: list[str],
    as_json: Json = False,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help=f"Plan for another machine, {_WITH_GPU}.")] = None,
    explained: Annotated[bool, typer.Option("--explain", help="Give the reason for each backend and tile.")] = False,
) -> None:
    """Say whether and how fast a model runs on this machine or another, without its weights, and check its files."""
    its_gpu = None if gpu is None else find_gpu_or_none(gpu)

    gc.set_threshold(200_000)  # Searching torch's objects for cycles would take a third of the time.
    from snugllm.cli.explain import explain
    from snugllm.cli.report import report
    from snugllm.engine.startup.advice import advise
    from snugllm.engine.startup.forecast import Forecast
    from snugllm.engine.startup.probe import suppose
    from snugllm.engine.startup.sequence import Startup
    from snugllm.planner.expected import speed_to_json

    absent = None if gpu is None else suppose(its_gpu, options.engine)
    startup = Startup(model, options.engine, absent)
    made = startup.review()
    made = replace(made, warnings=(*made.warnings, *warnings))
    forecast = Forecast.of_plan(made, startup.deployment)
    if as_json:
        print(json.dumps(made.to_json() | speed_to_json(forecast.speed), indent=2))
    else:
        print(report(forecast, advise(forecast), options))
        if explained:
            print(f"\n{explain(made)}")
    gc.freeze()  # A search at exit would take a second more.
    raise typer.Exit(0 if made.fits else 1)


@app.command(cls=FlexibleCommand)
@with_flags
def compare(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="As for `snug plan`. A repository of GGUF files gives all.")
    ],
    options: Options,
    as_json: Json = False,
    gpu: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"Compare on another machine, {_WITH_GPU}. Repeat it.")
    ] = None,
) -> None:
    """Put models, formats and machines side by side: whether memory fits, the context and the expected speed."""
    their_gpus = [find_gpu_or_none(name) for name in gpu or []]

    gc.set_threshold(200_000)
    from snugllm.cli.compare import compare, comparison_table
    from snugllm.engine.startup.probe import probe, suppose

    machines = [suppose(each, options) for each in their_gpus] or [probe(options)]
    rows = compare(models, machines, options)
    print(json.dumps([row.to_json() for row in rows], indent=2) if as_json else comparison_table(rows))
    gc.freeze()


@app.command()
def gpus() -> None:
    """List the accelerators that `snug plan --gpu` knows."""
    print(gpu_table(known_gpus().values()))


@app.command(cls=FlexibleCommand)
@with_flags
def serve(
    model: Model,
    options: ServerOptions,
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Port to listen on; 0 takes a free one.")] = 8000,
) -> None:
    """Plan, load and serve a model through OpenAI's and Anthropic's APIs."""
    from snugllm.server.serve import serve

    refuse_to_drop_vllms_key(options.api_key)
    serve(model, options, host, port)


@app.command(cls=FlexibleCommand)
@with_flags
def generate(
    model: Model,
    prompt: Annotated[str, typer.Option(help="A message to answer.", show_default=False)],
    options: Options,
    params: SamplingParams,
    system: System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")] = False,
) -> None:
    """Write one answer to standard output."""
    from snugllm.cli.talk import answer_once

    answer_once(model, options, params, prompt=prompt, system=system, raw=raw)


@app.command(cls=FlexibleCommand)
@with_flags
def chat(model: Model, options: Options, params: SamplingParams, system: System = None) -> None:
    """Hold a conversation in the terminal."""
    from snugllm.cli.talk import converse

    converse(model, options, params, system=system)


@app.command(cls=FlexibleCommand)
@with_flags
def bench(
    model: Model,
    options: Options,
    as_json: Json = False,
    prompt_tokens: Annotated[
        int | None, typer.Option(min=1, help="The prompt to prefill; 4096 on a GPU, and 512 on the CPU.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="Requests that decode together.")] = 1,
    decode_from: Annotated[int, typer.Option(min=1, help="Tokens in the prompt of each of them.")] = 16,
    steps: Annotated[int, typer.Option(min=1, help="Decode steps to time.")] = 64,
    repeats: Annotated[int, typer.Option(min=1, help="Each time is the median of this many.")] = 3,
) -> None:
    """Measure prefill and decode beside this machine's floor, and show where the time goes."""
    from snugllm.cli.bench.session import Workload, measure
    from snugllm.cli.speeds import speed_report

    workload = Workload(prompt_tokens, batch, decode_from, steps)
    measured = measure(model, options, workload, repeats)
    print(json.dumps(measured.to_json(), indent=2) if as_json else speed_report(measured))


@app.command(cls=FlexibleCommand)
@with_flags
def tune(model: Model, options: Options) -> None:
    """Time the tiles that fit this GPU, without the model's weights. Later plans take the winners."""
    from snugllm.cli.tune.session import tune
    from snugllm.cli.tuned import tuning_report
    from snugllm.planner.winners import winners_file

    print(tuning_report(tune(model, options).values(), winners_file()))


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    show_notices()
    try:
        app(prog_name="snug")
    except Exception as error:
        traceback_if_asked()
        logger.error(describe(error))
        sys.exit(error.exit_status if isinstance(error, SnugError) else 1)
