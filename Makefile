# Each target installs what it needs first. CONTRIBUTING.md describes them.

# Outside the checkout, cargo's work outlives a fresh clone.
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/firesteel
export CARGO_TARGET_DIR ?= $(CACHE)/target
TOOLS := PATH="$(CACHE)/python/bin:$(CACHE)/node/bin:$(CURDIR)/node_modules/.bin:$$PATH"

BINARY := target/release/firesteel
XTASK := cargo run --locked --quiet --package xtask --

.PHONY: build run test lint docs dist test-cluster test-dist bench checkout
.NOTPARALLEL:

build: setup-build
	cargo build --locked --release --package firesteel
	install -D "$$CARGO_TARGET_DIR/x86_64-unknown-linux-gnu/release/firesteel" $(BINARY)

run: setup-run build
	scripts/hello $(BINARY)

test: setup-test
	cargo build --locked --workspace --all-targets
	"$$CARGO_TARGET_DIR/x86_64-unknown-linux-gnu/debug/xtask" prepare
	cargo test --locked --workspace --no-fail-fast --lib --bins $(ARGS)
	cargo test --locked --workspace --no-fail-fast --test '*' $(ARGS)

lint: setup-lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	git grep -lzE '^#( shellcheck shell=|!/.*sh$$)' -- ':!*.rs' ':!*.md' | xargs -0 shellcheck
	$(TOOLS) ruff format --no-cache --check
	$(TOOLS) ruff check --no-cache
	$(TOOLS) mypy --strict --cache-dir "$(CACHE)/mypy" sdk/python/src examples/cookbook scripts/time-gateway.py crates/platform/interpreters
	$(TOOLS) eslint
	$(TOOLS) tsc --noEmit --project sdk/typescript
	$(TOOLS) tsc --noEmit --strict --checkJs --skipLibCheck --target es2022 --module nodenext --types node crates/platform/interpreters/session.cjs
	! gofmt -l sdk examples | grep .
	for module in $$(git ls-files '*go.mod'); do (cd "$${module%go.mod}" && go vet ./...) || exit; done

docs: setup-build
	WRITE_REFERENCE=1 cargo test --locked --package firesteel the_reference

dist: setup-dist build
	kernel=$$($(XTASK) kernel) && packaging/dist $(BINARY) "$$kernel" dist

test-cluster: setup-test setup-cluster
	cargo build --locked --workspace --all-targets
	"$$CARGO_TARGET_DIR/x86_64-unknown-linux-gnu/debug/xtask" prepare
	cargo test --locked --workspace --lib -- --ignored --nocapture placement::
	cargo test --locked --workspace --test cli -- --ignored --nocapture --test-threads 1 cluster:: migration::

test-dist: setup-run dist
	packaging/test dist

bench: setup-bench build
	$(TOOLS) tsc --project sdk/typescript
	cd sdk/go && CGO_ENABLED=0 go build -buildvcs=false -o "$(CACHE)/bench/sdk-go" ./bench
	$(XTASK) bench --firesteel $(BINARY) $(if $(FIRECRACKER),--firecracker "$(FIRECRACKER)") $(ARGS)

setup-%: checkout
	@scripts/setup $*

# Cargo judges by dates, so it could take another checkout's build of our crates for this one's.
checkout:
	@last="$$CARGO_TARGET_DIR/checkout"; \
	if [ -f "$$last" ] && [ "$$(cat "$$last")" != "$$(pwd -P)" ]; then \
		cargo clean --quiet --workspace && cargo clean --quiet --workspace --release || exit; \
	fi; \
	mkdir -p "$$CARGO_TARGET_DIR" && pwd -P >"$$last"
