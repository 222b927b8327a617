#!/usr/bin/env bash
# The GPU tests, benchmarks and profiles, in stages meant to take under ten minutes each.
#
#   benchmarks/gpu.sh all | STAGE...
#
# Stages: tests, tasks, layouts, speed, loss, profile, families, xl, checkpoint. Logs go to $OUT (default build/gpu).
# The data are $DATASET, by default Python's standard library, which is too small for `loss` to mean much.
# Not part of `all`: `translation`, which needs $PAIRS, and `tuning`, which needs $CHATS, and without a network $MODEL.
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
    typing-inspection webdataset sacrebleu portalocker colorama tabulate lxml peft
}

install() {
  [ -d .whl ] || return 0
  site=$(mktemp -d)
  "$python" -m pip install -q --no-index --no-deps --no-build-isolation --target "$site" .whl/*.whl .
  export PYTHONPATH=$site
}

tests() {
  # Without those that need the network or the harness.
  "$python" -m pytest --gpu -q tests/model tests/checkpoint tests/infer \
    --ignore tests/checkpoint/test_real_models.py --ignore tests/infer/test_harness.py
}
tasks() { "$python" -m pytest --gpu -q tests/train; }
layouts() { "$python" -m pytest --gpu -q tests/parallel tests/cli tests/launch/test_local.py; }

shape=(model.layers=12 model.width=768 model.heads=12 model.vocab_size=32768 data.seq_len=1024 train.batch=64)
race() {
  local peers=(Trainer loop)
  "$python" -c 'import litgpt' 2>/dev/null && peers+=(litgpt)
  "$python" benchmarks/training.py "$data" "${shape[@]}" --peers "${peers[@]}" --compile true --micro-batches 32 \
    --speed-batch 64 --results "$out/training.jsonl" "$@"
}
speed() { race --minutes; }
loss() { race --peers loop --minutes 4 --batches 64 --rates 1e-3 --shares 0.5 --plot "$out/loss.png"; }
profile() {
  local keys=("data.path=$data" train.compile=true train.stop_at=14 log.profile=11 log.seconds=1 eval.tokens=1024)
  "$python" -m manyheads train gpt2 "${keys[@]}" model.vocab_size=50257 "run.dir=$(mktemp -d)"
  "$python" -m manyheads train decoder-1b "${keys[@]}" model.layers=26 model.vocab_size=32768 train.batch=128 \
    "run.dir=$(mktemp -d)"
}
xl() {
  "$python" benchmarks/transformer_xl.py train train.micro_batch=22
  "$python" benchmarks/transformer_xl.py evaluate
}
translation() {
  local run
  run=$(mktemp -d)
  "$python" -m manyheads train transformer-small "data.path=${PAIRS:?name a dataset of pairs}" "run.dir=$run"
  "$python" -m manyheads eval "$run"
}
families() { "$python" benchmarks/families.py model.width=768 model.heads=12; }
tuning() {
  "$python" benchmarks/generation.py ${MODEL:+"$MODEL"}
  "$python" benchmarks/lora.py "${CHATS:?name a file of chats}" ${MODEL:+"$MODEL"}
}
checkpoint() { "$python" benchmarks/checkpoint.py "$data"; }

[ "${1:-all}" = all ] && set -- tests tasks layouts speed loss profile families xl checkpoint
[ "$1" = wheels ] && { wheels; exit; }
install
mkdir -p "$out"
data=${DATASET:-$("$python" -P -c 'from manyheads.train.demo import stdlib_dataset; print(stdlib_dataset())')}
status=0
for stage in "$@"; do
  "$stage" 2>&1 | tee "$out/$stage.log" || status=1
done
exit $status
