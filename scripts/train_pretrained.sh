#!/usr/bin/env bash
# Trains the bundled weights, stage by stage, into runs/NAME.safetensors. Repeat it to resume.
#
# usage: scripts/train_pretrained.sh [STAGE...]
#
# Run it in the directory that holds SCANS, HEADS, HIPPOCAMPI, VOLUMES and EXAMS, which
# docs/pretrained.md describes. By default it trains every stage.
set -euo pipefail
selected=" $* "

train_stage() {
  local name=$1
  shift
  [[ $selected == "  " || $selected == *" $name "* ]] || return 0
  python -m srzoo train "$@" --workdir "runs/$name"
  # Each stage continues from its predecessor's last step. float16 costs under 0.01 dB.
  local dtype=float32
  [[ $name == mri-* || $name == *-kspace-x2 ]] && dtype=float16
  python -c "import srzoo; srzoo.load('runs/$name', 'latest').save('runs/$name.safetensors', '$dtype')"
}

DATA="--data SCANS synthetic --data-weights 15 1"
train_stage trunk --model larmor $DATA --noisy-share 0.04 --patch-size 32 --steps 20000
train_stage mri-kspace-x2 --init runs/trunk.safetensors $DATA --noisy-share 0.04 --learning-rate 5e-4 --patch-size 48 --steps 600 --seed 1
train_stage mri-kspace-x3 --init runs/trunk.safetensors $DATA --scale 3 --noisy-share 0.04 --learning-rate 5e-3 --steps 9000
train_stage mri-kspace-x4 --init runs/trunk.safetensors $DATA --scale 4 --noisy-share 0.04 --learning-rate 5e-3 --steps 9000
train_stage mri-bd-x2 --init runs/mri-kspace-x2.safetensors $DATA --degradation bd --learning-rate 3e-3 --patch-size 32 --steps 2500
train_stage mri-bd-x3 --init runs/mri-kspace-x3.safetensors $DATA --degradation bd --learning-rate 3e-3 --steps 3000
train_stage mri-bd-x4 --init runs/mri-kspace-x4.safetensors $DATA --degradation bd --learning-rate 3e-3 --steps 3000
train_stage scanner-1 --init runs/mri-kspace-x2.safetensors $DATA --degradation scanner --learning-rate 3e-3 --patch-size 32 --batch-size 6 --steps 14000
# The bundled weights continue from step 16,188 of this run.
train_stage scanner-2 --init runs/scanner-1.safetensors $DATA --learning-rate 3e-3 --patch-size 32 --batch-size 6 --steps 36000 --seed 1
train_stage mri-scanner-x2 --init runs/scanner-2.safetensors $DATA --learning-rate 1.6e-3 --patch-size 32 --batch-size 6 --steps 12000 --seed 2
THICK="--data HEADS SCANS HIPPOCAMPI synthetic --data-weights 12 6 1 1 --slice-profile gaussian"
train_stage slices-1 --model larmor --blocks 6 --degradation slices $THICK --learning-rate 5e-3 --steps 40000
train_stage slices-2 --init runs/slices-1.safetensors $THICK --learning-rate 4e-3 --steps 100000 --seed 1
train_stage slices-3 --init runs/slices-2.safetensors $THICK --learning-rate 5e-4 --patch-size 48 --steps 4000 --seed 2
train_stage slices-4 --init runs/slices-3.safetensors --blocks 9 $THICK --noisy-share 0.05 --learning-rate 3e-3 --patch-size 28 --batch-size 6 --steps 60000 --seed 3
train_stage mri-slices --init runs/slices-4.safetensors $THICK --noisy-share 0.05 --learning-rate 3e-4 --patch-size 48 --steps 1200 --seed 4
train_stage csn-small-kspace-x2 --model csn-small --data SCANS
train_stage fc2n-light-kspace-x2 --model fc2n-light --data SCANS --recipe fast --steps 2000
EXAM="--data EXAMS VOLUMES SCANS --data-weights 6 3 0.3 --references planes contrasts --noisy-share 0.03 --pool-gb 3"
train_stage mri-exam --init mri-slices --freeze head block output $EXAM --learning-rate 3e-3 --patch-size 28 --batch-size 6 --steps 19000
