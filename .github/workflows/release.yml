name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  build:
    strategy:
      matrix:
        include:
          # Building in the container makes the binaries require Debian 12's glibc, not the runner's newer one.
          - { name: linux-amd64, runner: ubuntu-26.04, container: "rust:1.100-bookworm" }
          - { name: linux-arm64, runner: ubuntu-26.04-arm, container: "rust:1.100-bookworm" }
          - { name: darwin-amd64, runner: macos-15-intel }
          - { name: darwin-arm64, runner: macos-15 }
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.100 --profile minimal && cargo +1.100 build --release --locked
      - name: Create the archive
        env:
          PACKAGE_DIR: kprov-${{ github.ref_name }}-${{ matrix.name }}
        run: |
          mkdir -p "$PACKAGE_DIR/completions"
          cp -r target/release/kprov README.md CHANGELOG.md LICENSE docs packaging "$PACKAGE_DIR"
          "$PACKAGE_DIR/kprov" man "$PACKAGE_DIR/man"
          for shell in bash fish zsh; do "$PACKAGE_DIR/kprov" completions $shell >"$PACKAGE_DIR/completions/kprov.$shell"; done
          tar -czf "$PACKAGE_DIR.tar.gz" "$PACKAGE_DIR"
      - uses: actions/upload-artifact@v4
        with: { name: "${{ matrix.name }}", path: "*.tar.gz" }
  publish:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: { merge-multiple: true }
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum ./*.tar.gz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft ./*.tar.gz SHA256SUMS
