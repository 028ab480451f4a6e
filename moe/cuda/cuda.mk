# Finds nvcc, NCCL and the visible card, each by compiling and linking. CUDA=1 and NCCL=1 make it an error to find none.

NVCC ?= $(or $(wildcard $(CUDA_HOME:%=%/bin/nvcc)),$(shell command -v nvcc),$(wildcard /usr/local/cuda/bin/nvcc))
NVCC_PATH := $(shell command -v '$(NVCC)')
TOOLKIT := $(if $(wildcard $(CUDA_HOME:%=%/bin/nvcc)),$(CUDA_HOME),$(abspath $(dir $(realpath $(NVCC_PATH)))..))
folder_of = $(patsubst %/,%,$(dir $(firstword $(wildcard $(1)))))
library_folder = $(if $(1),-L$(1) -Wl$(COMMA)-rpath$(COMMA)$(1)$(COMMA)--enable-new-dtags)
CUDA_INCLUDE := $(addprefix -isystem ,$(filter-out /usr/include,\
                  $(call folder_of,$(TOOLKIT)/include/cublas_v2.h $(TOOLKIT)/targets/*/include/cublas_v2.h)))

# The runtime is shared and the PTX uncompressed, so that dev/gpusim can run the very binary that a card does.
ifneq ($(and $(NVCC),$(filter-out 0,$(or $(CUDA),auto))),)
CUDA_LIBRARY := $(call folder_of,$(addprefix $(TOOLKIT)/,lib64/libcublas.so targets/*/lib/libcublas.so lib/libcublas.so))
NVCC_WORKS := $(shell printf '$(HASH)include <cuda_bf16.h>\nstatic_assert(__CUDACC_VER_MAJOR__ >= 12);\n' | \
                $(NVCC) $(NVCCFLAGS) -std=c++17 -x cu -arch=sm_80 -ptx - -o /dev/null > /dev/null 2>&1 && echo yes)
CUDA_FLAGS := $(if $(NVCC_WORKS),$(call links,$(CUDA_INCLUDE) $(call library_folder,$(CUDA_LIBRARY)) -lcudart -lcublas \
                -lstdc++,cublas_v2.h,cublasCreate(0) + cudaFree(0)))
ifneq ($(filter-out $(TOOLKIT),$(CUDA_HOME)),)
$(info note: CUDA_HOME=$(CUDA_HOME) has no bin/nvcc, so $(NVCC) is used)
endif
ifeq ($(NVCC_PATH),)
$(info note: building for the CPU only, since there is no $(NVCC))
else ifeq ($(NVCC_WORKS),)
$(info note: building for the CPU only, since $(NVCC) is older than CUDA 12 or rejects the C++ compiler;\
  NVCCFLAGS=-ccbin=g++-12 names another)
else ifeq ($(CUDA_FLAGS),)
$(info note: building for the CPU only, since $(CC) cannot link with cuBLAS from $(TOOLKIT); install it, or set CUDA_HOME)
endif
endif
ifeq ($(CUDA)$(CUDA_FLAGS),1)
$(error CUDA=1, but there is no working CUDA toolkit; put nvcc on PATH, or set CUDA_HOME)
endif

ifneq ($(CUDA_FLAGS),)
# NCCL 2.18 or later: in NCCL_HOME, else on the system, else in a pip wheel, which has no libnccl.so.
nccl = $(call links,$(if $(1),-I$(1)/include $(call library_folder,$(call folder_of,$(1)/lib*/libnccl.so.2))) \
         $(CUDA_FLAGS) -l:libnccl.so.2,nccl.h,ncclCommSplit(0$(COMMA) 0$(COMMA) 0$(COMMA) 0$(COMMA) 0))
nccl_in = $(if $(wildcard $(1:%=%/include/nccl.h)),$(call nccl,$(1)))
ifneq ($(NCCL),0)
NCCL_FLAGS := $(or $(call nccl_in,$(NCCL_HOME)),$(call nccl,),\
                $(call nccl_in,$(shell python3 -c 'import nvidia.nccl as n; print(list(n.__path__)[0])' 2> /dev/null)))
ifneq ($(if $(findstring -I$(NCCL_HOME)/include,$(NCCL_FLAGS)),,$(NCCL_HOME)),)
$(info note: NCCL_HOME=$(NCCL_HOME) has no include/nccl.h and lib/libnccl.so.2 of 2.18 or later, so it is not used)
endif
endif
ifeq ($(NCCL)$(NCCL_FLAGS),1)
$(error NCCL=1, but there is no NCCL of 2.18 or later; install libnccl-dev or a wheel, or set NCCL_HOME)
endif

# Cards that nvcc is too old to know run the default's PTX. Hopper's own instructions need sm_90a.
CARDS := $(sort $(filter-out 5% 6% 7%,$(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2> /dev/null | \
           grep -E '^[0-9]+\.[0-9]+$$' | tr -d .)))
UNKNOWN_CARDS := $(filter-out $(patsubst sm_%,%,$(shell $(NVCC) --list-gpu-code)),$(CARDS))
CUDA_ARCHS ?= $(if $(UNKNOWN_CARDS),80 90,$(or $(CARDS),80 90))
GENCODE := $(foreach a,$(patsubst 90,90a,$(CUDA_ARCHS)),-gencode arch=compute_$(a),code=[sm_$(a),compute_$(a)])
NVCC_COMPILE := $(NVCC) -std=c++17 -O3 -lineinfo --threads 0 -Xfatbin -compress=false $(GENCODE) \
                -Xcompiler -Wall,-Wextra,-Wno-missing-field-initializers,-Wno-unknown-pragmas \
                $(if $(NCCL_FLAGS),-DWITH_NCCL $(filter -I%,$(NCCL_FLAGS))) $(NVCCFLAGS)
SIMULATE := $(if $(CARDS),,dev/gpusim/run)
endif

# All that train_moe.cu includes from outside this folder.
SHARED_HEADERS := $(addprefix moe/,backend.h base.h config.h exchange.h gpu.h layout.h rope.h tensors.h utf8.h)
