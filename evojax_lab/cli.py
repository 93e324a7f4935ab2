"""The `evojax-lab` command. JAX loads only inside the commands that need it."""

import itertools
import json
import pathlib
import platform
import statistics
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from typing import Annotated, Any

import typer

import evojax_lab as el

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        typer.echo(f"evojax-lab {version('evojax-lab')}")
        raise typer.Exit


@app.callback()
def _main(
    _: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Run evolution experiments on JAX."""


@app.command("list")
def list_recipes() -> None:
    """List the recipes."""
    summaries = el.experiments.summaries()
    for name, summary in summaries.items():
        typer.echo(f"{name:{max(map(len, summaries))}}  {summary}")


@app.command()
def info(
    name: Annotated[str, typer.Argument(help="The recipe whose path is shown.")] = "cartpole",
) -> None:
    """Show the versions, the devices, and the path that a run of a recipe takes on them."""
    import jax

    from evojax_lab.core import devices

    el.use_all_cores()
    typer.echo(f"{'python':12}{platform.python_version()}")
    for package in ("evojax-lab", "jax", "jaxlib", "flax", "optax", "gymnax"):
        typer.echo(f"{package:12}{version(package)}")
    typer.echo(f"{'devices':12}{devices.as_text(jax.devices())}")
    devices.warn_of_idle_gpu()
    try:
        recipe = el.experiments.get(name)
    except (ImportError, ValueError) as error:
        raise _refusal(str(error)) from error
    typer.echo(f"\nThe recipe {name}:\n{el.explain(recipe.strategy, recipe.problem)}")


@app.command()
def run(
    names: Annotated[list[str], typer.Argument(help="Recipes, from `evojax-lab list`.")],
    seed: Annotated[int, typer.Option(min=0, help="The first seed.")] = 0,
    seeds: Annotated[int, typer.Option(min=1, help="How many seeds to run.")] = 1,
    out: Annotated[pathlib.Path, typer.Option(help="Where to write.")] = pathlib.Path("runs"),
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    checkpoint_dir: Annotated[
        pathlib.Path | None, typer.Option(help="Save the runs here, and resume those that are.")
    ] = None,
) -> None:
    """Run recipes, and write their solutions, histories and figures."""
    from evojax_lab.experiments.report import run_and_write

    el.use_all_cores()
    try:
        recipes = {name: el.experiments.get(name) for name in names}
    except (ImportError, ValueError) as error:
        raise _refusal(str(error)) from error
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise _refusal(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from error

    results: dict[str, list[el.Result]] = {}
    rows = []
    for name, s in itertools.product(recipes, range(seed, seed + seeds)):
        place = pathlib.Path(name, f"seed-{s}")
        saved = checkpoint_dir and checkpoint_dir / place
        try:
            result, row = run_and_write(
                recipes[name], s, out / place, draw=s == seed, checkpoint_dir=saved
            )
        except (OSError, ValueError) as error:
            raise _refusal(str(error)) from error
        results.setdefault(name, []).append(result)
        rows.append({"recipe": name} | row)
        if result.stop_reason == "interrupted":
            break
    curve = (out if len(recipes) > 1 else out / names[0]) / "history.png"
    runs = [run for group in results.values() for run in group]
    metric = "qd_score" if all("qd_score" in run.history for run in runs) else None
    el.plot.history(results, curve, metric=metric)

    if as_json:
        typer.echo(json.dumps(rows, indent=2))
    else:
        _print_table(rows)
        for note in _notes(rows, any(recipe.problem.stochastic for recipe in recipes.values())):
            typer.echo(note)
        drawn = [file for row in rows if row["seed"] == seed for file in row["files"]]
        others = [f"and the other seeds' solutions and histories in {out}"] * (
            len(rows) > len(results)
        )
        typer.echo("\n  ".join(["wrote", str(curve), *drawn, *others]))
    if rows[-1]["stop_reason"] == "interrupted":
        raise typer.Exit(130)


def _refusal(message: str) -> typer.Exit:
    typer.echo(f"Error: {message}", err=True)
    return typer.Exit(2)


def _notes(rows: list[dict[str, Any]], is_stochastic: bool) -> Iterator[str]:
    yield f"ran on: {', '.join(dict.fromkeys(row['hardware'] for row in rows))}"
    if is_stochastic:
        yield "value: the winner's mean on fresh episodes or batches, which did not choose it"
    if any("accuracy" in row["findings"] for row in rows):
        yield "right: its accuracy on held-out data"
    for name, measure in {row["recipe"]: row["measure"] for row in rows}.items():
        if measure:
            yield f"value of {name}: its {measure['name']}"
    for row in rows:
        if others := [f"{name} {x}" for name, x in row["findings"].items() if name != "accuracy"]:
            yield f"{row['recipe']}, seed {row['seed']}: {', '.join(others)}"


def _print_table(rows: list[dict[str, Any]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    has_accuracy = any("accuracy" in row["findings"] for row in rows)
    headers = "recipe", "seed", "value", *["right"] * has_accuracy, "reference"
    table = Table(*headers, "gens", "stopped on", "time", box=box.SIMPLE_HEAD)
    table.pad_edge = False
    table.collapse_padding = True

    def medians(group: list[dict[str, Any]]) -> list[str]:
        shares = [row["findings"]["accuracy"] for row in group if "accuracy" in row["findings"]]
        right = f"{statistics.median(shares):.1%}" if shares else ""
        reference = group[0]["reference"]
        style = ".1%" if shares else ",.0f" if reference and reference["value"] > 1e4 else ".4g"
        value = statistics.median((row["measure"] or row)["value"] for row in group)
        return [
            f"{value:{'.4g' if shares else style}}",
            *[right] * has_accuracy,
            f"{reference['name']} {reference['value']:{style}}" if reference else "",
        ]

    for name, same in itertools.groupby(rows, lambda row: row["recipe"]):
        group = list(same)
        for row in group:
            spent = str(row["generations"]), row["stop_reason"], f"{row['seconds']:.1f} s"
            table.add_row(name, str(row["seed"]), *medians([row]), *spent)
        if len(group) > 1:
            table.add_row(name, "median", *medians(group), style="bold")
    Console().print(table)
