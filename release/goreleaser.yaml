# Run by release/build, which sets the variables and makes the files that the archives take in.
version: 2
project_name: tflatch
dist: target/dist/work

snapshot:
  version_template: "{{ .Env.VERSION }}"

builds:
  - &tflatch
    id: tflatch
    binary: tflatch
    builder: rust
    tool: release/cargo
    command: build
    # Both at once, so that they share their dependencies' features.
    flags: [--release, --locked, --package=tflatch-cli, --package=terraform-provider-tflatch]
    targets: [x86_64-unknown-linux-musl, aarch64-unknown-linux-musl, x86_64-pc-windows-gnu]
  - &provider
    <<: *tflatch
    id: provider
    binary: terraform-provider-tflatch
  # Linking these needs Apple's SDK.
  - <<: *tflatch
    id: tflatch-macos
    targets: &macos [aarch64-apple-darwin, x86_64-apple-darwin]
    skip: &elsewhere '{{ ne .Runtime.Goos "darwin" }}'
  - <<: *provider
    id: provider-macos
    targets: *macos
    skip: *elsewhere

archives:
  # cargo-binstall and the setup action go by this name.
  - id: tflatch
    ids: [tflatch, tflatch-macos]
    name_template: "tflatch-{{ .Version }}-{{ .Target }}"
    wrap_in_directory: true
    formats: [tar.gz]
    format_overrides:
      - goos: windows
        formats: [zip]
    files:
      - README.md
      - CHANGELOG.md
      - LICENSE-*
      - docs/*
      - src: target/dist/files/THIRD-PARTY-LICENSES
        strip_parent: true
      - src: target/dist/files/completions
        dst: completions
      - src: target/dist/files/man
        dst: man
  # Registries and mirrors go by this one.
  - id: provider
    ids: [provider, provider-macos]
    name_template: "terraform-provider-tflatch_{{ .Version }}_{{ .Os }}_{{ .Arch }}"
    formats: [zip]
    files:
      - LICENSE-*
      - src: target/dist/files/THIRD-PARTY-LICENSES
        strip_parent: true

checksum:
  name_template: SHA256SUMS
