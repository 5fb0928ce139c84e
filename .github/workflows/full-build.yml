# Builds and verifies the full CPU wheel of every recipe. Each takes hours, so it needs a large runner:
# 32 cores, 96 GB of memory, 100 GB of disk, Docker and internet access. LARGE_RUNNER names its label.
name: Full build

on:
  schedule:
    - cron: "0 2 1 * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  recipes:
    runs-on: ubuntu-latest
    outputs:
      lines: ${{ steps.list.outputs.lines }}
    steps:
      - uses: actions/checkout@v4
      - id: list
        run: |
          lines=$(basename -s .toml recipes/releases/*.toml | jq -Rnc '[inputs]')
          echo "lines=$lines" >>"$GITHUB_OUTPUT"

  build:
    needs: recipes
    runs-on: ${{ vars.LARGE_RUNNER || 'self-hosted' }}
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        tf: ${{ fromJSON(needs.recipes.outputs.lines) }}
    env:
      TFBUILD_TF: ${{ matrix.tf }}
      TFBUILD_HOME: ${{ github.workspace }}/state
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install .
      - run: tfbuild wheel --runner docker --output wheels
      - run: tfbuild verify wheels/tensorflow-*.whl --with tensorflow-text
      - run: tfbuild compare --workload inception-v3 --workload math --markdown >>"$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: tensorflow-${{ matrix.tf }}
          path: |
            wheels
            state/logs
