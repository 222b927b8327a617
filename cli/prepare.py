"""`manyheads prepare`."""

import re
from typing import Annotated, Any

import typer

from ..configs import UserError
from .output import JsonFlag, emit
from .submit import emit_jobs


def _files(help: str) -> Any:
    return typer.Option(metavar="FILE", help=help)


def prepare(
    inputs: Annotated[
        list[str] | None, typer.Argument(metavar="INPUT...", help="Files, folders, globs or brace ranges.")
    ] = None,
    *,
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder to write the dataset to.")],
    valid: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT", help="Validation data; may be repeated. Without it, some is held out."),
    ] = None,
    source: Annotated[list[str] | None, _files("For pairs, a source on each line; may be repeated.")] = None,
    target: Annotated[list[str] | None, _files("The targets of --source, line by line.")] = None,
    valid_source: Annotated[list[str] | None, _files("Like --source, for validation.")] = None,
    valid_target: Annotated[list[str] | None, _files("The targets of --valid-source.")] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            help="bytes, words, a SentencePiece .model file, a prepared dataset, or a Hugging Face name or "
            "folder. Without it, a SentencePiece model is trained."
        ),
    ] = None,
    vocab_size: Annotated[int | None, typer.Option(help="By default it suits the size of the text.")] = None,
    text_key: Annotated[
        str | None,
        typer.Option(help="The field or column that holds the text. Alone, it makes a dataset of plain text."),
    ] = None,
    label_key: Annotated[
        str | None, typer.Option(help="The field or column that holds the class or the tags, if not `label`.")
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(help="text, json, csv, tsv, parquet, tar or megatron. By default each file's name tells."),
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="Of text that is not UTF-8, such as cp1252.")] = None,
    skip_bad_records: Annotated[
        bool, typer.Option("--skip-bad-records", help="Count bad records instead of stopping at one.")
    ] = False,
    shard_tokens: Annotated[int | None, typer.Option(help="Tokens in a shard. [default: 2^28]")] = None,
    workers: Annotated[int | None, typer.Option(help="Processes. By default, one for each core.")] = None,
    tokenizer_only: Annotated[
        bool, typer.Option("--tokenizer-only", help="Only train a tokenizer, for several datasets to share.")
    ] = False,
    plan: Annotated[
        bool, typer.Option("--plan", help="For several machines: only fix the tokenizer and the parts.")
    ] = False,
    task: Annotated[
        str | None, typer.Option(metavar="I/N", help="Write share I of N of the planned parts, from 0.")
    ] = None,
    finish: Annotated[bool, typer.Option("--finish", help="Join the written parts into the dataset.")] = False,
    slurm: Annotated[
        bool, typer.Option("--slurm", help="Write the parts in a job array. Takes slurm.KEY=VALUE after the inputs.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Turn text, records or images into a dataset. Run again, it continues where it stopped."""
    from .. import data

    if sum([tokenizer_only, plan, task is not None, finish, slurm]) > 1:
        raise UserError("give only one of --tokenizer-only, --plan, --task, --finish and --slurm")
    keys = [word for word in inputs or [] if slurm and re.match(r"slurm\.[\w.]+=", word)]
    inputs = [word for word in inputs or [] if word not in keys]
    if not any([inputs, source, target, valid, valid_source, valid_target, task, finish]):
        raise UserError(f"say what to read: manyheads prepare INPUT... --out {out}")
    options: dict[str, Any] = {
        "source": source or (),
        "target": target or (),
        "tokenizer": tokenizer,
        "vocab_size": vocab_size,
        "text_key": text_key,
        "label_key": label_key,
        "format": format,
        "encoding": encoding,
        "skip_bad_records": skip_bad_records,
        "workers": workers,
    }
    if task is not None:
        if not (share := re.fullmatch(r"(\d+)/(\d+)", task)):
            raise UserError(f"--task {task} is not of the form I/N, such as 0/8")
        data.write_parts(out, int(share[1]), int(share[2]), workers=workers)
        result = {"path": out, "task": task}
    elif finish:
        result = data.finish_parts(out)
    elif tokenizer_only:
        result = {"path": out, "vocab_size": data.prepare_tokenizer(inputs, out, **options).vocab_size}
    else:
        options |= {"valid": valid or (), "valid_source": valid_source or (), "valid_target": valid_target or ()}
        options["shard_tokens"] = shard_tokens
        if slurm:
            from ..launch import submit_preparation

            return emit_jobs(submit_preparation(inputs, out, keys, **options), as_json)
        if plan:
            result = {"path": out, "parts": data.plan_parts(inputs, out, **options)}
        else:
            result = data.prepare(inputs, out, **options)
    emit(result, as_json)
