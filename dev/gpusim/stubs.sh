#!/bin/sh
# stubs.sh OUT FOLDER...: prepares OUT so that one library can stand in for all of CUDA's, which lie in the folders or
# on the system.
#   stubs.c     for each function that they export, a weak one that stops with its name
#   versions    their symbol versions, each of which is its library's soname
#   lib*.so.N   links to libgpusim.so under their sonames, and the driver's
set -eu
out=$1
shift
echo 'void gpusim_unimplemented(const char *name);' > "$out/stubs.c"
: > "$out/versions"
for library in cudart.so cublas.so cublasLt.so nccl.so.2; do
    path=$(${CC:-cc} -print-file-name="lib$library")
    for folder; do
        [ ! -e "$folder/lib$library" ] || { path=$folder/lib$library && break; }
    done
    [ -e "$path" ] || [ $library != nccl.so.2 ] || continue
    [ -e "$path" ] || { echo "gpusim: there is no lib$library in $* or on the system; install it" >&2 && exit 1; }
    soname=$(objdump -p "$path" | awk '$1 == "SONAME" {print $2}')
    names=$(nm -D --defined-only "$path" | awk '$2 == "T" && $3 ~ /^(__)?(cuda|cublas|nccl)[A-Z]/ {sub(/@.*/, "", $3); print $3}')
    for name in $names; do echo "__attribute__((weak)) void $name(void) { gpusim_unimplemented(\"$name\"); }"; done >> "$out/stubs.c"
    [ $library = nccl.so.2 ] || echo "$soname { $(echo "$names" | sed 's/$/;/') };" >> "$out/versions"
    ln -sf libgpusim.so "$out/$soname"
done
ln -sf libgpusim.so "$out/libcuda.so.1"
