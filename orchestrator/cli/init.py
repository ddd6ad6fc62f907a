"""The `masksweep init` command, which writes a commented sweep file that runs without changes."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.console.terminal import Terminal
from tasks.core.errors import InputError

SCHEMA = "masksweep.schema.json"
STARTER = f"""\
# yaml-language-server: $schema={SCHEMA}
# Every dataset x model x strategy x seed is one cell. `masksweep list` shows every name and setting.

datasets:
  - digits                                # needs no download; also cifar10, cifar100, svhn, imagenette, imagenet
  # - {{name: pets, path: data/pets}}       # your own: train/ and val/ with a folder for each class, or Parquet

models:
  - name: tiny-vit
    arch: vit_tiny_patch16_224            # any timm name
    weights: random                       # or pretrained, a checkpoint's path, a URL, a Hugging Face repository
    image_size: 32
    args: {{patch_size: 8, embed_dim: 64, depth: 3, num_heads: 2}}
  # - resnet18.a1_in1k

strategies: [rand, greedy]                # add pretrained to evaluate the weights without training
seeds: [0]
patch: 5px                                # or a share of the input's area, such as 3%

train:                                    # a list gives a cell for each value, as in lr: [1e-3, 2e-3]
  unmasked_epochs: 10                     # epochs without masks first, for a new head or random weights
  epochs: 5
  optimizer: adamw
  lr: 2e-3
  schedule: one_cycle

evaluations:
  - {{kind: certify, masks: 3}}             # or masks: [3, 6]
  - {{kind: patch_drop, grid: 4, drop: [0%, 25%, 50%]}}

# exclude: [{{dataset: pets, strategy: greedy}}]
# resources: {{replicas: 2, gpus_per_replica: 1}}     # default: chosen to fit the machine or cluster
"""


def init(
    file: Annotated[Path, typer.Argument(metavar="[FILE]", help="The sweep file to write.")] = Path("sweep.yaml"),
) -> None:
    """Write a commented sweep file to start from.

    A JSON Schema is written beside the file, so that editors can check and complete it.
    """
    if file.exists():
        raise InputError(f"{file} already exists. Name another file: masksweep init NAME.yaml")
    from orchestrator.sweep.schema import json_schema

    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(STARTER)
    terminal = Terminal()
    schema = file.with_name(SCHEMA)
    text = json.dumps(json_schema(), indent=1) + "\n"
    if not schema.exists():
        schema.write_text(text)
        terminal.say(f"Wrote {file} and {schema}.")
    else:
        terminal.say(f"Wrote {file}.")
        if schema.read_bytes() != text.encode():
            renew = f"masksweep list --schema > {shlex.quote(str(schema))}"
            terminal.say(f"{schema} differs from this release's schema, and was left as it is. To renew it: {renew}")
    terminal.say(f"Next: masksweep plan {shlex.quote(str(file))}")
