# For .github/workflows. With no server, each shard keeps its own store, and the last job merges them.
# A hosted Ubuntu runner gives root through sudo, which is all that nmz needs.
name: nmz
on:
  schedule: [{ cron: "0 1 * * *" }]
  workflow_dispatch:
permissions:
  contents: read
env:
  CAMPAIGN: nightly-${{ github.run_id }}

jobs:
  shard:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v4
      - run: cargo install --locked --git "${{ vars.NMZ_REPOSITORY }}" nmz
      - run: sudo env "PATH=$PATH" nmz test tests --keep-going --campaign "$CAMPAIGN" --shard ${{ matrix.shard }}/4 --store store
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with: { name: "store-${{ matrix.shard }}", path: store, overwrite: true }

  report:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - run: cargo install --locked --git "${{ vars.NMZ_REPOSITORY }}" nmz
      - uses: actions/download-artifact@v4
        with: { pattern: store-*, path: stores }
      - run: nmz merge stores/* && nmz report --campaign "$CAMPAIGN" --junit-xml results.xml
      - uses: actions/upload-artifact@v4
        with:
          name: report
          path: |
            nmz-report.html
            results.xml
