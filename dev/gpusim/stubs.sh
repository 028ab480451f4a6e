#!/bin/sh
# stubs.sh CUDA_LIBRARIES OUT: prepares OUT so that one library can stand in for all of CUDA's.
#   stubs.c     for each function that they export, a weak one that stops with its name
#   versions    their symbol versions, each of which is its library's soname
#   lib*.so.N   links to libgpusim.so under their sonames, and the driver's
set -eu
echo 'void gpusim_unimplemented(const char *name);' > "$2/stubs.c"
: > "$2/versions"
for library in cudart cublas cublasLt nccl; do
    path=$1/lib$library.so
    [ -e "$path" ] || path=$(${CC:-cc} -print-file-name="lib$library.so")
    [ -e "$path" ] || { echo "gpusim: there is no lib$library.so in $1 or on the system; install it" >&2 && exit 1; }
    soname=$(objdump -p "$path" | awk '$1 == "SONAME" {print $2}')
    names=$(nm -D --defined-only "$path" | awk '$2 == "T" && $3 ~ /^(__)?(cuda|cublas|nccl)[A-Z]/ {sub(/@.*/, "", $3); print $3}')
    for name in $names; do echo "__attribute__((weak)) void $name(void) { gpusim_unimplemented(\"$name\"); }"; done >> "$2/stubs.c"
    [ $library = nccl ] || echo "$soname { $(echo "$names" | sed 's/$/;/') };" >> "$2/versions"
    ln -sf libgpusim.so "$2/$soname"
done
ln -sf libgpusim.so "$2/libcuda.so.1"
