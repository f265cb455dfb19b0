# The front door; CMake does the building. On Debian and Ubuntu each target first installs the
# packages that it lacks. APT=true leaves that to you.
#
#   make                 builds build/headrace
#   make run             downloads a small model and streams an answer (MODEL=..., PROMPT=...)
#   make install         the program, the libraries, the man page and completions (PREFIX=...)
#   make package         the same as a .deb and a tarball, for all cards, in build-package/
#   make test            the unit tests, then the tests that drive the program (PYTEST_FLAGS=...)
#   make test-gpu        only the tests that need a card
#   make test-emulated   the CUDA ops on an emulated card; test-gpu PRESET=emulated runs the rest
#   make test-sanitize   the same under ASan and UBSan; test-threads: under TSan
#   make test-neon       the kernels and the models, built for Arm and run under qemu-user
#   make fuzz            each parser under libFuzzer (FUZZ_SECONDS=..., FUZZ_TARGETS=...)
#   make soak            half an hour of unruly clients
#   make coverage        the lines of src/ that the tests reach
#   make lint            clang-format, clang-tidy, ruff and mypy; `make format` mends the layout

PREFIX ?= /usr/local
MODEL ?= hf:HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= In two sentences, how does a water mill work?
PRESET ?= release
FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?= $$(build-fuzz/fuzz)
APT ?= scripts/install-packages
export PROMPT

TOOLS := gcc libc6-dev cmake ninja-build pkg-config ca-certificates
LIBRARIES := liburing-dev libjansson-dev libpcre2-dev libutf8proc-dev libxxhash-dev \
             libcurl4-openssl-dev libssl-dev libedit-dev libevent-dev libcmocka-dev \
             libjpeg-dev libpng-dev libwebp-dev libsndfile1-dev libmpg123-dev libspeexdsp-dev \
             libogg-dev libkissfft-dev
PACKAGERS := dpkg-dev file

BUILD := $(if $(filter release ci,$(PRESET)),build,build-$(PRESET))
SYSROOT := build-aarch64/sysroot
VENV := .venv/bin
C_FILES = $(shell find include src apps bench examples tests -regex '.*\.\(c\|h\|cu\|cuh\|cpp\)')
# A sanitizer's report must not pass for the status 1 that a test of bad input expects.
SANITIZERS := ASAN_OPTIONS=exitcode=99 UBSAN_OPTIONS=exitcode=99:print_stacktrace=1

.PHONY: build configure run installable install package test test-gpu test-emulated test-sanitize \
        test-threads test-neon fuzz soak coverage lint format clean
.NOTPARALLEL:

build: configure
	cmake --build $(BUILD) --target headrace_cli

configure:
	@$(APT) $(TOOLS) $(LIBRARIES)
	cmake --preset $(PRESET) --log-level=WARNING >/dev/null

run: build
	$(BUILD)/headrace run "$(MODEL)" -p "$$PROMPT" -n 200

installable: configure
	cmake --build $(BUILD) --target installable

install: installable
	cmake --install $(BUILD) --prefix "$(PREFIX)"

package:
	@$(APT) $(PACKAGERS)
	$(MAKE) installable PRESET=package
	cd build-package && cpack

test: configure .venv/ready
	@$(APT) $(PACKAGERS)
	cmake --build $(BUILD)
	$(SANITIZERS) ctest --test-dir $(BUILD) -j $$(nproc) --output-on-failure --no-tests=error
	$(SANITIZERS) $(VENV)/pytest -q -n auto --maxprocesses 4 --dist loadfile \
	    --binary=$(BUILD)/headrace $(PYTEST_FLAGS)

test-gpu: configure .venv/ready
	cmake --build $(BUILD) --target headrace_cli test_backend_cuda
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error -R backend/cuda
	$(VENV)/pytest -q -n auto --maxprocesses 8 --binary=$(BUILD)/headrace -m gpu $(PYTEST_FLAGS)

test-emulated:
	@$(APT) g++
	$(MAKE) test-gpu PRESET=emulated PYTEST_FLAGS="-k 'unusable or nan_names or qwen3_5_moe/hf'"

test-sanitize:
	$(MAKE) test PRESET=asan

test-threads:
	$(MAKE) test PRESET=tsan

test-neon: .venv/ready $(SYSROOT)
	@$(APT) $(TOOLS) gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
	cmake --preset aarch64 --log-level=WARNING >/dev/null
	cmake --build build-aarch64 --target headrace_cli test_backend_kernels
	ctest --test-dir build-aarch64 --output-on-failure --no-tests=error -R backend/kernels
	$(VENV)/pytest -q -n auto --binary=build-aarch64/headrace \
	    --emulator="qemu-aarch64 -L $(SYSROOT)" tests/test_models.py -k neon

fuzz:
	@$(APT) $(TOOLS) $(LIBRARIES) clang libclang-rt-dev
	cmake --preset fuzz --log-level=WARNING >/dev/null
	cmake --build build-fuzz --target fuzz
	set -e; for target in $(FUZZ_TARGETS); do \
	    corpus="$(CURDIR)/build-fuzz/corpus/$$target"; mkdir -p "$$corpus"; \
	    build-fuzz/fuzz --target=$$target -max_total_time=$(FUZZ_SECONDS) -timeout=30 \
	        -artifact_prefix="$$corpus-" "$$corpus"; \
	done

soak: build .venv/ready
	rm -f $(BUILD)/tiny.gguf
	$(VENV)/python bench/make_model.py $(BUILD)/tiny.gguf --preset tiny
	$(VENV)/python bench/soak.py $(BUILD)/tiny.gguf --headrace $(BUILD)/headrace

coverage:
	@$(APT) gcovr
	$(MAKE) test PRESET=coverage
	gcovr build-coverage --filter src/ --delete --sort-uncovered --print-summary \
	    --gcov-ignore-parse-errors # threads race for the counters, and some end up negative

lint: configure .venv/ready
	@$(APT) clang-format clang-tidy
	clang-format --dry-run --Werror $(C_FILES)
	run-clang-tidy -quiet -p $(BUILD) '\.c$$'
	$(VENV)/ruff format --check
	$(VENV)/ruff check
	$(VENV)/mypy

format: .venv/ready
	@$(APT) clang-format
	clang-format -i $(C_FILES)
	$(VENV)/ruff format

clean:
	rm -rf build build-*

.venv/ready: requirements.txt
	@$(APT) python3-venv
	python3 -m venv .venv
	$(VENV)/pip install --quiet --disable-pip-version-check -r requirements.txt
	touch $@

$(SYSROOT): Makefile scripts/arm64-sysroot
	scripts/arm64-sysroot $@ libc6-dev $(LIBRARIES)
	touch $@
