name: site

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read
  pages: write
  id-token: write

concurrency:
  group: pages

jobs:
  publish:
    runs-on: ubuntu-latest
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install ".[manual]"
      - run: sphinx-build --fail-on-warning --doctree-dir build/manual docs site/manual
      # A faulty entry is left off. The site is still published, and the last step fails.
      - id: build
        continue-on-error: true
        run: clbench leaderboard submissions --out site --repository "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - run: test -f site/index.html
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site
      - id: deployment
        uses: actions/deploy-pages@v5
      - if: steps.build.outcome == 'failure'
        run: exit 1
