name: checks

on:
  pull_request:
    paths-ignore: ["submissions/**"]
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    container: python:3.12-bookworm
    steps:
      - uses: actions/checkout@v7
      - run: .ci/run
