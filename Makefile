# RABBITMQ=3.10 or RABBITMQ=debian picks the broker; see scripts/with-rabbitmq.
# TESTFLAGS goes to go test, and BENCHFLAGS to the benchmark program.

WITH_RABBITMQ := $(CURDIR)/scripts/with-rabbitmq
LINT_VERSION  := v2.15.0
TOOLS         := $(HOME)/.cache/ferry/golangci-lint-$(LINT_VERSION)
MODULES       := . $(patsubst %/go.mod,%,$(wildcard bench/go.mod))
NODE_MODULES  := $(patsubst %/package-lock.json,%/node_modules/.package-lock.json,$(wildcard interop/*/package-lock.json))

.PHONY: help test lint linter chaos interop bench dist

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-8s %s\n", $$1, $$2 }' Makefile

test: ## Run the tests with the race detector, on real brokers
	"$(WITH_RABBITMQ)" go test -race $(TESTFLAGS) ./...

lint: linter ## Run go vet and golangci-lint on all code
	for module in $(MODULES); do \
		(cd $$module && go vet -tags chaos,interop ./... && "$(TOOLS)/golangci-lint" run --allow-parallel-runners ./...) || exit; \
	done

chaos: ## Run the slow fault tests, clusters included, and print their figures
	"$(WITH_RABBITMQ)" go test -race -tags chaos -count=1 -timeout 30m -v -run '^TestChaos' $(TESTFLAGS) ./transport/amqp/faulttest

interop: $(NODE_MODULES) ## Test against real clients from npm
	"$(WITH_RABBITMQ)" go test -race -tags interop -count=1 $(TESTFLAGS) ./interop/...

bench: ## Measure Ferry beside its peers
	cd bench && "$(WITH_RABBITMQ)" go run . $(BENCHFLAGS)

dist: ## Build static ferry binaries and their checksums in dist/
	scripts/dist

linter: $(TOOLS)/golangci-lint

$(TOOLS)/golangci-lint:
	GOBIN="$(TOOLS)" go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)

%/node_modules/.package-lock.json: %/package-lock.json
	cd $* && npm ci --ignore-scripts --no-audit --no-fund
