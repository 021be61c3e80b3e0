name: submissions

on:
  pull_request:
    paths: ["submissions/**"]

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-latest
    steps:
      # The checker comes from the base branch, so that a pull request cannot change what judges it.
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          path: proposed
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install ./base
      - run: clbench verify proposed/submissions
      - run: clbench leaderboard proposed/submissions --out site
      - name: Only maintainers mark reruns
        if: ${{ !contains(fromJSON('["OWNER", "MEMBER", "COLLABORATOR"]'), github.event.pull_request.author_association) }}
        run: diff base/submissions/reruns.toml proposed/submissions/reruns.toml
