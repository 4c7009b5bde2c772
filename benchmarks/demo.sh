#!/bin/sh
# A tour of the main job. Run it from the top of the project; files go to the folder that is named.
set -eu
out=${1:-out}
mkdir -p "$out"
run() {
    printf '\n$ %s\n' "$*"
    "$@"
}

echo "== Compile a model, and read its inverse"
run sccnf compile models/eight_schools.ppl --plot "$out/eight_schools.png"

printf '\n== One data set: eight schools, with each flow\n'
run sccnf infer models/eight_schools.ppl models/data/eight_schools.json --ess 4000
run sccnf infer models/eight_schools.ppl models/data/eight_schools.json --flow ffjord --seconds 20

printf '\n== A thousand data sets: train once, then answer every voxel\n'
run sccnf simulate models/diffusion_mri.ppl -n 1000 -o "$out/voxels.csv" --truth "$out/truth.csv"
run sccnf train models/diffusion_mri.ppl -o "$out/diffusion_mri.sccnf" --seconds 15
run sccnf infer "$out/diffusion_mri.sccnf" "$out/voxels.csv" -o "$out/summary.csv"
run cut -d, -f1-6,14-18 "$out/summary.csv" | head -n 7
