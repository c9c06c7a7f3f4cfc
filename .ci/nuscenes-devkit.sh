# Builds a venv for nuscenes-devkit, which pins an old NumPy. Sourced by .ci/run, from the root.

devkit_venv="$PWD/build/nuscenes-devkit"
export GATHERLESS_NUSCENES_PYTHON="$devkit_venv/bin/python"

if ! "$GATHERLESS_NUSCENES_PYTHON" -c "import nuscenes.eval.detection.evaluate" 2>/dev/null; then
    # Only what its evaluation imports. Python 3.13 has no wheel of NumPy 1.
    "${DEVKIT_PYTHON:-python3}" -m venv --clear "$devkit_venv"
    "$devkit_venv/bin/pip" install --quiet --no-compile "numpy<2" \
        cachetools matplotlib opencv-python-headless pyquaternion scikit-learn "shapely~=2.0.3" tqdm
    "$devkit_venv/bin/pip" install --quiet --no-compile --no-deps nuscenes-devkit==1.2.0
    "$GATHERLESS_NUSCENES_PYTHON" -c "import nuscenes.eval.detection.evaluate"
fi
