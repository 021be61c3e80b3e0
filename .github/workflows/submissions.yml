name: submissions

on:
  pull_request:
    paths: ["submissions/**"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  verify:
    runs-on: ubuntu-latest
    steps:
      # This is the pull request merged into the base branch, with both parents.
      - uses: actions/checkout@v7
        with:
          path: proposed
          fetch-depth: 2
          persist-credentials: false
      # The event's own base commit can be older than the one that was merged into.
      - name: Check out the base branch
        run: git -C proposed worktree add --detach ../base HEAD^1
      - name: An outsider only adds an entry
        if: ${{ !contains(fromJSON('["OWNER", "MEMBER", "COLLABORATOR"]'), github.event.pull_request.author_association) }}
        run: |
          git -C proposed diff --name-status HEAD^1 HEAD -- ':!submissions' >others.txt
          git -C proposed diff-tree HEAD^1:submissions HEAD:submissions | sed '/^:000000 040000 /d' >>others.txt
          if [ -s others.txt ]; then
            echo "Only add a new folder to submissions/. Undo these changes:"
            cat others.txt
            exit 1
          fi
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      # The checker comes from the base branch, so that a pull request's own code does not run.
      - run: pip install ./base
      - name: Each changed entry verifies, and names its authors and licence
        run: |
          touch report.txt
          git -C proposed diff-tree -z --name-only HEAD^1:submissions HEAD:submissions |
            while IFS= read -r -d '' name; do
              if [ -d "proposed/submissions/$name" ]; then
                clbench verify "proposed/submissions/$name" | tee -a report.txt
              fi
            done
          ! grep 'does not yet name' report.txt
      # Duplicates show only among all entries. A fault that the base branch has is not this author's.
      - name: The entries still fit together
        run: |
          fit() { clbench verify "$1/submissions" && clbench leaderboard "$1/submissions" --out "site-$1"; }
          fit proposed || ! fit base
