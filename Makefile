# make train_moe    the trainer, with the CUDA model if there is nvcc
# make moe_tokenize the tokenizer's program; moe_data, which reads Parquet and the like for both, comes with either
# make moe_plot     the program that draws runs, which also comes with the trainer
# make install      all four, and the docs, under PREFIX; `make uninstall` removes them
# make dist         the source, as a tarball
# make test         the C tests; ONLY="NAME..." picks some of them
# make check        what to run before a commit: the format, the C tests on the CPU, and the quick Python tests
# make test-all     `make test`, and every CUDA test in every layout, on each simulated architecture and several seeds
# make bench        times the CPU trainer against PyTorch; BENCH_FLAGS=--help for its options
# make gpu-report   tests and times a real GPU, into gpu-report.md
# make fuzz         fuzzes each parser for ten minutes; FUZZ_FLAGS has libFuzzer's flags
# make gpusim       the CUDA simulator; see dev/gpusim/gpusim.mk
# make lint         the format, the linters and the type checker; lint-cuda runs clang-tidy on the CUDA code
#
# OPENMP=0 builds without threads, MPI=0 without CPU ranks, CUDA=0 without GPUs, NCCL=0 for one GPU only,
# and CUDNN=0 without cuDNN's attention.
# ARCH= replaces the flags for this machine's own CPU, as in ARCH=-march=x86-64-v3, and CUDA_ARCHS="80 90" those for
# its GPU. BIN=folder puts the programs there, with their object files. This file uses only what GNU make 3.81 has,
# since macOS ships that version.

CFLAGS ?= -O3 -g
MPICC ?= mpicc
PREFIX ?= /usr/local
BIN ?= .
GENERATED := $(if $(filter .,$(BIN)),build,$(BIN))

# $(call links,FLAGS,HEADER,EXPRESSION) gives FLAGS if a program that uses HEADER's EXPRESSION builds with them.
HASH := \#
COMMA := ,
LINKER_FLAGS := -L% -l% -Wl%
links = $(shell dir=$$(mktemp -d) && printf '$(HASH)include <$(2)>\nint main(void) { return $(3); }\n' > $$dir/probe.c && \
          $(CC) $$dir/probe.c $(1) -o $$dir/probe > /dev/null 2>&1 && echo '$(1)'; rm -rf $$dir)

ifeq ($(origin ARCH),undefined)
ARCH := $(or $(call links,-march=native,stdio.h,0),$(call links,-mcpu=native,stdio.h,0))
endif

# Apple's clang has OpenMP in its front end only, and the library comes from Homebrew.
openmp = $(call links,$(1),omp.h,omp_get_max_threads() + _OPENMP)
libomp = $(if $(wildcard $(1)/include/omp.h),$(call openmp,-Xpreprocessor -fopenmp -I$(1)/include -L$(1)/lib -lomp))
ifneq ($(OPENMP),0)
OPENMP_FLAGS := $(or $(call openmp,-fopenmp),$(call libomp,$(shell brew --prefix libomp 2> /dev/null)),\
                     $(call libomp,/opt/homebrew/opt/libomp),$(call libomp,/usr/local/opt/libomp))
endif

# We take MPI's flags from mpicc, but compile with $(CC). With MPI=1, it is an error if MPI is not found.
ifneq ($(MPI),0)
MPI_WORDS := $(shell $(MPICC) -show 2> /dev/null)
MPI_FLAGS := $(call links,-DWITH_MPI $(patsubst -I%,-isystem %,$(wordlist 2,999,$(MPI_WORDS))),mpi.h,MPI_Init(0$(COMMA) 0))
ifeq ($(MPI)$(MPI_FLAGS),1)
$(error MPI=1, but $(CC) cannot build with what `$(MPICC) -show` prints; install libopenmpi-dev, or set MPICC)
endif
endif

# iconv is part of the C library on Linux, and a library of its own on macOS.
ICONV_FLAGS := $(if $(call links,-lm,iconv.h,!iconv_open(""$(COMMA) "")),,-liconv)

