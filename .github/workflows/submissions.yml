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
      # The checker comes from the base branch, so that a pull request's own code does not run.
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
      - shell: bash
        run: clbench verify proposed/submissions | tee report.txt
      - name: Every entry names its authors and licence
        run: "! grep 'does not yet name' report.txt"
      - run: clbench leaderboard proposed/submissions --out site
      - name: An outsider only adds an entry
        if: ${{ !contains(fromJSON('["OWNER", "MEMBER", "COLLABORATOR"]'), github.event.pull_request.author_association) }}
        run: |
          diff --recursive --brief --exclude .git --exclude build --exclude '*.egg-info' base proposed >changes.txt || true
          ! grep --invert-match '^Only in proposed/submissions: ' changes.txt
