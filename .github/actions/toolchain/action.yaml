name: Toolchain
description: The Rust that Cargo.toml names, and micromamba for scripts/tools
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
        rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
        rustup default "$version"
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