include moe/cuda/cuda.mk

# The kernels write out each fused multiply-add. If the compiler could fuse others, results would depend on the compiler.
LANGUAGE := -std=c11 -D_GNU_SOURCE -D_DARWIN_C_SOURCE -ffp-contract=off -fno-math-errno -I. -I$(GENERATED)
WARNINGS := -Wall -Wextra -Wno-missing-field-initializers
NO_OPENMP := -fopenmp-simd -Wno-unknown-pragmas
COMPILE := $(CC) $(LANGUAGE) $(WARNINGS) $(ARCH) $(CPPFLAGS) $(CFLAGS) -pthread $(or $(OPENMP_FLAGS),$(NO_OPENMP)) \
           $(filter-out $(LINKER_FLAGS),$(MPI_FLAGS)) $(if $(CUDA_FLAGS),-DWITH_CUDA)
LINK := $(CC) $(CFLAGS) -pthread
LIBRARIES := $(OPENMP_FLAGS) $(filter $(LINKER_FLAGS),$(MPI_FLAGS)) $(GPU_LIBRARIES) $(LDFLAGS) $(ICONV_FLAGS) -lm

SOURCES := $(sort $(filter-out moe/cuda/%,$(wildcard moe/*/*.h moe/*/*.inc tokenizer/*.h))) dataloader.h train_moe.c
EMBEDDED := $(GENERATED)/own_source.inc $(GENERATED)/modeling.inc
CUDA_SOURCES := $(wildcard moe/cuda/*.cuh moe/cuda/*.h moe/cuda/*.inc) train_moe.cu
CUDNN_OBJECT := $(if $(CUDNN_FLAGS),$(GENERATED)/cudnn_attention.o)
CUDNN_TESTS := $(GENERATED)/cudnn_against_plain $(GENERATED)/cudnn_deviceless
TESTS := test_moe.c $(wildcard dev/tests/c/*.h dev/tests/c/*.inc dev/tests/cuda/*.h)

.PHONY: all install uninstall dist test check test-all cudnn-tests fuzz bench gpu-report check-format lint lint-cuda clean FORCE
.DELETE_ON_ERROR:
all: $(BIN)/train_moe $(BIN)/moe_tokenize

$(BIN)/train_moe: $(GENERATED)/train_moe.o $(if $(CUDA_FLAGS),$(GENERATED)/train_moe.cu.o) $(CUDNN_OBJECT)
$(BIN)/test_moe: $(GENERATED)/test_moe.o $(if $(CUDA_FLAGS),$(GENERATED)/cuda_kernels.cu.o) $(CUDNN_OBJECT)
$(GENERATED)/bench_experts: $(GENERATED)/bench_experts.cu.o $(CUDNN_OBJECT)
$(GENERATED)/bench_loads: $(GENERATED)/bench_loads.o
$(BIN)/train_moe $(BIN)/test_moe $(GENERATED)/bench_experts $(GENERATED)/bench_loads: $(GENERATED)/link-command
	$(LINK) $(filter %.o,$^) -o $@ $(LIBRARIES)

$(BIN)/train_moe $(BIN)/moe_tokenize: | $(BIN)/moe_data
$(BIN)/train_moe: | $(BIN)/moe_plot
$(BIN)/moe_data: moe/data/moe_data.py
$(BIN)/moe_plot: moe/run/moe_plot.py
$(BIN)/moe_data $(BIN)/moe_plot:
	@mkdir -p $(@D)
	install -m 755 $^ $@

# Many of the C tests run the two programs, so those must be up to date too.
$(BIN)/test_moe: | $(BIN)/train_moe $(BIN)/moe_tokenize

vpath %.c dev/bench
$(GENERATED)/train_moe.o $(GENERATED)/test_moe.o $(GENERATED)/bench_loads.o: $(GENERATED)/%.o: %.c $(SOURCES) $(EMBEDDED) $(GENERATED)/command
	$(COMPILE) -c $< -o $@
$(GENERATED)/test_moe.o: $(TESTS)

# moe_tokenize needs neither MPI nor CUDA, and calls only some of the functions in the headers that it includes.
TOKENIZE_LIBRARIES := $(OPENMP_FLAGS) $(LDFLAGS) $(ICONV_FLAGS) -lm
$(BIN)/moe_tokenize: tokenizer/moe_tokenize.c $(SOURCES) $(GENERATED)/command $(GENERATED)/tokenize-command
	$(COMPILE) -Wno-unused-function $< -o $@ $(TOKENIZE_LIBRARIES)

# It prints the tables of docs/six-tokens.md, and has no use for the CUDA model.
$(GENERATED)/six_tokens: dev/tests/c/six_tokens.c $(SOURCES) $(EMBEDDED) $(GENERATED)/command $(GENERATED)/link-command
	$(COMPILE) -UWITH_CUDA $< -o $@ $(LIBRARIES)

vpath %.cu dev/bench dev/tests/cuda
$(GENERATED)/%.cu.o: %.cu $(CUDA_SOURCES) $(SHARED_HEADERS) $(GENERATED)/cuda-command
	$(NVCC_COMPILE) -c $< -o $@
$(GENERATED)/cuda_kernels.cu.o: dev/tests/cuda/cuda_kernels.h

vpath %.cpp moe/cuda dev/tests/cuda
$(GENERATED)/cudnn_attention.o $(CUDNN_TESTS:=.o): $(GENERATED)/%.o: %.cpp moe/cuda/cudnn_attention.h $(GENERATED)/cudnn-command
	$(CUDNN_COMPILE) -c $< -o $@

# The programs of dev/tests/cuda/test_cudnn.py. cudnn_deviceless replaces the calls that need a GPU.
cudnn-tests: $(CUDNN_TESTS)
WRAPPED_cudnn_deviceless := cudaGetDevice cudaGetDeviceProperties cudaDeviceGetAttribute cudnnCreate cudnnSetStream \
                            cudnnBackendSetAttribute
$(CUDNN_TESTS): $(GENERATED)/%: $(GENERATED)/%.o $(GENERATED)/cudnn_attention.o $(GENERATED)/link-command
	$(LINK) $(filter %.o,$^) -o $@ $(WRAPPED_$*:%=-Wl,--wrap=%) $(LIBRARIES)

# Two texts are built into the trainer, as lists of bytes: the one that it learns when it is given none, and the PyTorch
# class that it saves beside a model which no class of transformers can load.
$(GENERATED)/own_source.inc: $(SOURCES)
$(GENERATED)/modeling.inc: moe/checkpoint/modeling_train_moe.py
$(EMBEDDED):
	@mkdir -p $(GENERATED)
	@cat $(filter-out tokenizer/unicode.h,$^) | od -An -v -tu1 | sed 's/[0-9][0-9]*/&,/g' > $@

# Each of these files holds a command, and is rewritten only when that changes. So a changed variable causes a rebuild.
quoted = '$(subst ','\'',$(1))'
remember = mkdir -p $(@D) && { printf '%s\n' $(call quoted,$(1)) | cmp -s - $@ || printf '%s\n' $(call quoted,$(1)) > $@; }
$(GENERATED)/command: FORCE
	@$(call remember,$(COMPILE))
$(GENERATED)/link-command: FORCE
	@$(call remember,$(LINK) $(LIBRARIES))
$(GENERATED)/tokenize-command: FORCE
	@$(call remember,$(TOKENIZE_LIBRARIES))
$(GENERATED)/cuda-command: FORCE
	@$(call remember,$(NVCC_COMPILE))
$(GENERATED)/cudnn-command: FORCE
	@test -n '$(CUDNN_FLAGS)' || { echo "this needs cuDNN; CUDNN=1 says what is missing"; exit 1; }
	@$(call remember,$(CUDNN_COMPILE))
$(GENERATED)/fuzz-command: FORCE
	@$(call remember,$(FUZZ_COMPILE))

# zsh and dash do not expand the ~ in PREFIX=~/.local.
INSTALLED = $(call quoted,$(DESTDIR)$(patsubst ~/%,$(HOME)/%,$(PREFIX)))
install: all
	install -d $(INSTALLED)/bin $(INSTALLED)/share/doc/train_moe/docs
	install -m 755 $(BIN)/train_moe $(BIN)/moe_tokenize $(BIN)/moe_data $(BIN)/moe_plot $(INSTALLED)/bin
	install -m 644 README.md CHANGELOG.md LICENSE $(INSTALLED)/share/doc/train_moe
	install -m 644 docs/*.md docs/*.png $(INSTALLED)/share/doc/train_moe/docs

uninstall:
	rm -f $(INSTALLED)/bin/train_moe $(INSTALLED)/bin/moe_tokenize $(INSTALLED)/bin/moe_data $(INSTALLED)/bin/moe_plot
	rm -rf $(INSTALLED)/share/doc/train_moe

# The tarball has the files that git tracks, as they are now. It lists them in MANIFEST, so that `make dist` works in it.
RELEASE := train_moe-$(shell sed -n 's/^.define VERSION "\(.*\)"/\1/p' moe/base/base.h)
STAGE := $(GENERATED)/$(RELEASE)
dist:
	rm -rf $(STAGE) && mkdir -p $(STAGE)
	$(if $(wildcard .git),git ls-files,cat MANIFEST) > $(STAGE)/MANIFEST
	tar cf $(STAGE).tar -T $(STAGE)/MANIFEST && tar xf $(STAGE).tar -C $(STAGE)
	tar czf $(BIN)/$(RELEASE).tar.gz -C $(GENERATED) $(RELEASE)
	rm -rf $(STAGE) $(STAGE).tar

# RUNNER is an emulator, for programs that were built for another machine.
test: $(BIN)/test_moe $(if $(SIMULATE),gpusim)
	RUNNER='$(RUNNER)' $(SIMULATE) $(RUNNER) $(BIN)/test_moe $(ONLY)
	$(if $(IDLE_CARD),@echo $(call quoted,$(IDLE_CARD)))

# These Python tests need only pytest and a CPU build.
QUICK_TESTS := dev/tests/python/test_anchors.py dev/tests/python/test_ci.py dev/tests/python/test_docs.py \
               dev/tests/python/test_layers.py dev/tests/python/test_six_tokens.py

# To take only a few minutes, this has a build of its own without CUDA, at -O1.
CHECK_CFLAGS ?= -O1 -Werror
check: check-format
	$(MAKE) -j2 test BIN=$(GENERATED)/check CUDA=0 CFLAGS='$(CHECK_CFLAGS)'
	PROGRAMS=$(GENERATED)/check pytest -q $(QUICK_TESTS)

test-all: test gpusim
	dev/tests/test_all.sh $(BIN)/test_moe

FUZZ_CC ?= clang
FUZZ_FLAGS ?= -max_total_time=600
FUZZ_COMPILE := $(FUZZ_CC) $(LANGUAGE) $(WARNINGS) -Wno-unknown-pragmas -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all
$(GENERATED)/fuzz/fuzz: dev/fuzz/fuzz.c dev/fuzz/refusals.h $(SOURCES) $(EMBEDDED) $(GENERATED)/fuzz-command
	@mkdir -p $(@D)
	$(FUZZ_COMPILE) $< -o $@ -pthread $(ICONV_FLAGS) -lm
fuzz: $(GENERATED)/fuzz/fuzz
	dev/fuzz/run.sh $< $(FUZZ_FLAGS)

# The benchmark compares peak memory with PyTorch's CPU build, so ours is built without the CUDA libraries too.
bench:
	$(MAKE) -j2 BIN=$(GENERATED)/bench CUDA=0 MPI=0 $(GENERATED)/bench/train_moe $(GENERATED)/bench/bench_loads
	python3 dev/bench/bench.py --programs $(GENERATED)/bench $(BENCH_FLAGS)

# The report counts its time from here, so that it ends within ten minutes, the build included.
gpu-report: STARTED := $(shell date +%s)
gpu-report:
	@test -n '$(CUDA_FLAGS)' || { echo "gpu-report needs the CUDA toolkit; put nvcc on PATH, or set CUDA_HOME"; exit 1; }
	$(MAKE) -j8 $(BIN)/train_moe $(BIN)/test_moe $(GENERATED)/bench_experts
	python3 dev/bench/gpu_report.py --programs $(BIN) --bench $(GENERATED)/bench_experts --started $(STARTED) $(REPORT_FLAGS)

DEV_SOURCES := $(wildcard $(foreach suffix,c h inc cu cuh cpp,dev/*/*.$(suffix) dev/*/*/*.$(suffix)))
check-format:
	@clang-format --dry-run --Werror $(SOURCES) $(CUDA_SOURCES) $(wildcard moe/cuda/*.cpp tokenizer/*.c) test_moe.c $(DEV_SOURCES)
	ruff format --check dev moe

# The fuzzer includes the whole trainer, so the slow static analyzer is not run on it a second time.
lint: check-format $(EMBEDDED)
	clang-tidy --quiet train_moe.c test_moe.c tokenizer/moe_tokenize.c -- $(LANGUAGE) $(ARCH) -fopenmp -DWITH_CUDA $(filter-out $(LINKER_FLAGS),$(MPI_FLAGS))
	clang-tidy --quiet dev/tests/c/faults.c -- $(LANGUAGE)
	clang-tidy --quiet --checks='-clang-analyzer-*' dev/fuzz/fuzz.c -- $(LANGUAGE)
	clang-tidy --quiet dev/gpusim/gpusim.c -- $(SIM_LANGUAGE) -DWITH_NCCL $(if $(CUDNN_FLAGS),-DWITH_CUDNN)
	shellcheck .ci/run scripts/* dev/tests/test_all.sh dev/fuzz/run.sh dev/gpusim/run dev/gpusim/stubs.sh
	ruff check dev moe
	mypy --strict $(wildcard moe/*/*.py dev/hf_to_shards.py dev/bench/*.py dev/tools/*.py)

# This needs a clang-tidy that knows the toolkit. For CUDA 13 that is version 21, which still includes a header that
# CUDA 13 has dropped, so we supply an empty one. Three checks are off: kernels compute ints from unsigned thread
# indices, enums are shared with C, and clang's host pass takes any two asm statements for the same.
# cudnn_attention.cpp is left out, since cudnn-frontend's headers take most of a minute.
CUDA_TIDY ?= clang-tidy
lint-cuda:
	@mkdir -p $(GENERATED)/dropped && touch $(GENERATED)/dropped/texture_fetch_functions.h
	$(CUDA_TIDY) --quiet --checks=-bugprone-narrowing-conversions,-performance-enum-size,-bugprone-branch-clone \
	    dev/tests/cuda/cuda_kernels.cu dev/bench/bench_experts.cu -- -x cuda --cuda-host-only --cuda-path=$(TOOLKIT) -nocudalib \
	    -std=c++17 -I. -DWITH_NCCL -DWITH_CUDNN -Wno-unknown-cuda-version -idirafter $(GENERATED)/dropped -idirafter $(TOOLKIT)/include/cccl
	$(if $(CUDNN_FLAGS),$(CUDA_TIDY) --quiet --checks='-clang-analyzer-*' $(wildcard dev/tests/cuda/*.cpp) -- $(CUDNN_LANGUAGE) $(TOOLKIT_INCLUDE))

clean:
	rm -rf build train_moe moe_tokenize moe_data moe_plot test_moe *.dSYM train_moe-*.tar.gz

include dev/gpusim/gpusim.mk
