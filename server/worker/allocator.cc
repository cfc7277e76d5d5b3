// Gives the worker mimalloc's `new` and `delete`, which plan a large model about a quarter faster.
// Tensors still come from malloc, so a measured op allocates as it does in training.

#include "mimalloc-new-delete.h"
#include "mimalloc.h"

namespace meshplan {
namespace {

// By default it maps a GiB at a time, all of which would count against the memory limit.
void MapLittle() { mi_option_set(mi_option_arena_reserve, /*KiB=*/32 << 10); }

// LibTorch allocates while it is loaded, which is before any initializer of the program runs.
[[gnu::used, gnu::section(".preinit_array")]] void (*const kMapLittle)() = MapLittle;

}  // namespace
}  // namespace meshplan
