#!/usr/bin/env bash
# The GPU tests, benchmarks and profiles, in stages meant to take under ten minutes each.
#
#   benchmarks/gpu.sh all | STAGE...
#
# Stages: tests, layouts, speed, loss, profile, checkpoint. Logs go to $OUT (default build/gpu). The data are
# $DATASET, by default Python's standard library, which is too small for `loss` to mean much.
#
# For a machine that has torch but no network, run the stage `wheels` on one with a network and copy .whl/
# along with the source. The other stages then install from there, outside the machine's own environment.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-build/gpu}
export PYTHONUNBUFFERED=1

wheels() {
  # What the usual PyTorch images lack, for Python 3.12 on x86-64.
  rm -rf .whl
  "$python" -m pip wheel -q --no-deps -c constraints.txt -w .whl deepspeed
  "$python" -m pip download -q --no-deps -c constraints.txt -d .whl --only-binary=:all: --python-version 3.12 \
    --platform manylinux_2_28_x86_64 --platform manylinux_2_24_x86_64 --platform manylinux2014_x86_64 \
    annotated-types backports.zstd braceexpand hjson megatron-core pydantic pydantic-core typing-extensions \
    typing-inspection webdataset
}

install() {
  [ -d .whl ] || return 0
  site=$(mktemp -d)
  "$python" -m pip install -q --no-index --no-deps --no-build-isolation --target "$site" .whl/*.whl .
  export PYTHONPATH=$site
}

tests() { "$python" -m pytest --gpu -q tests/model tests/train tests/checkpoint tests/infer; }
layouts() { "$python" -m pytest --gpu -q tests/parallel tests/cli tests/launch/test_local.py; }

shape=(model.layers=12 model.width=768 model.heads=12 model.vocab_size=32768 data.seq_len=1024)
speed() { "$python" benchmarks/training.py "$data" "${shape[@]}" --only speed --speed-batch 128 --micro-batches 32; }
loss() {
  "$python" benchmarks/training.py "$data" "${shape[@]}" --only loss --loss-batch 32 --rates 6e-4 1.2e-3 \
    --plot "$out/loss.png"
}
profile() {
  local keys=("data.path=$data" train.compile=true)
  "$python" benchmarks/step_profile.py gpt2 "${keys[@]}" model.vocab_size=50257
  "$python" benchmarks/step_profile.py decoder-1b "${keys[@]}" model.vocab_size=32768 train.batch=128
}
checkpoint() { "$python" benchmarks/checkpoint.py "$data"; }

[ "${1:-all}" = all ] && set -- tests layouts speed loss profile checkpoint
[ "$1" = wheels ] && { wheels; exit; }
install
mkdir -p "$out"
data=${DATASET:-$("$python" -P -c 'from manyheads.train.demo import stdlib_dataset; print(stdlib_dataset())')}
status=0
for stage in "$@"; do
  "$stage" 2>&1 | tee "$out/$stage.log" || status=1
done
exit $status
